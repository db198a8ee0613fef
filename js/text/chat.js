// Checks chat messages, and writes them out in the model's template.

import { Template } from "@huggingface/jinja";

import { inputError, modelError, quoted, reasonOf } from "../errors.js";
import { isName, isRecord } from "../options.js";

export class Chat {
  #sources;
  #tokens;
  /** @type {Record<string, Template>} */
  #parsed = {};

  /**
   * @param {Record<string, string>} sources The templates by name.
   * @param {Record<string, string>} tokens The text of "bos_token" and the like.
   */
  constructor(sources, tokens) {
    this.#sources = sources;
    this.#tokens = tokens;
  }

  /**
   * @param {unknown[]} messages
   * @param {any} variables
   * @param {(text: string) => string} guard Is applied to all of the caller's text.
   */
  render(messages, variables, guard) {
    if (!isRecord(variables) || "messages" in variables)
      throw inputError('variables must be an object with no "messages".');
    const name = variables.tools && this.#sources.tool_use ? "tool_use" : "default";
    if (!this.#sources[name]) throw modelError("the model has no chat template. Give it text, and not messages.");
    const given = guarded({ ...variables, messages: Array.from(messages, checked) }, guard);
    try {
      this.#parsed[name] ??= new Template(this.#sources[name]);
    } catch (error) {
      throw modelError(`the model's chat template fails: ${reasonOf(error)}`);
    }
    try {
      const defaults = { tools: null, documents: null, add_generation_prompt: true };
      return this.#parsed[name].render({ ...defaults, ...this.#tokens, ...given });
    } catch (error) {
      throw inputError(`the model's chat template refuses these messages: ${reasonOf(error)}`);
    }
  }
}

/**
 * @param {any} value
 * @param {(text: string) => string} guard
 * @returns {any}
 */
function guarded(value, guard, depth = 0) {
  if (depth > 200) throw inputError("the messages or variables are nested too deeply.");
  const inner = (/** @type {unknown} */ item) => guarded(item, guard, depth + 1);
  if (isName(value)) return guard(value);
  if (Array.isArray(value)) return value.map(inner);
  if (isRecord(value))
    return Object.fromEntries(
      Object.entries(value)
        .filter(([, x]) => x !== undefined)
        .map(inner),
    );
  if (value === null || ["number", "boolean"].includes(typeof value)) return value;
  throw inputError(`messages and variables may hold only what JSON can, not ${String(value)}.`);
}

/**
 * Content in parts is joined, since few templates of text models expect it.
 * @param {any} message
 * @param {number} index
 */
function checked(message, index) {
  if (!isRecord(message) || !isName(message.role)) {
    throw inputError(`message ${index} must be an object with a "role" and a "content".`);
  }
  const { content } = message;
  if (Array.isArray(content)) {
    for (const part of content) {
      if (part?.type !== "text" || !isName(part.text)) {
        throw inputError(`message ${index} has a part ${quoted(part?.type)}. Parts must be { type: "text", text }.`);
      }
    }
    return { ...message, content: content.map(({ text }) => text).join("") };
  }
  if (!isName(content) && !((content ?? null) === null && message.tool_calls?.length)) {
    throw inputError(`the "content" of message ${index} must be text.`);
  }
  return message;
}
