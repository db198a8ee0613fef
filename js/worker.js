// The worker's side of the models that run in it. The page knows each object here by the call that made it.
//
// Exports of all kinds share the worker, so messages are lists, whose parts no bundle renames.

import { inputError, reasonOf } from "./errors.js";
import { isRecord } from "./options.js";
import { imported } from "./patience.js";

export function serve() {
  /** @type {Map<unknown, any>} */
  const objects = new Map();
  // The first message says that the script has come.
  postMessage([0]);
  return async (/** @type {MessageEvent} */ { data: [id, owner, method, given, options] }) => {
    /** @type {any[]} */
    const feeds = [given, options?.feeds].filter(isRecord).flatMap(Object.values);
    /** @type {Transferable[]} */
    const transfer = [];
    try {
      for (const value of feeds.filter((value) => value?.data?.handle)) {
        delete value.image;
        value.data = objects.get(value.data.handle)?.data;
        if (!value.data) throw inputError("an input is a kept output that has been released.");
      }
      // A signal cannot be sent, so the page aborts one of these instead.
      if (options?.signal === true && method !== "encode")
        options.signal = objects.set(-id, new AbortController()).get(-id).signal;
      let result;
      if (owner) {
        result = await objects.get(owner)?.[method](given, options);
      } else {
        const runtime = await imported(given.files[given.code[0]][0], options);
        result = await runtime.load(given, {
          ...options,
          onProgress: (/** @type {unknown} */ x) => postMessage([id, 2, x]),
        });
      }
      if (!owner || method === "generate") {
        objects.set(id, result);
        // Its fields, without its methods.
        result = JSON.parse(JSON.stringify({ ...result, device: null, id }));
      }
      if (/^(release|dispose|return)$/.test(method)) [owner, -owner].forEach((key) => objects.delete(key));
      for (const [name, output] of method === "run" ? Object.entries(result) : []) {
        if (output.release) {
          const handle = `${id} ${name}`;
          objects.set(handle, { ...output });
          Object.assign(output, { data: { handle }, release: true });
        }
        transfer.push(...[output.data?.buffer, output.image].filter(Boolean));
      }
      postMessage([id, 0, result], { transfer });
    } catch (error) {
      postMessage([id, 1, { name: /** @type {Error} */ (error)?.name, message: reasonOf(error) }]);
    } finally {
      for (const value of feeds) value?.image?.close?.();
    }
  };
}
