// Transcribes a file, 30 seconds at a time. What the encoder has heard goes to the decoder on the GPU, in the worker.

import { loadModels, report, say } from "../shared/loading.js";

const RATE = 16000;
const PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>";

const [chooser, output] = ["input", "output"].map((selector) => /** @type {any} */ (document.querySelector(selector)));

const [encoder, decoder] = await loadModels(["encoder", "decoder"], { worker: true });

/** @param {File} file */
async function transcribe(file) {
  const sound = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer()).catch(() => {
    throw new Error(`${file.name} is not a sound that this browser can read.`);
  });
  const [length] = encoder.inputs[0].shape;
  const maxTokens = decoder.context - (await decoder.encode(PROMPT)).length;
  for (let start = 0; start < sound.length; start += length) {
    say(`Listening, at ${start / RATE} of ${Math.ceil(sound.duration)} seconds…`);
    const audio = new Float32Array(length);
    for (let channel = 0; channel < sound.numberOfChannels; channel++) {
      const samples = sound.getChannelData(channel).subarray(start, start + length);
      samples.forEach((sample, i) => (audio[i] += sample / sound.numberOfChannels));
    }
    const { heard } = await encoder.run({ audio }, { keep: true });
    try {
      const feeds = { encoder_hidden_states: heard };
      for await (const piece of decoder.generate(PROMPT, { feeds, maxTokens })) output.append(piece);
    } finally {
      heard.release();
    }
  }
}

chooser.onchange = async () => {
  if (!chooser.files.length) return;
  [chooser.disabled, output.textContent] = [true, ""];
  await transcribe(chooser.files[0]).then(() => say("Done."), report);
  chooser.disabled = false;
};
chooser.disabled = false;
say("Ready.");
