// Version 3 of an export's files, and the runtime's own records, for the type checker.

import type { Picture } from "../src/anygpu/export/assets/interface.js";
import type { BaseExecutor } from "./executor.js";
import type { Variant } from "./variant.js";

/** An address, a length, and a name. That of a plan or a shard has the first 16 hexadecimal digits of its SHA-256. */
export type FileEntry = [string, number, string];

/** What a variant needs of a device, and the numbers of its files. */
export interface Listing {
  features: string[];
  limits?: [string, number][];
  /** The types and the shape of its matrix units, and the least and greatest size that subgroups may then have. */
  units?: string;
  subgroups?: [number, number];
  plans: number[];
  /** So many of the plans are part of loading. */
  eager: number;
  shards: number[];
}

export interface Files {
  files: FileEntry[];
  /** The backend's module, and then the profiler or the one for text. */
  code: number[];
  /** What the module for text needs. */
  data?: number[];
  /** The best comes first, and the plain one last. */
  variants: Listing[];
}

export interface Loaded {
  files: Files;
  gpu: Backend;
  model: Description;
  variant: Variant;
  plain: Variant;
  marks: Marks;
  /** Changes the first state of random operators. */
  reseed(): Promise<void> | void;
}

export interface Drawing {
  canvas?: HTMLCanvasElement | OffscreenCanvas;
  range?: number[];
  layout?: string;
  channel?: number;
  alpha?: boolean;
}

declare global {
  /** In model.js: what each backend has, and each file's name, length and address. */
  const exported: Record<string, Omit<Files, "files">>;
  const listed: [string, number, () => URL][];
}

export type Size = number | string | [string, ...Size[]];
export type Symbols = Record<string, number>;

export interface Guard {
  size: Size;
  relation: "zero" | "nonzero" | "nonnegative";
  text?: string;
}

export interface Port {
  name: string;
  dtype: string;
  /** "int64", "uint64" and "float64" take two words, the low one first. On WebGL such a tensor is flat. */
  stored: string;
  /** The name of its typed array. */
  array: string;
  /** That of an output which is whole in another plan, and so must be widened in this one. */
  wider?: string;
  shape: Size[];
  buffer: number | null;
  /**
   * On WebGL: outer, rows and columns. In a texture of L layers, element (o, r, c) is in layer r % L, at word
   * (o * ceil(rows / L) + floor(r / L)) * roundUp(columns, 4) + c.
   */
  folded: Size[];
}

export interface Dispatch {
  op: "dispatch";
  shader: number;
  reads: number[];
  writes: number[];
  symbols: (string | number)[];
  workgroups: Size;
  /** On a phone. Only WebGPU's plans have it. */
  microseconds: Size;
  kernel: string;
  sources: string[];
  work: {
    operator: string;
    inputs: Size[][];
    outputs: Size[][];
    flops: Size;
    bytes: Size;
    part: number[];
    unfused: string;
  };
}

export interface Read {
  op: "read";
  buffer: number;
  expected: Size[];
  guards: Guard[];
  source: string;
}

/** On WebGL: a primitive that runs in JavaScript. */
export interface Host extends Pick<Dispatch, "kernel" | "sources" | "work"> {
  op: "host";
  operands: Port[];
  result: Port;
  settings: any;
}

/** A check of an index against an axis of `size`. One of float64's range has no size, and its whole `complaint`. */
export interface Checked {
  source: string;
  size: Size | null;
  complaint?: string;
  /** Only a check of float16's range has this, and nothing else. If it is false, the check does not count. */
  range?: boolean;
}

/** On WebGL: the buffer's first word is an index that was out of range, or else the least int32. */
export interface Check extends Checked {
  op: "check";
  reads: number[];
}

export interface Copy {
  op: "copy";
  source: number;
  destination: number;
  bytes: Size;
}

/** Makes so many `trips`. With none, the first word of `condition` says how many to make before it is read again. */
export interface Loop {
  op: "loop";
  condition: number | null;
  trips: Size | null;
  body: Step[];
  /** On WebGPU: made after each trip, each to the place after the last trip's. */
  stacks: Copy[];
  source: string;
}

export type Step =
  | Dispatch
  | Host
  | Check
  | Read
  | Copy
  | { op: "if"; condition: number; then: Step[]; otherwise: Step[]; source: string }
  | Loop;

export interface PictureRules {
  /** The shaders' number for the dtype. */
  kind: number;
  /** The default, if the shape tells. */
  layout: string | null;
  /** For each layout that fits. */
  channels: Record<string, number>;
  range: [number, number];
  /** Of what pixels may become. */
  limits: [number, number];
  /** For each element. */
  words: number;
}

export interface Decoding {
  /** Of the ports that a page feeds and reads. */
  names: Record<"tokens" | "next" | "settings" | "seed" | "isLong", string>;
  /** The inputs that take the outputs of their names. The `growing` ones have their positions on axis 1. */
  state: string[];
  growing: string[];
  /** Whether the state can give positions back. */
  rewinds: boolean;
  context: number;
  /** The model reads a longer sequence in another way, from its first token. */
  shortContext: number | null;
  /** The most tokens of one run. */
  chunk: number;
  vocabulary: number;
  ends: number[];
  /** Of `generate`'s options. */
  defaults: Record<string, any>;
  /** Why there is no tokenizer, if there is none. */
  noText: string;
}

export interface TextDocument {
  /** As in tokenizer.json. Its normalizer is a sequence. */
  pipeline: any;
  /** The tokens that the model expects around a text. */
  prefix: number[];
  suffix: number[];
  controls: [number, string][];
  templates: Record<string, string>;
  tokens: Record<string, string>;
  /** Whether a chat needs the prefix too, where its template leaves it out. */
  chatHasPrefix: boolean;
  /** A text, and Python's tokens for it. */
  sample: [string, number[]];
  /** Messages, and what Python's template makes of them. */
  chatSample: [unknown[], string] | null;
}

