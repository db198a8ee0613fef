// A profile in the format of the Python package's. This is a bundle of its own, which few pages fetch.
//
// Browsers round their clocks and timestamps, often to 0.1 ms. So wall times are means of many runs, and each dispatch
// is repeated in a pass that lasts long enough. Its time is then scaled so that all add up to one pass of the whole plan.

/** @import { Backend, Description, Dispatch, Marks, Executed, Symbols } from "./formats.js" */

import { quoted } from "./errors.js";
import { READ_BACK, mark } from "./executor.js";
import { countOf, resolve, total } from "./sizes.js";
import { timeGroups } from "./webgpu/timing.js";

/**
 * A model: a run that leaves its state alone, a way to have it to oneself, and its loading and first run so far.
 * @typedef {[
 *   Backend,
 *   Description,
 *   (marks: Marks) => Promise<any>,
 *   (work: () => Promise<any>) => Promise<any>,
 *   () => [Marks, Marks | undefined],
 * ]} Subject
 */

/**
 * @param {Subject} subject
 * @param {number} [runs]
 */
export async function profile([gpu, model, rehearse, inTurn, history], runs) {
  const timed = async (/** @type {number} */ ms, /** @type {number} */ fewest) => {
    const taken = [];
    for (const end = performance.now() + ms; taken.length < fewest || performance.now() < end;) {
      /** @type {Marks} */
      const marks = [["", performance.now()]];
      const result = await rehearse(marks);
      mark(marks, "");
      taken.push({ ...result, marks, outputs: taken.length ? {} : result.outputs });
    }
    return taken;
  };
  const [{ executor, run, outputs, feeds }] = await timed(100, 1);
  const steady = await timed(runs ? 0 : 500, runs ?? 3);
  // No other run may change the buffers meanwhile.
  const kernels = await inTurn(() => profileKernels(gpu, run.executed, run.symbols));
  /** @type {import("./formats.js").Plan} */
  const { buffers, shaders } = executor.plan;
  /** @param {string} role */
  const bytesOf = (role) =>
    total(buffers.map((x) => ("bytes" in x && x.role === role ? resolve(x.bytes, run.symbols) * (x.layers ?? 1) : 0)));
  const sizes = Object.entries(outputs).map(([name, { data, dtype, shape }]) => ({
    name,
    dtype,
    shape,
    bytes: Math.max(data.BYTES_PER_ELEMENT, 4) * countOf(shape),
  }));
  const [loading, firstRun] = history();
  return {
    ...profileRuns(
      gpu,
      steady.map(({ marks }) => marks),
    ),
    ...kernels,
    anygpu: model.anygpu,
    title: model.title,
    inputs: model.inputs.map(({ name, dtype }) => ({ name, dtype, shape: feeds.get(name)?.shape })),
    outputs: sizes,
    load: account([loading]),
    first_run: firstRun ? account([firstRun]) : null,
    shaders,
    memory: {
      weight_bytes: total(model.weights),
      activation_bytes: bytesOf("activation"),
      input_bytes: bytesOf("input"),
      staging_bytes: total(sizes.map(({ bytes }) => bytes)),
    },
  };
}

/**
 * The mean wall time and phases of some runs, whose marks begin and end with unattributed time.
 * @param {Marks[]} runs
 */
function account(runs) {
  const spansOf = (/** @type {Marks} */ marks) =>
    marks
      .slice(1)
      .map(([, end], i) => ({ phase: marks[i][0], start_ms: marks[i][1] - marks[0][1], ms: end - marks[i][1] }));
  const phases = new Map();
  for (const { phase, ms } of runs.flatMap(spansOf)) phases.set(phase, (phases.get(phase) ?? 0) + ms / runs.length);
  const wall_ms = total([...phases.values()]);
  const unattributed = phases.get("") ?? 0;
  phases.delete("");
  const timeline = spansOf(runs[runs.length >> 1]).filter(({ phase }) => phase);
  return { wall_ms, phases: { ...Object.fromEntries(phases), unattributed }, timeline };
}

/**
 * @param {Backend} gpu
 * @param {Executed[]} executed
 * @param {Symbols} symbols
 */
