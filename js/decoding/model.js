// A language model or a decoder, on this thread. It follows the rules of Python's LanguageModel.

/** @import { Decoding, Feed, Loaded } from "../formats.js" */
/** @import { Rule } from "../options.js" */
/** @import { WebGpu } from "../webgpu/gpu.js" */
/** @import { Job } from "./sequence.js" */
/** @import { Text } from "../text/main.js" */

import { inputError, modelError } from "../errors.js";
import { checkedFeeds, detach } from "../feeds.js";
import { publicFields } from "../load.js";
import { FLAG, SIGNAL, WHOLE, checkedOptions, isList, isName, isRecord } from "../options.js";
import { abortable } from "../patience.js";
import { Sequence } from "./sequence.js";
import { Stops } from "./stops.js";

/** @type {Record<string, Rule>} */
export const GENERATE = {
  maxTokens: WHOLE,
  temperature: ["0 or more", (value) => Number.isFinite(value) && value >= 0],
  topK: WHOLE,
  topP: ["between 0 and 1", (value) => Number.isFinite(value) && value >= 0 && value <= 1],
  repetitionPenalty: ["more than 0", (value) => Number.isFinite(value) && value > 0],
  seed: WHOLE,
  stop: ["a string or a list of strings, none of them empty", (value) => [value].flat().every((x) => x && isName(x))],
  ignoreEnd: FLAG,
  variables: ["an object", isRecord],
  feeds: ["an object with inputs by name", isRecord],
  signal: SIGNAL,
};

/** @param {unknown} prompt */
const isChat = (prompt) => Array.isArray(prompt) && prompt.some(isRecord);

/**
 * @param {Loaded} loaded
 * @param {Text | undefined} text
 */
export function generator(loaded, text) {
  const gpu = /** @type {WebGpu} */ (loaded.gpu);
  const { context, vocabulary, defaults, names, ends, noText } = /** @type {Decoding} */ (loaded.model.decoding);
  const sequence = new Sequence(loaded);

  const tokenizer = () => {
    if (!text) throw modelError(noText);
    return text;
  };

  /** @param {unknown} given */
  function checkedTokens(given) {
    if (!isList(given)) throw inputError("tokens must be a list of ids.");
    return Array.from(given, (item) => {
      const token = typeof item === "bigint" ? Number(item) : item;
      if (!Number.isInteger(token))
        throw inputError(`tokens must be one flat list of integers, but hold ${String(token)}.`);
      if (token < 0 || token >= vocabulary) {
        throw inputError(`there is no token ${token}: the model's are 0 to ${vocabulary - 1}.`);
      }
      return /** @type {number} */ (token);
    });
  }

  /** @type {(prompt: any, variables: unknown) => void} */
  const refuseVariables = (prompt, variables) => {
    if (variables && !isChat(prompt)) {
      throw inputError("variables are for the chat template, which only a prompt of messages uses.");
    }
  };

  /**
   * @param {any} prompt
   * @param {unknown} given
   */
  async function* generate(prompt, given) {
    const options = checkedOptions("generate", given, GENERATE);
    const { maxTokens, temperature, topK, topP, repetitionPenalty, seed, stop, ignoreEnd, variables, signal } = {
      ...defaults,
      ...options,
    };
    if (gpu.end.error) throw gpu.end.error;
    signal?.throwIfAborted();
    refuseVariables(prompt, variables);
    const isText = isName(prompt) || isChat(prompt);
    if (!isText && options.stop?.length)
      throw inputError("stop strings need a prompt of text or messages, not of token ids.");
    const tokens = checkedTokens(isText ? tokenizer().prompt(prompt, variables) : prompt);
    const [promptTokens, room] = [tokens.length, context - tokens.length];
    if (!promptTokens) throw inputError("the prompt is empty, and the model needs at least one token to go on from.");
    if (room < 1)
      throw inputError(`the prompt has ${promptTokens} tokens, which leaves no room in the context of ${context}.`);

    const strings = isText ? [stop ?? []].flat() : [];
    const closers = isText ? tokenizer().closers(strings, isChat(prompt) && !ignoreEnd) : [];
    const [endTokens, stops] = [new Set([...(ignoreEnd ? [] : ends), ...closers]), new Stops(strings)];
    const spell = isText ? tokenizer().stream(isChat(prompt), tokens) : undefined;
    // Within these bounds, a temperature or a penalty can divide a score in float32.
    const settings = [temperature, topK, topP, repetitionPenalty].map((x) => x && Math.min(Math.max(x, 1e-30), 1e30));
    /** @type {[string, Feed][]} */
    const picking = [
      [names.settings, { shape: [4], data: Float32Array.from(settings) }],
      [names.seed, { shape: [], data: Uint32Array.of(seed ?? Math.random() * 2 ** 32) }],
    ];
    const lasting = checkedFeeds(loaded.model, options.feeds ?? {}, gpu);
    /** @type {Promise<void>[]} */
    const checks = [];
    detach(lasting, (feed) => gpu.snapshot(feed, checks));
    /** @type {Job} */
    const job = { tokens, left: Math.min(maxTokens ?? room, room), picking: new Map(picking), lasting, signal };
    /** @param {string} reason */
    const figures = (reason) => ({
      promptTokens,
      reusedTokens: job.reused ?? 0,
      tokens: tokens.length - promptTokens,
      reason,
    });
    /** @type {Promise<number> | undefined} */
    let picked;
    let reason = "maxTokens";
    try {
      await Promise.all(checks);
      while (job.left) {
        const token = await abortable((picked = sequence.pick(job)), signal);
        if (endTokens.has(token)) {
          reason = "end";
          break;
        }
        const piece = spell ? stops.passed(spell(token)) : token;
        if (piece !== "") yield piece;
        if (stops.isMet) return figures("stop");
      }
    } finally {
      // After an abort, a step may still be about to read them.
      const giveBack = () => lasting.forEach(({ buffer }) => buffer && gpu.giveBack(buffer));
      Promise.resolve(picked).then(giveBack, giveBack);
    }
    if (reason !== "end" && (maxTokens ?? Infinity) > room) {
      throw inputError(
        `the context of ${context} tokens is full, with ${promptTokens} of the prompt and ${room} more.`,
      );
    }
    if (stops.held) yield stops.held;
    return figures(reason);
  }

  return {
    ...publicFields(loaded),
    ...{ context, vocabulary, hasText: !!text, hasChatTemplate: !!text?.hasChatTemplate },
    generate,
    /** @type {(prompt: any, variables?: unknown) => Promise<number[]>} */
    async encode(prompt, variables) {
      if (!isName(prompt) && !isChat(prompt)) throw inputError("encode takes text or a list of chat messages.");
      refuseVariables(prompt, variables);
      return tokenizer().encode(prompt, variables);
    },
    decode: async (/** @type {unknown} */ tokens) => tokenizer().decode(checkedTokens(tokens)),
    dispose: () => gpu.dispose(),
  };
}
