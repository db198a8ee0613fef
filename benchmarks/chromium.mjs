// A page as the host of the scripts that chromium.py starts. An import map puts this module in the place of node.mjs.
/* global location, document */

const [script, ...rest] = new URLSearchParams(location.search).getAll('argument');

export const parameters = rest;
export const version = { Chromium: /Chrome\/(\d+)/.exec(navigator.userAgent)?.[1] };

// The toggles are on the browser's command line.
export const startDawn = async () => ({ gpu: navigator.gpu, globals: globalThis });

/** @param {string} url */
export const read = async (url) => (await fetch(url)).arrayBuffer();

/** @param {string} backend */
export async function importTensorFlow(backend) {
  for (const part of ['core', 'converter', 'backend-cpu', `backend-${backend}`]) {
    const src = `/packages/@tensorflow/tfjs-${part}/dist/tf-${part}.es2017.min.js`;
    await new Promise((onload, fail) => {
      const onerror = () => fail(new Error(`${src} is not installed. Run \`npm install\` in the benchmarks folder`));
      document.head.append(Object.assign(document.createElement('script'), { src, onload, onerror }));
    });
  }
  return Reflect.get(globalThis, 'tf');
}

/**
 * Gives the next request.
 * @param {unknown} error
 * @param {unknown} [result]
 */
async function answer(error, result) {
  return (await fetch('/', { method: 'POST', body: JSON.stringify([error, result]) })).json();
}

/** @param {import('./commands.mjs').Commands} commands */
export async function serve(commands) {
  for (let request = await answer(null); ; ) request = await answer(null, await commands[request.command](request));
}

export const start = () => import(`./${script}`).catch((error) => answer(String(error)));
