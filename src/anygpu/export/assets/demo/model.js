// Runs the exported example, checks it against the stored result, shows the profile, and takes the visitor's picture.

import {
  bar,
  demonstrate,
  element,
  errorText,
  feedCode,
  main,
  section,
  showCode,
  showInputs,
  status,
  table,
  time,
} from "./parts.js";

/** @type {Record<string, object>} */
const SCALINGS = {
  "The input's default": {},
  "-1 to 1": { range: [-1, 1] },
  "0 to 255": { range: [0, 255] },
  "ImageNet's mean and deviation": { range: [0, 1], mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] },
};

/**
 * The largest difference over the largest value.
 * @param {any} output
 * @param {any} expected
 */
function errorOf({ data, shape }, { shape: wanted, step, values, largest }) {
  if (String(shape) !== String(wanted)) return Infinity;
  const errors = values.map((/** @type {number | string} */ value, /** @type {number} */ i) =>
    Object.is(Number(value), Number(data[i * step]))
      ? 0
      : Math.abs(Number(data[i * step]) - Number(value)) / (largest || 1),
  );
  return Math.max(0, ...errors);
}

/**
 * The height and width, if the shape looks like a picture's.
 * @param {number[]} shape
 */
function sidesOf(shape) {
  const [a, b, c] = shape.slice(-3);
  const [channels, ...sides] = a <= c ? [a, b, c] : [c, a, b];
  return shape.length > 2 && shape.length < 5 && [1, 3, 4].includes(channels) && Math.min(...sides) > 4 ? sides : null;
}

/** @param {ArrayLike<number | bigint>} data */
function valuesText(data) {
  const values = Array.from(data, Number);
  const shown = (/** @type {number} */ value) => +value.toPrecision(3);
  if (values.length <= 8) return values.map(shown).join(", ");
  const largest = [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, 3);
  return `largest: ${largest.map((index) => `${shown(values[index])} at ${index}`).join(", ")}`;
}

/**
 * @param {any} model
 * @param {Record<string, any>} feeds
 * @param {string} name The input that takes the picture.
 */
function offerPicture(model, feeds, name) {
  const chooser = Object.assign(element("input"), { type: "file", accept: "image/*" });
  const scaling = element("select", ...Object.keys(SCALINGS).map((text) => element("option", text)));
  const result = element("output");
  section(
    "Try your own picture",
    element("label", "Picture: ", chooser),
    element("label", "Pixel values: ", scaling),
    result,
  );
  chooser.onchange = scaling.onchange = async () => {
    if (!chooser.files.length) return;
    try {
      const image = await createImageBitmap(chooser.files[0]);
      const given = { ...feeds, [name]: { image, size: sidesOf(feeds[name].shape), ...SCALINGS[scaling.value] } };
      const start = performance.now();
      const outputs = Object.entries(await model.run(given));
      const took = element("p", `That took ${time(performance.now() - start)}. The picture stays on this device.`);
      const own = Object.assign(element("canvas"), {
        width: 240,
        height: Math.ceil((240 * image.height) / image.width),
      });
      own.getContext("2d").drawImage(image, 0, 0, own.width, own.height);
      /** @type {[string, any][]} */
      const drawings = [];
      for (const [key, { data, shape, dtype }] of outputs) {
        if (!sidesOf(shape) || (shape.length > 3 && shape[0] > 1) || dtype === "float64") continue;
        const values = Array.from(data, Number).filter(Number.isFinite);
        const range = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
        drawings.push([key, { canvas: Object.assign(element("canvas"), { title: key }), range }]);
      }
      if (drawings.length) await model.run(given, { draw: Object.fromEntries(drawings) });
      image.close();
      const rows = outputs.map(([key, { data, shape }]) => [key, shape.join(" × "), valuesText(data)]);
      result.replaceChildren(
        own,
        ...drawings.map(([, { canvas }]) => canvas),
        took,
        table(["Output", "Shape", "Values"], rows),
      );
    } catch (error) {
      result.textContent = errorText(error);
    }
  };
}

/** @param {import("../interface.js").Profile} profile */
function showProfile(profile) {
  const share = (/** @type {number} */ percent) => `${percent.toFixed(1)}%`;
  const save = Object.assign(element("a", "Save it as JSON."), { download: "profile.json" });
  save.setAttribute("href", URL.createObjectURL(new Blob([JSON.stringify(profile)], { type: "application/json" })));
  const summary = `A run takes ${time(profile.wall_ms)}, and its ${profile.dispatches} dispatches ${time(profile.gpu_ms)}. `;
  section("Profile", element("p", summary, save), ...profile.findings.map(({ text }) => element("p", text)));
  const phases = Object.entries(profile.phases).map(([name, ms]) => [
    name,
    time(ms),
    share((100 * ms) / profile.wall_ms),
  ]);
  section("Wall time", table(["Phase", "Time", "Share"], phases));
  const slowest = [...profile.kernels].sort((a, b) => b.gpu_ms - a.gpu_ms).slice(0, 20);
  const kernels = slowest.map(({ name, nodes, gpu_ms, percent }) => [
    name,
    nodes[0] ?? "",
    time(gpu_ms),
    share(percent),
  ]);
  section("Slowest kernels", table(["Kernel", "Node", "GPU time", "Share"], kernels));
  main.append(element("p", profile.gpu_timing?.summary ?? ""));
}

demonstrate(async (model, expected, feeds) => {
  status.textContent = "Running…";
  const lines = Object.entries(feeds).map(([name, feed]) => {
    const remark = sidesOf(feed.shape) ? " // or an image, a canvas or a video" : "";
    return `  [${JSON.stringify(name)}]: ${feedCode(feed)},${remark}`.replace(
      /^ {2}\["(?!__proto__)(\w+)"\]/,
      '  "$1"',
    );
  });
  const first = `outputs[${JSON.stringify(model.outputs[0]?.name)}]`;
  showCode([
    "const model = await load();",
    "const outputs = await model.run({",
    ...lines,
    "});",
    `console.log(${first}.data);`,
  ]);
  showInputs(model.inputs);
  const outputs = await model.run(feeds);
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
  section("Outputs", table(["Name", "Dtype", "Shape", `Difference (at most ${expected.tolerance})`], rows));
  const pictured = Object.keys(feeds).find((name) => sidesOf(feeds[name].shape));
  if (pictured !== undefined) offerPicture(model, feeds, pictured);
  bar.removeAttribute("value");
  showProfile(await model.profile(feeds));
});
