// Text to tokens and back, on Hugging Face's libraries. It follows api/language/ in Python.

import { Tokenizer } from "@huggingface/tokenizers";

import { inputError, modelError, quoted } from "../errors.js";
import { isName } from "../options.js";
import { Chat } from "./chat.js";

// Put inside a control token's text, this keeps it from being matched. The normalizer, which runs after the matching,
// takes it out again. It is random cuneiform: no text holds it, and a template's filters leave it alone.
const GUARD = String.fromCodePoint(...crypto.getRandomValues(new Uint32Array(8)).map((x) => 0x12000 + (x % 0x300)));

// Byte-level vocabularies spell a byte as its own character if that is visible, and count the others from U+0100.
const BYTES = new Map();
for (let byte = 0, hidden = 0x100; byte < 256; byte++) {
  const isVisible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  BYTES.set(String.fromCharCode(isVisible ? byte : hidden++), byte);
}

/** @param {string} text */
const utf8 = (text) => new TextEncoder().encode(text);
const newDecoder = () => new TextDecoder("utf-8", { ignoreBOM: true });

/** @type {(tokens: number[], start: number[]) => boolean} */
const startsWith = (tokens, start) => start.every((token, i) => tokens[i] === token);

export class Text {
  #pipeline;
  #document;
  #added;
  /** @type {{content: string, lstrip: boolean, rstrip: boolean}[]} */
  #stripping;
  /** @type {Map<number, string>} */
  #controls;
  #chat;

