// Loads the exported detector, and runs it on a picture or on the camera's frames.

/** @import { Found } from "./draw.js" */

import { draw } from "./draw.js";
import { cameraFrames, readPicture } from "../shared/sources.js";

// export.py writes these.
const MODEL = "../model/model.js";
const CLASSES = "./classes.json";

const [choose, camera, chooser, status, failure, bar, canvas] = [
  "#choose",
  "#camera",
  "input",
  "#status",
  "#error",
  "progress",
  "canvas",
].map((selector) => /** @type {any} */ (document.querySelector(selector)));

/** @type {any} */
let model;
/** @type {string[]} */
let names;
/** Stops what the page is showing, when the visitor asks for something else. */
let current = new AbortController();
let filming = false;

async function loadModel() {
  status.textContent = "Loading the model…";
  bar.hidden = false;
  const [{ load }, classes] = await Promise.all([import(MODEL), fetch(CLASSES).then((answer) => answer.json())]).catch(
    () => {
      throw new Error("The model is missing. Run examples/web/export.py, and serve the folder that it writes.");
    },
  );
  names = classes;
  model = await load({ onProgress: (/** @type {{fraction: number}} */ { fraction }) => (bar.value = fraction) });
}

/**
 * @param {ImageBitmap} picture
 * @returns {Promise<Found[]>}
 */
async function detect(picture) {
  const { boxes, classes, scores, count } = await model.run({ pixels: picture });
  return Array.from({ length: Number(count.data[0]) }, (_, index) => {
    const kind = Number(classes.data[index]);
    const box = [...boxes.data.subarray(4 * index, 4 * index + 4)];
    return { name: names[kind].replace("-", " "), kind, score: scores.data[index], box };
  });
}

/**
 * @param {ImageBitmap} picture
 * @param {AbortSignal} signal
 */
async function show(picture, signal) {
  try {
    const start = performance.now();
    const objects = await detect(picture);
    const ms = performance.now() - start;
    if (signal.aborted) return;
    draw(canvas, picture, objects);
    const kinds = [...new Set(objects.map(({ name }) => name))].join(", ");
    const found = objects.length ? `Found ${objects.length}: ${kinds}` : "Found nothing";
    status.textContent = `${ms.toFixed(1)} ms a frame. ${found}.`;
  } finally {
    picture.close();
  }
}

/** @param {unknown} error */
function report(error) {
  const { message } = /** @type {Error} */ (error);
  Object.assign(failure, { textContent: message, hidden: false });
  status.hidden = true;
}

/**
 * Stops what is running, and starts `work` in its place.
 * @param {string} doing
 * @param {(signal: AbortSignal) => Promise<void>} [work]
 */
async function begin(doing, work) {
  current.abort();
  const { signal } = (current = new AbortController());
  setFilming(false);
  Object.assign(status, { textContent: doing, hidden: false });
  failure.hidden = true;
  try {
    await work?.(signal);
  } catch (error) {
    if (signal.aborted) return;
    setFilming(false);
    report(error);
  }
}

/** @param {boolean} on */
function setFilming(on) {
  filming = on;
  camera.textContent = on ? "Stop the camera" : "Start the camera";
}

/** @param {AbortSignal} signal */
async function film(signal) {
  setFilming(true);
  // A copy, so that the boxes are drawn on the very frame that they were found in.
  for await (const video of cameraFrames(signal, "environment")) await show(await createImageBitmap(video), signal);
}

/** @param {File | undefined} file */
function openFile(file) {
  if (file && model) begin(`Looking at ${file.name}…`, async (signal) => show(await readPicture(file), signal));
}

choose.onclick = () => chooser.click();
chooser.onchange = () => {
  openFile(chooser.files[0]);
  // Otherwise choosing the same file again would do nothing.
  chooser.value = "";
};
camera.onclick = () => (filming ? begin("The camera is off.") : begin("Starting the camera…", film));
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  openFile(event.dataTransfer?.files[0]);
};

try {
  await loadModel();
  choose.disabled = camera.disabled = false;
  status.textContent = "Choose a picture, drop one on this page, or start the camera.";
} catch (error) {
  report(error);
} finally {
  bar.hidden = true;
}