async function profileKernels(gpu, executed, symbols) {
  /** @type {(groups: any[][]) => Promise<number[]>} */
  const timed = (groups) => gpu.timeGroups?.(groups) ?? timeGroups(/** @type {any} */ (gpu), groups);
  const all = executed.filter((command) => command.step);
  // A step that runs in JavaScript is listed too, but its time is among the phases.
  const calls = all.filter(({ step }) => step.op === "dispatch");
  /** @type {Map<Dispatch, {call: Executed, count: number}>} */
  const steps = new Map();
  for (const call of all) steps.set(call.step, { call, count: 1 + (steps.get(call.step)?.count ?? 0) });
  if (!all.length) return { gpu_ms: 0, dispatches: 0, gpu_timing: null, kernels: [], totals: [] };

  /** @param {Executed[]} commands @param {number} count */
  const repeated = (commands, count) => Array(count).fill(commands).flat();
  const repeatsFor = (/** @type {number} */ ms, /** @type {number} */ wanted, most = 200) =>
    Math.max(1, Math.min(most, Math.round(wanted / Math.max(ms, 1e-3))));
  let [gpu_ms] = await timed([calls]);
  const whole = repeatsFor(gpu_ms, 20, Math.ceil(4000 / all.length));
  if (whole > 1)
    gpu_ms = (await timed(Array(3).fill(repeated(calls, whole)))).sort((a, b) => a - b)[1] / whole;
  const each = repeatsFor(gpu_ms / calls.length, 2);
  const times = await timed(
    Array.from(steps.values(), ({ call }) => repeated([call], calls.includes(call) ? each : 0)),
  );
  const apart = Array.from(steps.values(), ({ call, count }, i) =>
    calls.includes(call) ? (count * Math.max(times[i], 1e-3)) / each : 0,
  );
  const separate_ms = total(apart) || 1e-3;

  const kernels = Array.from(steps, ([{ work, kernel, sources, shader }, { count }], i) => {
    const [algorithm, variant = ""] = kernel.split(": ");
    const ms = (apart[i] * gpu_ms) / separate_ms;
    const [flops, bytes] = [work.flops, work.bytes].map((size) => count * resolve(size, symbols));
    const [inputs, outputs] = [work.inputs, work.outputs].map((x) =>
      x.map((shape) => shape.map((n) => resolve(n, symbols))),
    );
    const seconds = Math.max(ms, 1e-6) / 1e3;
    return {
      name: `${work.operator} | ${algorithm}`,
      operator: work.operator,
      algorithm,
      variant,
      part: work.part[0],
      nodes: sources,
      gpu_ms: ms,
      percent: (100 * apart[i]) / separate_ms,
      calls: count,
      inputs,
      outputs,
      flops,
      bytes,
      flops_per_s: flops / seconds,
      bytes_per_s: bytes / seconds,
      ceiling_share: null,
      unfused: work.unfused || null,
      shader,
    };
  });
  const totals = Array.from(new Set(kernels.map(({ name }) => name)), (name) => {
    const sum = (/** @type {"calls" | "gpu_ms" | "percent"} */ key) =>
      total(kernels.filter((kernel) => kernel.name === name).map((kernel) => kernel[key]));
    return { name, dispatches: sum("calls"), gpu_ms: sum("gpu_ms"), percent: sum("percent") };
  }).sort((a, b) => b.gpu_ms - a.gpu_ms);
  const method = gpu.timer ?? (gpu.device?.features.has("timestamp-query") ? "timestamp queries" : "host clock");
  const summary =
    `Each dispatch was timed alone by ${method}, over ${each} repeats. That came to ${separate_ms.toFixed(3)} ms, ` +
    `and is scaled to the ${gpu_ms.toFixed(3)} ms of all in one pass. The wall time comes from undisturbed runs.`;
  const gpu_timing = { method, one_pass_ms: gpu_ms, separate_ms, summary };
  return { gpu_ms, dispatches: calls.length, gpu_timing, kernels, totals };
}

/**
 * @param {Backend} gpu
 * @param {Marks[]} runs
 */
function profileRuns(gpu, runs) {
  const lengthOf = (/** @type {Marks} */ marks) => marks[marks.length - 1][1] - marks[0][1];
  const sorted = runs.sort((a, b) => lengthOf(a) - lengthOf(b));
  // Dropping more would bias the mean of rounded times.
  const dropped = Math.floor(runs.length / 10);
  const wall = account(sorted.slice(dropped, runs.length - dropped));
  const read_backs = Object.entries(wall.phases)
    .filter(([phase]) => phase.startsWith(READ_BACK))
    .map(([phase, ms]) => {
      const count = wall.timeline.filter((span) => span.phase === phase).length;
      return { node: JSON.parse(phase.slice(READ_BACK.length)), count, ms };
    });
  const syncs = total(read_backs.map(({ count }) => count));
  const { name, backend } = gpu.adapter();
  const is_hardware = !gpu.isSoftware;
  const findings = [];
  if (!is_hardware) {
    const text = `${name} is a software adapter, so the ${wall.wall_ms.toFixed(2)} ms of a run say little about a GPU.`;
    findings.push({ kind: "software", text });
  }
  if (syncs) {
    const ms = total(read_backs.map((read) => read.ms)).toFixed(2);
    findings.push({
      kind: "stall",
      text: `${syncs} read-backs take ${ms} ms, the first for ${quoted(read_backs[0].node)}.`,
    });
  }
  return {
    format: "anygpu-profile",
    version: 1,
    device: { name, backend, driver: "", is_hardware },
    notes: [],
    ...wall,
    runs: runs.length,
    fastest_ms: lengthOf(sorted[0]),
    slowest_ms: lengthOf(sorted[runs.length - 1]),
    syncs,
    read_backs,
    ceilings: null,
    gpu_timeline: [],
    findings,
  };
}