  /** @param {import("../formats.js").TextDocument} document */
  constructor(document) {
    const { pipeline, controls, templates, tokens, sample } = (this.#document = document);
    const unguarding = { type: "Replace", pattern: { String: GUARD }, content: "" };
    const normalizer = { type: "Sequence", normalizers: [unguarding, ...pipeline.normalizer.normalizers] };
    // The library would strip what JavaScript takes for white space, which is not quite what Unicode does.
    this.#stripping = pipeline.added_tokens.filter((/** @type {any} */ x) => x.lstrip || x.rstrip);
    const added_tokens = pipeline.added_tokens.map((/** @type {any} */ x) => ({ ...x, lstrip: false, rstrip: false }));
    this.#pipeline = new Tokenizer({ ...pipeline, normalizer, added_tokens }, {});
    this.#added = this.#pipeline.get_added_tokens_decoder();
    this.#controls = new Map(controls);
    this.#chat = new Chat(templates, tokens);
    this.hasChatTemplate = Object.hasOwn(templates, "default");
    // The library passes over settings that it does not know.
    if (String(this.#encoded(sample[0])) !== String(sample[1])) {
      throw modelError(`the tokenizer splits ${quoted(sample[0])} otherwise in JavaScript than in Python.`);
    }
  }

  /**
   * @param {any} prompt Text or messages.
   * @param {any} [variables]
   * @returns {number[]}
   */
  encode(prompt, variables) {
    const { prefix, suffix, chatHasPrefix } = this.#document;
    if (isName(prompt)) return [...prefix, ...this.#encoded(prompt), ...suffix];
    const sample = this.#document.chatSample;
    // JavaScript's Jinja is not quite Python's. It drops what a loop writes before `break`, for one.
    if (sample && this.#chat.render(sample[0], {}, String) !== sample[1]) {
      throw modelError("the model's chat template gives another text in JavaScript than in Python. Give it text.");
    }
    const text = this.#chat.render(prompt, variables ?? {}, (x) => this.#guarded(x));
    // A template's tojson may have escaped the guard.
    const escaped = GUARD.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16)}`);
    const tokens = this.#encoded(text.replaceAll(escaped, GUARD));
    return chatHasPrefix ? this.#prefixed(tokens) : tokens;
  }

  /** @type {Text["encode"]} As `encode`, but with one BOS whether or not a text spells it out, and nothing after it. */
  prompt(prompt, variables) {
    return isName(prompt) ? this.#prefixed(this.#encoded(prompt)) : this.encode(prompt, variables);
  }

  /** @param {number[]} tokens */
  decode(tokens) {
    const { prefix, suffix } = this.#document;
    if (startsWith(tokens, prefix)) tokens = tokens.slice(prefix.length);
    if (suffix.length && startsWith(tokens.slice(-suffix.length), suffix)) tokens = tokens.slice(0, -suffix.length);
    return newDecoder().decode(Uint8Array.from(tokens.flatMap((token, i) => [...this.#bytes(token, !i)])));
  }

  /**
   * Gives a function from each token after a prompt to the characters that it completes. Control tokens give none.
   * @param {boolean} isChat
   * @param {number[]} prompt
   */
  stream(isChat, prompt) {
    const characters = newDecoder();
    let startsText = isChat || String(prompt) === String(this.#document.prefix);
    return (/** @type {number} */ token) => {
      if (this.#controls.has(token)) return "";
      const bytes = this.#bytes(token, startsText);
      startsText = false;
      return characters.decode(bytes, { stream: true });
    };
  }

  /**
   * The control tokens that end an answer: they give no text in which to find a stop string.
   * @param {string[]} stops
   * @param {boolean} endsTurn
   */
  closers(stops, endsTurn) {
    const texts = endsTurn ? [...stops, this.#document.tokens.eos_token] : stops;
    return [...this.#controls].filter(([, text]) => texts.includes(text)).map(([token]) => token);
  }

  /** @param {number[]} tokens */
  #prefixed(tokens) {
    return startsWith(tokens, this.#document.prefix) ? tokens : [...this.#document.prefix, ...tokens];
  }

  /** @param {string} text */
  #encoded(text) {
    if (/\p{Surrogate}/u.test(text)) throw inputError("the text has a lone surrogate, which is no character.");
    for (const { content, lstrip, rstrip } of this.#stripping) {
      const parts = text.split(content).map((part, i, { length }) => {
        if (rstrip && i) part = part.replace(/^\p{White_Space}+/u, "");
        return lstrip && i < length - 1 ? part.replace(/(?<!\p{White_Space})\p{White_Space}+$/u, "") : part;
      });
      text = parts.join(content);
    }
    // Python's library drops what the vocabulary cannot spell.
    return this.#pipeline.encode(text, { add_special_tokens: false }).ids.filter((id) => id !== undefined);
  }

  /** @param {string} text */
  #guarded(text) {
    const cuts = new Set([0, text.length]);
    for (const control of this.#controls.values()) {
      const [first] = control;
      for (let at = -1; (at = text.indexOf(control, at + 1)) >= 0;) cuts.add(at + first.length);
    }
    const ordered = [...cuts].sort((a, b) => a - b);
    return ordered
      .slice(1)
      .map((end, i) => text.slice(ordered[i], end))
      .join(GUARD);
  }

  /**
   * @param {number} token
   * @param {boolean} startsText
   */
  #bytes(token, startsText) {
    const { decoder } = this.#pipeline;
    // An embedding is often padded with rows that have no token.
    const spelling = this.#pipeline.id_to_token(token) ?? "";
    if (!spelling) return new Uint8Array();
    if (this.#document.pipeline.decoder?.type === "ByteLevel") {
      const bytes = Array.from(spelling, (letter) => BYTES.get(letter));
      return this.#added.has(token) || bytes.includes(undefined) ? utf8(spelling) : Uint8Array.from(bytes);
    }
    if (/^<0x[\da-f]{2}>$/i.test(spelling)) return Uint8Array.of(Number(spelling.slice(1, -1)));
    if (!decoder) return utf8(startsText ? spelling : ` ${spelling}`);
    // A decoder drops the space before a text's first token, so a later one is decoded behind a letter.
    return utf8(startsText ? decoder.decode([spelling]) : decoder.decode(["a", spelling]).slice(1));
  }
}
