// What the pages of all exports share. Add ?worker for a worker, and ?backend=webgl or ?backend=webgpu to choose.

/** @type {Record<string, any>} */
const ARRAYS = {
  float32: Float32Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int8: Int8Array,
  uint8: Uint8Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  float64: Float64Array,
};

export const [heading, status, bar, main] = ["h1", "#status", "progress", "main"].map(
  (selector) => /** @type {any} */ (document.querySelector(selector)),
);

/**
 * @param {string} tag
 * @param {...(Node | string)} children
 * @returns {any}
 */
export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** @param {number} ms */
export const time = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 3 : 1)} ms` : `${(ms / 1000).toFixed(1)} s`);

/** @param {any} error */
export const errorText = (error) => `${error.name}: ${error.message}`;

/**
 * @param {string[]} header
 * @param {string[][]} rows
 */
export function table(header, rows) {
  const line = (/** @type {string[]} */ cells, tag = "td") => element("tr", ...cells.map((cell) => element(tag, cell)));
  return element("table", line(header, "th"), ...rows.map((cells) => line(cells)));
}

/**
 * @param {string} title
 * @param {...Node} content
 */
export const section = (title, ...content) => main.append(element("h2", title), ...content);

/** @param {{name: string, dtype: string, shape: unknown[]}[]} inputs */
export function showInputs(inputs) {
  const rows = inputs.map(({ name, dtype, shape }) => [name, dtype, shape.join(" × ") || "scalar"]);
  if (rows.length) section("Inputs", table(["Name", "Dtype", "Shape"], rows));
}

/** @param {string[]} lines They follow the import. */
export function showCode(lines) {
  const code = element("code", ['import { load } from "./model.js";', "", ...lines].join("\n"));
  const copy = element("button", "Copy");
  copy.onclick = async () => {
    // Without the clipboard, as on plain http, the visitor can still copy what is selected.
    getSelection()?.selectAllChildren(code);
    await navigator.clipboard?.writeText(code.textContent).then(
      () => (copy.textContent = "Copied"),
      () => {},
    );
  };
  section("Use it in your page", element("pre", code), copy);
}

/**
 * Code for an input like this one.
 * @param {any} feed
 */
export const feedCode = ({ data, shape }) =>
  `{ data: new ${data.constructor.name}(${data.length}), shape: [${shape.join(", ")}] }`;

/** @param {string} name */
async function fetched(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`example/${name} could not be fetched: the server answered ${response.status}`);
  return response;
}

/**
 * Loads the model and its example, says what that took, and goes on with `show`.
 * @param {(model: any, expected: any, feeds: Record<string, any>) => Promise<void>} show
 */
export async function demonstrate(show) {
  try {
    status.textContent = "Loading…";
    bar.hidden = false;
    const start = performance.now();
    const { load } = await import(new URL("../model.js", import.meta.url).href);
    const query = new URLSearchParams(location.search);
    let [size, ms] = [0, 0];
    const onProgress = (/** @type {any} */ { fraction, totalBytes }) =>
      ([bar.value, size, ms] = [fraction, totalBytes, performance.now() - start]);
    const [model, expected, bytes] = await Promise.all([
      load({ worker: query.has("worker"), backend: query.get("backend"), repeatable: true, onProgress }),
      fetched("expected.json").then((response) => response.json()),
      fetched("inputs.bin").then((response) => response.arrayBuffer()),
    ]);
    document.title = heading.textContent = model.title;
    const features = model.features.map((/** @type {string} */ name) =>
      name.replace(/^(shader|chromium-experimental)-/, ""),
    );
    const facts = [
      ["Download", size < 1e6 ? `${(size / 1e3).toFixed(1)} kB` : `${(size / 1e6).toFixed(1)} MB`],
      ["Load time", time(ms)],
      ["Backend", `${model.backend === "webgl" ? "WebGL 2" : "WebGPU"}${model.isSoftware ? ", in software" : ""}`],
      ["Optional features", features.join(", ") || "none"],
    ];
    main.append(
      element("dl", ...facts.map(([name, value]) => element("div", element("dt", name), element("dd", value)))),
    );
    const feeds = expected.inputs.map((/** @type {any} */ { name, shape, stored, offset, length }) => [
      name,
      { data: new ARRAYS[stored](bytes, offset, length), shape },
    ]);
    await show(model, expected, Object.fromEntries(feeds));
  } catch (error) {
    Object.assign(status, { className: "failed", textContent: errorText(error) });
  } finally {
    bar.hidden = true;
    document.body.dataset.finished = "";
  }
}
