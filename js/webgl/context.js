// The context that models share, and one model's use of it. Nothing relies on what an earlier call left bound.

import { deviceError, disposedError } from "../errors.js";
import { until } from "./waiting.js";

// UNMASKED_RENDERER_WEBGL.
const RENDERER = 0x9246;
const TRIANGLE = "void main() { gl_Position = vec4((gl_VertexID & 1) * 4 - 1, (gl_VertexID & 2) * 2 - 1, 0, 1); }";

/**
 * Errors belong to the context, and are reported once. So they are counted, for all who had work under way to see.
 * @typedef {{gl: WebGL2RenderingContext, faults: number, lastFault: number}} Shared
 * @typedef {{program: WebGLProgram, sizes: WebGLUniformLocation | null}} Program
 */

/** @type {any} */
const globals = globalThis;

/**
 * Browsers allow a page few contexts. Each export has its own copy of this module, so they meet in a global.
 * @returns {Shared}
 */
function sharedContext() {
  const key = Symbol.for("anygpu.webgl");
  if (!globals[key] || globals[key].gl.isContextLost()) {
    const options = { antialias: false, depth: false, powerPreference: "high-performance" };
    // Safari had OffscreenCanvas for a while before it had WebGL there.
    const gl =
      (globals.OffscreenCanvas && new OffscreenCanvas(1, 1).getContext("webgl2", options)) ??
      globals.document?.createElement("canvas").getContext("webgl2", options);
    if (!gl) throw deviceError("WebGL 2 is not available. It may be switched off, or blocked for this GPU.");
    globals[key] = { gl, faults: 0, lastFault: 0 };
  }
  return globals[key];
}

/** Owns everything that a model makes in the context. */
export class Context {
  #shared = sharedContext();
  gl = this.#shared.gl;
  /** @type {number} */
  longestSide = this.gl.getParameter(this.gl.MAX_TEXTURE_SIZE);
  end = { error: /** @type {Error | null} */ (null) };
  #parallel = this.gl.getExtension("KHR_parallel_shader_compile");
  /** @type {string} */
  renderer = this.gl.getParameter(this.gl.getExtension("WEBGL_debug_renderer_info") ? RENDERER : this.gl.RENDERER);
  #defines = /SwiftShader/.test(this.renderer) ? "#define SWIFTSHADER\n" : "";
  /** @type {Map<object, (resource: any) => void>} */
  #owned = new Map();
  /** @type {Map<string, Promise<Program>>} */
  #programs = new Map();
  /** @type {WebGLShader | undefined} */
  #triangle;
  /** @type {Promise<unknown>} Programs link side by side, but are asked about one at a time. */
  #linking = Promise.resolve();

  /**
   * @template {object} T
   * @param {T | null} resource
   * @param {(resource: T) => void} remove The context's method that deletes it.
   */
  own(resource, remove) {
    if (!resource) this.requireAlive();
    this.#owned.set(/** @type {T} */ (resource), remove);
    return /** @type {T} */ (resource);
  }

  /** @param {object | undefined} resource */
  free(resource) {
    if (!resource) return;
    this.#owned.get(resource)?.call(this.gl, resource);
    this.#owned.delete(resource);
  }

  requireAlive() {
    if (this.gl.isContextLost()) this.end.error ??= deviceError("the WebGL context was lost. Load the model again.");
    if (this.end.error) throw this.end.error;
  }

  /** WebGL drops work that it objects to. Gives a function that throws if it has done so since this call. */
  watch() {
    const { gl } = this;
    const shared = this.#shared;
    const before = shared.faults;
    return () => {
      this.#countFaults();
      const fault = shared.faults > before ? shared.lastFault : 0;
      if (fault === gl.OUT_OF_MEMORY) this.end.error ??= deviceError("the GPU is out of memory.");
      this.requireAlive();
      if (fault === gl.INVALID_FRAMEBUFFER_OPERATION)
        throw deviceError("this GPU cannot draw to the model's textures.");
      if (fault) throw deviceError(`WebGL refused the work, with error ${fault}. The console may say why.`);
    };
  }

  #countFaults() {
    const { gl } = this;
    const codes = [];
    for (let code; (code = gl.getError()) && !gl.isContextLost();) codes.push(code);
    if (!codes.length) return;
    this.#shared.faults++;
    // Once memory has run out, other errors follow.
    this.#shared.lastFault = codes.includes(gl.OUT_OF_MEMORY) ? gl.OUT_OF_MEMORY : codes[0];
  }

  /**
   * Rejects as soon as the context is lost or the model disposed.
   * @param {() => unknown} isDone
   */
  until(isDone) {
    this.gl.flush();
    return until(() => (this.requireAlive(), isDone()));
  }

  /** Waits for all work so far. */
  async finish() {
    const { gl } = this;
    const fence = this.own(gl.fenceSync(gl.SYNC_GPU_COMMANDS_COMPLETE, 0), gl.deleteSync);
    await this.until(() => gl.getSyncParameter(fence, gl.SYNC_STATUS) === gl.SIGNALED);
    this.free(fence);
  }

  /**
   * @param {string} code A fragment shader.
   * @param {number} inputs The number of its samplers.
   */
  program(code, inputs) {
    let program = this.#programs.get(code);
    if (!program) this.#programs.set(code, (program = this.#link(code, inputs)));
    return program;
  }

  /**
   * @param {string} code
   * @param {number} inputs
   */
  async #link(code, inputs) {
    const { gl } = this;
    this.requireAlive();
    const program = this.own(gl.createProgram(), gl.deleteProgram);
    const fragment = this.#shader(gl.FRAGMENT_SHADER, code);
    gl.attachShader(program, (this.#triangle ??= this.#shader(gl.VERTEX_SHADER, TRIANGLE)));
    gl.attachShader(program, fragment);
    gl.linkProgram(program);
    const status = this.#parallel?.COMPLETION_STATUS_KHR;
    await (this.#linking = this.#linking.then(() =>
      this.until(() => !status || gl.getProgramParameter(program, status)),
    ));
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
      const reason = gl.getShaderInfoLog(fragment) || gl.getProgramInfoLog(program);
      this.requireAlive();
      throw deviceError(`a shader did not compile (${code.split("\n")[0]}): ${reason}`);
    }
    gl.useProgram(program);
    for (let i = 1; i < inputs; i++) gl.uniform1i(gl.getUniformLocation(program, `input${i}`), i);
    return { program, sizes: gl.getUniformLocation(program, "sizes") };
  }

  /**
   * @param {number} type
   * @param {string} code
   */
  #shader(type, code) {
    const { gl } = this;
    const shader = this.own(gl.createShader(type), gl.deleteShader);
    gl.shaderSource(shader, `#version 300 es\n${this.#defines}${code}`);
    gl.compileShader(shader);
    return shader;
  }

  dispose() {
    const { gl } = this;
    this.end.error = disposedError();
    // A program that is in use would outlive its deletion.
    gl.useProgram(null);
    for (const resource of this.#owned.keys()) this.free(resource);
    this.#programs.clear();
    // What this model did wrong must not be blamed on the next.
    this.#countFaults();
  }
}
