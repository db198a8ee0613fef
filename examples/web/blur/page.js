// Draws the camera with its background blurred. The runtime takes the video and fills the canvas itself.

import { loadModels, report, say } from "../shared/loading.js";
import { cameraFrames } from "../shared/sources.js";

const [button, slider, canvas] = ["button", "input", "canvas"].map(
  (selector) => /** @type {any} */ (document.querySelector(selector)),
);

const [model] = await loadModels(["model"]);
/** @type {AbortController | undefined} */
let filming;

/** @param {AbortSignal} signal */
async function film(signal) {
  let [frames, since] = [0, performance.now()];
  for await (const video of cameraFrames(signal, "user")) {
    await model.run(
      { frame: { image: video, crop: true }, strength: slider.valueAsNumber },
      { draw: { picture: canvas } },
    );
    canvas.hidden = false;
    const seconds = (performance.now() - since) / 1000;
    if (++frames > 1 && seconds > 1) {
      say(`${(frames / seconds).toFixed(1)} frames a second, on ${model.backend}.`);
      [frames, since] = [0, performance.now()];
    }
  }
}

button.onclick = async () => {
  if (filming) return filming.abort();
  const { signal } = (filming = new AbortController());
  button.textContent = "Stop the camera";
  say("Starting the camera…");
  await film(signal).then(() => say("The camera is off."), report);
  [filming, button.textContent] = [undefined, "Start the camera"];
};
button.disabled = false;
say("Ready.");
