export interface Inputs {
  "x": Input<Float32Array, [1, 3, 8, 8]>;
}

export interface Outputs {
  "y": Output<Float32Array, [1, 10]>;
}

export function load(options?: LoadOptions): Promise<Model<Inputs, Outputs>>;

/** A picture is resized to the input's height and width, where the model fixes those. */
export type Picture =
  ImageBitmap | ImageData | HTMLImageElement | HTMLCanvasElement | HTMLVideoElement | OffscreenCanvas | VideoFrame;

export interface PictureInput {
  image: Picture;
  /** What black and white become. Default: [0, 1] for floats, [-128, 127] for int8, otherwise [0, 255]. */
  range?: readonly [number, number];
  /** Subtracted after `range`: one number, or one for each channel. */
  mean?: number | readonly number[];
  /** Divides after `mean`. */
  std?: number | readonly number[];
  bgr?: boolean;
  /** [height, width], where the model leaves them open. Default: the picture's own. */
  size?: readonly [number, number];
}

/** A GPUBuffer, spelled out so that this file needs no other types. */
export interface BufferLike {
  readonly size: number;
  readonly usage: number;
}

export type Numbers = ArrayLike<number> | ArrayLike<bigint> | ArrayLike<boolean>;

/** `shape` may be left out where the input's has at most one open size. */
export type Input<Data, Shape> =
  | { data: Data | Numbers | BufferLike; shape?: Readonly<Shape> | readonly number[] }
  | Data
  | Numbers
  | (Shape extends [] ? number | boolean : Picture | PictureInput);

export interface Output<Data, Shape> {
  data: Data;
  shape: Shape;
  dtype: string;
}

/** An output on the GPU, with 32 bits an element. `release` gives its buffer back for later runs. */
export interface KeptOutput<Shape> extends Output<BufferLike, Shape> {
  release(): void;
}

export interface TensorInfo {
  name: string;
  dtype: string;
  /** An open size is its name, or "?". */
  shape: (number | string)[];
}

export interface Progress {
  /** From 0 to 1, over both downloading and compiling. */
  fraction: number;
  loadedBytes: number;
  totalBytes: number;
  compiledShaders: number;
  totalShaders: number;
}

export interface LoadOptions {
  /** Default: WebGPU where there is an adapter, and WebGL 2 otherwise. */
  backend?: "webgpu" | "webgl";
  /** Run in a Web Worker. */
  worker?: boolean;
  /** A GPUDevice of your own. Default: one that all models share. It implies WebGPU, as `gpu` does. */
  device?: object;
  /** Takes the place of `navigator.gpu`, as under Node. */
  gpu?: object;
  onProgress?: (progress: Progress) => void;
}

export interface KernelProfile {
  name: string;
  nodes: string[];
  gpu_ms: number;
  percent: number;
  [more: string]: unknown;
}

/** Saved as JSON, it opens in anygpu's other tools. */
export interface Profile {
  wall_ms: number;
  phases: Record<string, number>;
  gpu_ms: number;
  dispatches: number;
  syncs: number;
  kernels: KernelProfile[];
  totals: { name: string; dispatches: number; gpu_ms: number; percent: number }[];
  findings: { kind: string; text: string }[];
  gpu_timing: { method: string; summary: string } | null;
  [more: string]: unknown;
}

type Kept<Outputs, Names> = {
  [Name in keyof Outputs]: Name extends Names
    ? KeptOutput<Outputs[Name] extends { shape: infer Shape } ? Shape : never>
    : Outputs[Name];
};

/** Failures reject with an Error whose `name` is "InputError", "ModelError" or "DeviceError". */
export interface Model<Inputs, Outputs> {
  readonly backend: "webgpu" | "webgl";
  readonly title: string;
  readonly inputs: TensorInfo[];
  readonly outputs: TensorInfo[];
  /** The GPUDevice, or null in a worker and on WebGL. */
  readonly device: any;
  /** Calls may overlap, and run in their order. The inputs may be changed as soon as this returns. */
  run(inputs: Inputs): Promise<Outputs>;
  run(inputs: Inputs, options: { keep: true }): Promise<Kept<Outputs, keyof Outputs>>;
  run<Name extends keyof Outputs>(inputs: Inputs, options: { keep: readonly Name[] }): Promise<Kept<Outputs, Name>>;
  /** Times `runs` runs, or about half a second's worth. State is left as it is. */
  profile(inputs: Inputs, options?: { runs?: number }): Promise<Profile>;
  /** Puts the state kept between runs back to how it was at loading. */
  reset(): void;
  /** Frees every buffer. Runs that have not finished reject. */
  dispose(): void;
}
