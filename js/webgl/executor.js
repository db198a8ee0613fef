// Replays one plan on WebGL: a draw call for each dispatch, and a wait only where the plan needs a value.

/** @import { Check, Dispatch, Feed, Host, Plan, Port, Run, Step, Symbols } from "../formats.js" */
/** @import { WebGl } from "./backend.js" */
/** @import { Program } from "./context.js" */
/** @import { Operand } from "./host.js" */

import { drawingSettings } from "../drawing.js";
import { quoted } from "../errors.js";
import { elementsOf } from "../feeds.js";
import { BaseExecutor, READ_BACK, checkError, keptOutput, mark, refusalOf } from "../executor.js";
import { accepts, countOf, resolve } from "../sizes.js";
import { HOST_KERNELS } from "./host.js";
import { foldedOf, fromTexels, texelsOf, toTexels } from "./layout.js";
import { PictureConverter } from "./picture_converter.js";
import { Reader } from "./reading.js";
import { Texture, draw } from "./texture.js";

const NO_BAD_INDEX = -(2 ** 31);

/**
 * @param {Port["shape"]} sizes
 * @param {Symbols} symbols
 */
const resolveAll = (sizes, symbols) => sizes.map((size) => resolve(size, symbols));

/** @typedef {Run & {reader: Reader}} WebGlRun */

export class TextureExecutor extends BaseExecutor {
  #gpu;
  /** @type {Texture[]} */
  #textures = [];
  /** @type {Program[]} */
  #programs = [];
  /** @type {Map<string, PictureConverter>} */
  #converters = new Map();

  /**
   * @param {WebGl} gpu
   * @param {Plan} plan
   */
  constructor(gpu, plan) {
    super(plan);
    this.#gpu = gpu;
  }

  /** @param {Dispatch} step */
  async compileStep({ shader, reads }) {
    this.#programs[shader] = await this.#gpu.program(this.plan.shaders[shader], reads.length);
  }