export interface Description {
  title: string;
  anygpu: string;
  inputs: { name: string; dtype: string; array: string; shape: (number | string)[]; picture: PictureRules | null }[];
  outputs: { name: string; port: string; dtype: string; array: string; shape: (number | string)[] }[];
  aliases: [string, string][];
  unused: string[];
  angles: [string, string][];
  /** That of random operators has a `count`, which is the first of its words. */
  state: { name: string; shape: number[]; weight: number; count?: number }[];
  /** Those that inputs and state may need, from ../shaders. */
  shaders: Record<string, string>;
  /** The size of each. They lie end to end across the variant's shards. */
  weights: number[];
  /** What plans call each. A weight has the same number in every variant. */
  numbers: number[];
  /** Of a language model or a decoder. */
  decoding?: Decoding;
}

export interface Plan {
  format: string;
  version: number;
  backend: string;
  /** In a variant's first plan only. */
  model: Description;
  inputs: Port[];
  outputs: Port[];
  guards: Guard[];
  checks: Checked[];
  /** On WebGL each is an RGBA32UI array texture, and `bytes` are those of one layer. */
  buffers: (
    | { role: "weight"; weight: number }
    | { role: "input" | "activation" | "status"; name: string; bytes: Size; width: number; layers?: number }
  )[];
  steps: Step[];
  shaders: string[];
}

export interface FittedPicture {
  image: Picture | Promise<ImageBitmap>;
  /** Four scales and four shifts as floats. Then width, height, channels, planar, bgr, kind, words and crop as integers. */
  settings: ArrayBuffer;
  words: number;
}

/** Of a buffer's elements to their other width. `problem` is the message if one does not fit. */
export interface Conversion {
  kind: number;
  count: number;
  problem: string;
}

/** An input that has been checked. */
export interface Feed {
  shape: number[];
  data?: ArrayBufferView;
  buffer?: GPUBuffer;
  conversion?: Conversion;
  /** On WebGL, `buffer` is a flat texture with so many words, which are widened as move.glsl says. */
  words?: number;
  widening?: number;
  fitted?: FittedPicture;
}

/** A dispatch or a copy, ready to be encoded. */
export type Command =
  | { step: Dispatch; pipeline: GPUComputePipeline; group: GPUBindGroup; x: number; y: number }
  | { step?: undefined; from: GPUBuffer; to: GPUBuffer; offset: number; size: number };

/** Each phase, with the time at which it began. */
export type Marks = [string, number][];

/** A backend's own record of a step that ran, from which a profile runs it again. */
export type Executed = any;

export interface Run {
  symbols: Symbols;
  marks: Marks;
  /** The outputs that stay on the GPU. */
  kept: string[];
  drawn: Map<string, Drawing>;
  /** A plan that rounds leaves a borrowed copy of each input here. */
  saved?: Map<string, Feed>;
  /** No other run is in flight, and this one reads results back. */
  isAwaited?: boolean;
  /** Earlier work keeps the GPU busy. */
  isQueued?: boolean;
  /** A backend may leave a way to repeat the run on other arrays. It declines those that it does not hold for. */
  replay?: (feeds: Map<string, Feed>, marks: Marks) => Promise<any> | undefined;
  /** May add commands after the plan's. */
  ending?(): void;
  /** The share of a submission's time that the commands take. */
  spent?: number;
  /** Those that are not submitted yet. */
  commands: Command[];
  executed: Executed[];
  /** Each rejects if some of the run's work was refused. */
  checks: Promise<void>[];
  /** The sizes that were read back. */
  observed: Int32Array[];
}

export interface Executor extends BaseExecutor {
  compileStep(step: Dispatch): Promise<void>;
  /** Submits a run. It gives the promise of the results, or else why the plan does not hold for what it read back. */
  run(
    feeds: Map<string, Feed>,
    run: Run,
    outputs: { name: string; port: string }[],
  ): Promise<{ refusal: string; results?: Promise<Record<string, any>> }>;
  /** Makes the last run's state the model's. */
  advance(symbols: Symbols): void;
}

/** One model's use of WebGPU or of WebGL. It makes nothing on the device before `executor` is called. */
export interface Backend {
  name: string;
  device: GPUDevice | null;
  /** Why nothing more can run. */
  end: { error: Error | null };
  state: { name: string; shape: number[] }[];
  /** What its own `timeGroups` measures with. WebGPU's is in the profiler's bundle. */
  timer?: string;
  isSoftware: boolean;
  adapter(): { name: string; backend: string };
  supports(listing: Listing): boolean;
  executor(plan: Plan): Executor;
  allocateWeights(model: Description): Promise<void> | void;
  /** Each part has a weight's number, an offset into it, and bytes. */
  writeWeights(parts: [number, number, ArrayBufferView<ArrayBuffer>][]): Promise<void> | void;
  /** Sets the state, and fails if any part of loading did. */
  start(): Promise<void>;
  reset(): void;
  bufferFeed(info: Description["inputs"][number], value: any): Feed;
  /** Whether only a copy of the feed can be used. */
  needsCopy(feed: Feed): unknown;
  /** A copy of a caller's buffer, in the input's width, until `giveBack`. */
  snapshot(feed: Feed, checks: Promise<void>[]): any;
  giveBack(buffer: any): void;
  /** Waits for all work so far. */
  finish(): Promise<unknown>;
  /** Milliseconds for each. */
  /** The profiler has WebGPU's. */
  timeGroups?(groups: Executed[][]): Promise<number[]>;
  dispose(): void;
}
