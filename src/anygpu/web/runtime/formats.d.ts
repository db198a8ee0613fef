// Version 1 of an export's files, and the runtime's own records, for the type checker.

import type { Picture } from "./interface.js";

/** An address, a length, and the start of the content's SHA-256. */
export type FileEntry = [URL | string, number, string];
export interface Files {
  plans: FileEntry[];
  shards: FileEntry[];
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
  stored: string;
  shape: Size[];
  buffer: number | null;
}

export interface Dispatch {
  op: "dispatch";
  shader: number;
  reads: number[];
  writes: number[];
  symbols: string[];
  workgroups: Size;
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

export type Step =
  | Dispatch
  | Read
  | { op: "copy"; source: number; destination: number; bytes: Size }
  | { op: "if"; condition: number; then: Step[]; otherwise: Step[]; source: string }
  | { op: "loop"; condition: number; body: Step[]; source: string };

export interface Description {
  title: string;
  anygpu: string;
  inputs: { name: string; dtype: string; shape: (number | string)[] }[];
  outputs: { name: string; port: string; dtype: string; shape: (number | string)[] }[];
  aliases: [string, string][];
  unused: string[];
  angles: [string, string][];
  state: { name: string; shape: number[]; weight: number }[];
  /** The size of each. They lie end to end across the shards. */
  weights: number[];
}

export interface Plan {
  format: string;
  version: number;
  /** In the first plan only. */
  model: Description;
  inputs: Port[];
  outputs: Port[];
  guards: Guard[];
  checks: { source: string; size: Size }[];
  buffers: (
    { role: "weight"; weight: number } | { role: "input" | "activation" | "status"; name: string; bytes: Size }
  )[];
  steps: Step[];
  shaders: string[];
}

export interface Drawing {
  image: Picture | Promise<ImageBitmap>;
  /** The picture shader's parameters. */
  settings: ArrayBuffer;
  words: number;
}

/** An input that has been checked. */
export interface Feed {
  shape: number[];
  data?: ArrayBufferView;
  buffer?: GPUBuffer;
  drawing?: Drawing;
}

/** A dispatch or a copy, ready to be encoded. */
export type Command =
  | { step: Dispatch; pipeline: GPUComputePipeline; group: GPUBindGroup; x: number; y: number }
  | { step?: undefined; from: GPUBuffer; to: GPUBuffer; offset: number; size: number };

/** Each phase, with the time at which it began. */
export type Marks = [string, number][];