  /**
   * @param {Map<string, Feed>} feeds
   * @param {Run} given
   * @param {{name: string, port: string}[]} outputs
   */
  async run(feeds, given, outputs) {
    const gpu = this.#gpu;
    gpu.requireAlive();
    /** @type {WebGlRun} */
    const run = { ...given, reader: new Reader(gpu) };
    const { marks, reader, symbols } = run;
    let results;
    try {
      mark(marks, "upload");
      this.#upload(feeds, symbols);
      mark(marks, "recording");
      const refusal = await this.#execute(this.plan.steps, run);
      if (refusal) return { refusal };
      gpu.requireAlive();
      const entries = outputs.map(({ name, port }) => [name, this.#output(name, this.outputPort(port), run)]);
      mark(marks, "waiting for the GPU");
      results = reader.collect(() => mark(marks, "download")).then(() => Object.fromEntries(entries));
      results.catch(() => entries.forEach(([, output]) => /** @type {any} */ (output).release?.()));
    } finally {
      if (!results) reader.release();
    }
    return { refusal: "", results };
  }

  /** @param {Symbols} symbols */
  advance(symbols) {
    for (const { name, texture, texels } of this.#gpu.state) {
      const { buffer } = this.outputPort(name);
      if (buffer !== null) this.#gpu.copy(this.#texture(buffer, symbols), texture, texels);
    }
  }

  /**
   * @param {number} number
   * @param {Symbols} symbols
   */
  #texture(number, symbols) {
    const described = this.plan.buffers[number];
    if (described.role === "weight") return this.#gpu.weights[described.weight];
    const { name, width, layers, bytes } = described;
    return (this.#textures[number] ??= new Texture(this.#gpu, name, width, layers)).reserve(
      resolve(bytes, symbols) / 16,
    );
  }

  /**
   * @param {Map<string, Feed>} feeds
   * @param {Symbols} symbols
   */
  #upload(feeds, symbols) {
    const gpu = this.#gpu;
    for (const port of this.plan.inputs) {
      if (port.buffer === null) continue;
      const { data, fitted, buffer, words = 0, widening } = /** @type {Feed} */ (feeds.get(port.name));
      const [target, folded] = [this.#texture(port.buffer, symbols), foldedOf(port, symbols)];
      const state = gpu.state.find(({ name }) => name === port.name);
      if (state) {
        gpu.copy(state.texture, target, state.texels);
      } else if (buffer) {
        gpu.move(/** @type {any} */ (buffer), [1, 1, words], target, folded, widening);
      } else if (fitted) {
        if (!this.#converters.has(port.name)) this.#converters.set(port.name, new PictureConverter(gpu));
        this.#converters.get(port.name)?.convert(fitted, target, folded);
      } else {
        target.write(toTexels(data, folded));
      }
    }
  }

  /**
   * @param {string} name
   * @param {Port} port
   * @param {WebGlRun} run
   */
  #output(name, port, run) {
    const [gpu, drawing, isKept] = [this.#gpu, run.drawn.get(name), run.kept.includes(name)];
    if (!drawing && !isKept) return this.#download(port, run);
    const { dtype, stored, buffer } = port;
    const [shape, folded] = [resolveAll(port.shape, run.symbols), foldedOf(port, run.symbols)];
    // An empty tensor has no texture, and nothing is drawn from the one that stands in.
    const source = buffer === null ? new Texture(gpu, name, 1) : this.#texture(buffer, run.symbols);
    const output = {
      shape,
      dtype,
      ...(drawing && { image: gpu.paint(source, folded, drawingSettings(name, port, shape, drawing)) }),
    };
    if (!isKept) return output;
    const texture = gpu.flatCopy(source, folded);
    /** @type {import("./kept.js").Kept} */
    const data = { gl: gpu.gl, dtype, stored, count: countOf(shape), texture };
    return { ...output, ...keptOutput(data, port, () => (gpu.giveBack(texture), delete data.texture)) };
  }

  /**
   * A tensor whose data arrives when the run next waits.
   * @param {Port} port
   * @param {WebGlRun} run
   * @returns {Operand}
   */
  #download(port, { symbols, reader }) {
    const { dtype, buffer } = port;
    const tensor = { data: elementsOf(port, new ArrayBuffer(0)), shape: resolveAll(port.shape, symbols), dtype };
    if (buffer !== null && countOf(tensor.shape)) {
      const [texture, folded] = [this.#texture(buffer, symbols), foldedOf(port, symbols)];
      const { layers } = texture;
      reader.enqueue(
        texture,
        texelsOf(folded, layers),
        (words) => (tensor.data = elementsOf(port, fromTexels(words, folded, layers))),
      );
    }
    return tensor;
  }

  /**
   * @param {Step[]} steps
   * @param {WebGlRun} run
   * @returns {Promise<string | undefined>} Why the plan does not hold for a value that it read back, if it does not.
   */
  async #execute(steps, run) {
    const { symbols } = run;
    for (const step of steps) {
      if (step.op === "dispatch") {
        this.#dispatch(step, run);
      } else if (step.op === "copy") {
        const [source, target] = [step.source, step.destination].map((number) => this.#texture(number, symbols));
        this.#gpu.copy(source, target, Math.ceil(resolve(step.bytes, symbols) / 16));
      } else if (step.op === "check") {
        this.#check(step, run);
      } else if (step.op === "host") {
        await this.#host(step, run);
      } else if (step.op === "read") {
        const words = await this.#read(step.buffer, step.expected.length, step.source, run);
        run.observed.push(words);
        if (!accepts(step, words, symbols)) return refusalOf(step.source, words);
      } else {
        const holds = async () => (await this.#read(/** @type {number} */ (step.condition), 1, step.source, run))[0];
        if (step.op === "if") {
          await this.#execute((await holds()) ? step.then : step.otherwise, run);
          continue;
        }
        let left = resolve(step.trips ?? 0, symbols);
        for (; left || (step.trips === null && (left = await holds())); left--) await this.#execute(step.body, run);
      }
    }
  }

  /**
   * @param {Dispatch} step
   * @param {WebGlRun} run
   */
  #dispatch(step, { symbols, executed }) {
    const call = {
      step,
      program: this.#programs[step.shader],
      inputs: step.reads.map((number) => this.#texture(number, symbols)),
      target: this.#texture(step.writes[0], symbols),
      texels: resolve(step.workgroups, symbols),
      sizes: step.symbols.map((name) => (typeof name === "number" ? name : (symbols[name] ?? 1))),
    };
    draw(this.#gpu.gl, call);
    executed.push(call);
  }

  /**
   * @param {Check} step
   * @param {WebGlRun} run
   */
  #check(step, run) {
    run.reader.enqueue(this.#texture(step.reads[0], run.symbols), 1, ([index]) => {
      if (index !== NO_BAD_INDEX) throw checkError(step, index, run.symbols);
    });
  }

  /**
   * @param {Host} step
   * @param {WebGlRun} run
   */
  async #host(step, run) {
    const { kernel, result, settings } = step;
    const { marks, symbols } = run;
    const source = quoted(step.sources[0] ?? kernel);
    const operands = step.operands.map((port) => this.#download(port, run));
    mark(marks, READ_BACK + source);
    await run.reader.collect();
    mark(marks, `${kernel} in JavaScript for ${source}`);
    const data = HOST_KERNELS[kernel](operands, resolveAll(result.shape, symbols), settings);
    if (result.buffer !== null) {
      this.#texture(result.buffer, symbols).write(toTexels(data, foldedOf(result, symbols)));
    }
    run.executed.push({ step });
    mark(marks, "recording");
  }

  /**
   * The first words of a flat buffer.
   * @param {number} buffer
   * @param {number} count
   * @param {string} source
   * @param {WebGlRun} run
   */
  async #read(buffer, count, source, { marks, reader, symbols }) {
    let words = new Int32Array();
    reader.enqueue(this.#texture(buffer, symbols), Math.ceil(count / 4), (all) => (words = all.slice(0, count)));
    mark(marks, READ_BACK + quoted(source));
    await reader.collect();
    mark(marks, "recording");
    return words;
  }
}
