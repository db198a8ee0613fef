// Times groups of draw calls, in milliseconds.

/** @import { Context } from "./context.js" */
/** @import { Draw } from "./texture.js" */

import { nextTask } from "../patience.js";
import { draw } from "./texture.js";

/**
 * @param {WebGL2RenderingContext} gl
 * @param {Draw[]} group
 */
function drawAll(gl, group) {
  group.forEach((call, i) => {
    // Within one pass, a tiling GPU would skip a draw that the next one covers.
    if (call.target === group[i - 1]?.target) gl.flush();
    draw(gl, call);
  });
}

/**
 * Gives nothing if the GPU's clock was disturbed meanwhile.
 * @param {Context} context
 * @param {Draw[][]} groups
 * @param {any} extension
 */
export async function timeByQueries(context, groups, extension) {
  const { gl } = context;
  // Asking clears the flag.
  gl.getParameter(extension.GPU_DISJOINT_EXT);
  const queries = groups.map((group) => {
    const query = context.own(gl.createQuery(), gl.deleteQuery);
    gl.beginQuery(extension.TIME_ELAPSED_EXT, query);
    drawAll(gl, group);
    gl.endQuery(extension.TIME_ELAPSED_EXT);
    return query;
  });
  let isDisjoint = false;
  const isAvailable = (/** @type {WebGLQuery} */ query) => gl.getQueryParameter(query, gl.QUERY_RESULT_AVAILABLE);
  await context.finish();
  await context.until(() => {
    const isDone = queries.every(isAvailable);
    return (isDisjoint = gl.getParameter(extension.GPU_DISJOINT_EXT)) || isDone;
  });
  const times = queries.map((query) => gl.getQueryParameter(query, gl.QUERY_RESULT) / 1e6);
  queries.forEach((query) => context.free(query));
  return isDisjoint ? undefined : times;
}

/**
 * @param {Context} context
 * @param {Draw[][]} groups
 */
export async function timeByClock(context, groups) {
  const { gl } = context;
  const times = [];
  await context.finish();
  for (const group of groups) {
    await nextTask();
    context.requireAlive();
    const start = performance.now();
    drawAll(gl, group);
    if (group.length) {
      // A blocking read ends when the draw calls do, whereas a fence is seen a millisecond or two later.
      group.at(-1)?.target.bindFramebuffer();
      gl.bindBuffer(gl.PIXEL_PACK_BUFFER, null);
      gl.readPixels(0, 0, 1, 1, gl.RGBA_INTEGER, gl.UNSIGNED_INT, new Uint32Array(4));
    }
    times.push(performance.now() - start);
  }
  return times;
}
