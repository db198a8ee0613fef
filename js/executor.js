// What replaying a plan takes on every backend: compiling it, and knowing which inputs it holds for.

/** @import { Checked, Dispatch, Feed, Marks, Plan, Port, Step, Symbols } from "./formats.js" */

import { inputError, quoted, shapeText } from "./errors.js";
import { accepts, brokenGuard, resolve, unify } from "./sizes.js";

export const READ_BACK = "read-back for ";

export const SOFTWARE = /swiftshader|llvmpipe|softpipe|software|basic render/i;

/** What a run rejects with if a tensor did not fit float16. It is then repeated on the plain plan. */
export const OVERFLOW = Symbol();

/**
 * @param {Step[]} steps
 * @returns {Dispatch[]}
 */
export const dispatchesIn = (steps) =>
  steps.flatMap((step) => {
    if (step.op === "if") return dispatchesIn([...step.then, ...step.otherwise]);
    return step.op === "loop" ? dispatchesIn(step.body) : step.op === "dispatch" ? [step] : [];
  });

/**
 * @param {Marks} marks
 * @param {string} phase
 */
export const mark = (marks, phase) => marks.push([phase, performance.now()]);

/**
 * Why a plan does not hold for what a node read back.
 * @param {string} source
 * @param {ArrayLike<number>} words
 */
export const refusalOf = (source, words) =>
  `node ${quoted(source)} got ${shapeText(Array.from(words))} from these inputs, ` +
  "which lies outside the exported range. Export again with them among the examples.";

/**
 * What a kernel reported. A 64-bit index is saturated to 32 bits.
 * @param {Checked} check
 * @param {number} index
 * @param {Symbols} symbols
 */
export function checkError({ source, size, complaint }, index, symbols) {
  const beyond = Math.abs(index) === 2 ** 31 - 1 ? ` or ${index < 0 ? "less" : "more"}` : "";
  return inputError(
    complaint ?? `${source} got index ${index}${beyond}, but its axis has ${resolve(size ?? 0, symbols)} entries.`,
  );
}

/**
 * @param {unknown} data
 * @param {Port} port
 * @param {() => void} giveBack Is called once at most.
 */
export function keptOutput(data, { stored }, giveBack) {
  let isReleased = false;
  const release = () => {
    if (!isReleased) giveBack();
    isReleased = true;
  };
  return { data, stored, release };
}

/** A backend's subclass adds the other members of `Executor`. */
export class BaseExecutor {
  /** @type {Promise<void> | undefined} */
  compiling;
  isCompiled = false;

  /** @param {Plan} plan */
  constructor(plan) {
    this.plan = plan;
    this.waits = plan.steps.some((step) => !["dispatch", "copy", "check"].includes(step.op));
    this.rounds = plan.checks.some(({ range }) => range);
  }

  /**
   * @this {import("./formats.js").Executor}
   * @param {(begun: number, done: number) => void} [counted] Is told of each shader as it is begun and done.
   * @returns {Promise<void>}
   */
  compile(counted) {
    const users = new Map(dispatchesIn(this.plan.steps).map((step) => [step.shader, step]));
    return (this.compiling ??= Promise.all(
      Array.from(users.values(), (step) => (counted?.(1, 0), this.compileStep(step).finally(() => counted?.(0, 1)))),
    ).then(() => void (this.isCompiled = true)));
  }

  /** @param {string} name */
  outputPort(name) {
    return /** @type {Port} */ (this.plan.outputs.find((port) => port.name === name));
  }

  /**
   * The symbols for these inputs, or what is wrong with them.
   * @param {Map<string, Feed>} feeds
   * @param {Plan["model"]} model
   */
  bind(feeds, model) {
    /** @type {Symbols} */
    const symbols = {};
    const shapeOf = (/** @type {string} */ name) => feeds.get(name)?.shape ?? [];
    for (const { name, shape } of this.plan.inputs) {
      if (!unify(shape, shapeOf(name), symbols)) {
        const takes = model.inputs.find((info) => info.name === name)?.shape ?? shape;
        const rule = shape.some((size) => typeof size === "string")
          ? ", where sizes of one name agree and are not 0"
          : "";
        return `input ${quoted(name)} has shape ${shapeText(shapeOf(name))}, but the export takes ${shapeText(takes)}${rule}.`;
      }
    }
    const broken = brokenGuard(this.plan.guards, symbols);
    if (!broken) return symbols;
    const given = model.inputs.map(({ name }) => `${quoted(name)} ${shapeText(shapeOf(name))}`).join(", ");
    return `the inputs (${given}) lie outside the exported range, in which ${broken.text}.`;
  }

  /**
   * Whether the plan can hold for what another one read back.
   * @param {Int32Array[]} observed
   * @param {Symbols} symbols
   */
  expects(observed, { ...symbols }) {
    const reads = this.plan.steps.filter((step) => step.op === "read");
    return observed.every((words, i) => !reads[i] || accepts(reads[i], words, symbols));
  }
}
