// Generates from the visitor's prompt.

import { demonstrate, element, errorText, feedCode, section, showCode, showInputs, status, time } from "./parts.js";

const MOST_TOKENS = 256;

demonstrate(async (model, { prompt }, feeds) => {
  const isText = model.hasText && !prompt.length;
  const isChat = isText && model.hasChatTemplate;
  const first = isChat ? "What is a GPU?" : isText ? "Once upon a time" : (prompt.length ? prompt : [1]).join(", ");
  /** @param {string} text */
  const promptOf = (text) =>
    isChat
      ? [{ role: "user", content: text }]
      : isText
        ? text
        : text
            .split(/[\s,]+/)
            .filter(Boolean)
            .map(Number);
  Object.assign(status, { className: "passed", textContent: `The model is ready, on ${model.backend}.` });

  const box = Object.assign(element("textarea"), { rows: 3, value: first, ariaLabel: "Prompt" });
  const [button, answer, figures] = [element("button", "Generate"), element("output"), element("p")];
  section(isText ? "Try your own prompt" : "Try your own token ids", box, button, answer, figures);
  /** @type {AbortController | undefined} */
  let running;
  button.onclick = async () => {
    if (running) return running.abort();
    const { signal } = (running = new AbortController());
    [button.textContent, answer.textContent, figures.textContent] = ["Stop", "", ""];
    const start = performance.now();
    let firstMs;
    try {
      const given = promptOf(box.value);
      const room = model.context - (isText ? await model.encode(given) : given).length;
      const pieces = model.generate(given, { maxTokens: Math.max(Math.min(MOST_TOKENS, room), 0), feeds, signal });
      let step;
      while (!(step = await pieces.next()).done) {
        firstMs ??= performance.now() - start;
        answer.append(isText ? step.value : `${step.value} `);
      }
      const { tokens } = step.value;
      const ms = performance.now() - start;
      const rate =
        tokens > 1 && firstMs && firstMs < ms
          ? `, then ${((1000 * (tokens - 1)) / (ms - firstMs)).toFixed(1)} a second`
          : "";
      figures.textContent = `${tokens} tokens: the first after ${time(firstMs ?? ms)}${rate}.`;
    } catch (error) {
      figures.textContent = signal.aborted ? "Stopped." : errorText(error);
    }
    [running, button.textContent] = [undefined, "Generate"];
  };

  const fed = Object.entries(feeds).map(([name, feed]) => `  [${JSON.stringify(name)}]: ${feedCode(feed)},`);
  showCode([
    "const lm = await load();",
    `const prompt = ${JSON.stringify(promptOf(first))};`,
    ...(fed.length ? ["const feeds = {", ...fed, "};"] : []),
    `for await (const piece of lm.generate(prompt, { maxTokens: 64${fed.length ? ", feeds" : ""} })) {`,
    "  console.log(piece);",
    "}",
  ]);
  showInputs(model.inputs);
});
