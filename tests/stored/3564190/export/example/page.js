// Runs the exported example, checks it against the stored result, and shows the profile.
// Add ?worker for a worker, and ?backend=webgl or ?backend=webgpu to choose.

/** @type {Record<string, any>} */
const ARRAYS = { float32: Float32Array, int32: Int32Array, uint32: Uint32Array, int8: Int8Array, uint8: Uint8Array };

const [heading, status, bar, main] = ["h1", "#status", "progress", "main"].map(
  (selector) => /** @type {any} */ (document.querySelector(selector)),
);

/**
 * @param {string} tag
 * @param {...(Node | string)} children
 */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/**
 * @param {string} title
 * @param {string[]} header
 * @param {string[][]} rows
 */
function showTable(title, header, rows) {
  const line = (/** @type {string[]} */ cells, tag = "td") => element("tr", ...cells.map((cell) => element(tag, cell)));
  main.append(element("h2", title), element("table", line(header, "th"), ...rows.map((cells) => line(cells))));
}

/** @param {string} name */
async function fetched(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`example/${name} could not be fetched: the server answered ${response.status}`);
  return response;
}

/**
 * The largest difference over the largest value.
 * @param {any} output
 * @param {any} expected
 */
function errorOf({ data, shape }, { shape: wanted, step, values, largest }) {
  if (String(shape) !== String(wanted)) return Infinity;
  const errors = values.map((/** @type {number | string} */ value, /** @type {number} */ i) =>
    Object.is(Number(value), data[i * step]) ? 0 : Math.abs(data[i * step] - Number(value)) / (largest || 1),
  );
  return Math.max(0, ...errors);
}

async function demonstrate() {
  status.textContent = "Loading…";
  bar.hidden = false;
  const { load } = await import(new URL("../model.js", import.meta.url).href);
  const query = new URLSearchParams(location.search);
  const [worker, backend] = [query.has("worker"), query.get("backend") ?? undefined];
  const [model, expected, bytes] = await Promise.all([
    load({ worker, backend, onProgress: (/** @type {any} */ progress) => (bar.value = progress.fraction) }),
    fetched("expected.json").then((response) => response.json()),
    fetched("inputs.bin").then((response) => response.arrayBuffer()),
  ]);
  document.title = heading.textContent = model.title;
  status.textContent = "Running…";
  const inputs = Object.fromEntries(
    expected.inputs.map((/** @type {any} */ { name, shape, stored, offset, length }) => [
      name,
      { data: new ARRAYS[stored](bytes, offset, length), shape },
    ]),
  );
  const outputs = await model.run(inputs);
  /** @type {[string, number][]} */
  const errors = expected.outputs.map((/** @type {any} */ x) => [x.name, errorOf(outputs[x.name], x)]);
  const passed = errors.every(([, error]) => error <= expected.tolerance);
  status.className = passed ? "passed" : "failed";
  status.textContent = `The example ${passed ? "matches" : "differs from"} its stored result, on ${model.backend}.`;
  const rows = errors.map(([name, error]) => [
    name,
    outputs[name].dtype,
    outputs[name].shape.join(" × "),
    error.toExponential(1),
  ]);
  showTable("Outputs", ["Name", "Dtype", "Shape", `Difference (at most ${expected.tolerance})`], rows);
  bar.removeAttribute("value");
  showProfile(await model.profile(inputs));
  model.dispose();
}

/** @param {import("../runtime/interface.js").Profile} profile */
function showProfile(profile) {
  const time = (/** @type {number} */ ms) => `${ms.toFixed(ms < 10 ? 3 : 1)} ms`;
  const share = (/** @type {number} */ percent) => `${percent.toFixed(1)}%`;
  const save = Object.assign(element("a", "Save it as JSON."), { download: "profile.json" });
  save.setAttribute("href", URL.createObjectURL(new Blob([JSON.stringify(profile)], { type: "application/json" })));
  const summary = `A run takes ${time(profile.wall_ms)}, and its ${profile.dispatches} dispatches ${time(profile.gpu_ms)}. `;
  main.append(
    element("h2", "Profile"),
    element("p", summary, save),
    ...profile.findings.map(({ text }) => element("p", text)),
  );
  const phases = Object.entries(profile.phases).map(([name, ms]) => [
    name,
    time(ms),
    share((100 * ms) / profile.wall_ms),
  ]);
  showTable("Wall time", ["Phase", "Time", "Share"], phases);
  const slowest = [...profile.kernels].sort((a, b) => b.gpu_ms - a.gpu_ms).slice(0, 20);
  const kernels = slowest.map(({ name, nodes, gpu_ms, percent }) => [
    name,
    nodes[0] ?? "",
    time(gpu_ms),
    share(percent),
  ]);
  showTable("Slowest kernels", ["Kernel", "Node", "GPU time", "Share"], kernels);
  main.append(element("p", profile.gpu_timing?.summary ?? ""));
}

demonstrate()
  .catch((error) => {
    status.className = "failed";
    status.textContent = `${error.name}: ${error.message}`;
  })
  .finally(() => {
    bar.hidden = true;
    document.body.dataset.finished = "";
  });
