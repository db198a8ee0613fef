// A chat. Each turn sends the whole conversation, of which the model reads only what its cache lacks.

import { loadModels, report, say } from "../shared/loading.js";

const MOST_TOKENS = 512;

const [chat, form, box, send, clear] = ["#chat", "form", "textarea", "#send", "#clear"].map(
  (selector) => /** @type {any} */ (document.querySelector(selector)),
);

const [model] = await loadModels(["model"], { worker: true });
/** @type {{role: string, content: string}[]} */
let messages = [];
/** @type {AbortController | undefined} */
let answering;

/** @param {{role: string, content: string}} message */
function add(message) {
  messages.push(message);
  return chat.appendChild(
    Object.assign(document.createElement("p"), { className: message.role, textContent: message.content }),
  );
}

/** @param {AbortSignal} signal */
async function answer(signal) {
  // The oldest turns go when an answer would no longer fit.
  const roomFor = async () => model.context - (await model.encode(messages)).length;
  while (messages.length > 1 && (await roomFor()) < Math.min(MOST_TOKENS, model.context / 2)) messages.splice(0, 2);
  const maxTokens = Math.max(Math.min(MOST_TOKENS, await roomFor()), 0);
  const pieces = model.generate([...messages], { maxTokens, signal });
  const message = { role: "assistant", content: "" };
  const shown = add(message);
  const start = performance.now();
  for (;;) {
    const { done, value } = await pieces.next();
    if (done)
      return say(
        `${value.tokens} tokens, at ${((1000 * value.tokens) / (performance.now() - start)).toFixed(1)} a second.`,
      );
    shown.textContent = message.content += value;
    chat.scrollTop = chat.scrollHeight;
  }
}

form.onsubmit = async (/** @type {Event} */ event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const { signal } = (answering = new AbortController());
  add({ role: "user", content: box.value });
  [box.value, box.required, send.textContent, clear.disabled] = ["", false, "Stop", true];
  say("Answering…");
  await answer(signal).catch((error) => (signal.aborted ? say("Stopped.") : report(error)));
  [answering, box.required, send.textContent, clear.disabled] = [undefined, true, "Send", false];
};
box.onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) form.requestSubmit();
};
clear.onclick = () => {
  messages = [];
  chat.replaceChildren();
};
send.disabled = clear.disabled = false;
say(model.isSoftware ? "Ready, but this browser has found no GPU, so answers will be very slow." : "Ready.");
