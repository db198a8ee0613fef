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
  /** [height, width], where the model leaves them open. Default: the picture's own, or its proportions. */
  size?: number | readonly [number, number];
  /** Crops the centre to the right proportions. Default: stretches. */
  crop?: boolean;
  /** Default: found from the axis of size 3, 1 or 4. */
  layout?: "nchw" | "nhwc" | "chw" | "hwc" | "hw";
}

/** A GPUBuffer, spelled out so that this file needs no other types. */
export interface BufferLike {
  readonly size: number;
  readonly usage: number;
}

/** WebGPU's own type of that name, if the project has those types. */
type WebGpu<Name extends string, Otherwise> =
  typeof globalThis extends Record<Name, { prototype: infer Own }> ? Own : Otherwise;

export type Numbers = ArrayLike<number | bigint> | ArrayLike<boolean>;

/** The elements of a GPUBuffer. */
export type Stored = "bool" | `${"int" | "uint"}${8 | 16 | 32 | 64}` | `float${32 | 64}`;

/** `shape` may be left out where the input's has at most one open size. */
export type Input<Data, Shape> =
  | { data: Data | Numbers | BufferLike; shape?: Readonly<Shape> | readonly number[]; stored?: Stored }
  | Data
  | Numbers
  | (Shape extends [] ? number | bigint | boolean : Picture | PictureInput);

export interface Output<Data, Shape> {
  data: Data;
  shape: Shape;
  dtype: string;
}

/**
 * An output on the GPU, with 32 or 64 bits an element. `release` gives its buffer back for later runs.
 * On WebGL and from a worker, `data` is only a handle, and the output serves only as another run's input.
 */
export interface KeptOutput<Shape> extends Output<WebGpu<"GPUBuffer", BufferLike>, Shape> {
  stored: Stored;
  release(): void;
}

export type Canvas = HTMLCanvasElement | OffscreenCanvas;

export interface Drawing {
  /** It gets the output's size, and needs a 2D context or none yet. Without one, the output has an `image`. */
  canvas?: Canvas;
  /** The values of black and white. Default: [0, 1] for floats and bools, [-128, 127] for int8, otherwise [0, 255]. */
  range?: readonly [number, number];
  /** Default: the channels are the smaller of the last axis and the third from last. */
  layout?: "nchw" | "nhwc" | "chw" | "hwc";
  /** Draws only this one, in grey. */
  channel?: number;
  /** Draws one channel as the opacity of white. */
  alpha?: boolean;
}

export interface TensorInfo {
  name: string;
  dtype: string;
  /** An open size is its name, or "?". */
  shape: (number | string)[];
}

export interface Progress {
  /** Over both downloading and compiling. It is 1 when the model is ready, and at most 0.99 before. */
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
  /** Random operators draw the same sequence at each load and reset, as if they had a seed. */
  repeatable?: boolean;
  /** Loading then rejects with its reason. It means nothing once the model has loaded. */
  signal?: AbortSignal;
  /** How often a file is asked for again. Default: 4. */
  retries?: number;
  /** The address of the export's folder. Default: that of this module, or wherever a bundler has put the files. */
  baseUrl?: string | URL;
  /** Keeps plans and weights in the Cache API. Default: true. */
  cache?: boolean;
  /** If false, a software adapter is a DeviceError before any weights are fetched. */
  allowSoftware?: boolean;
  /** The optional features of WebGPU that the model may use. Default: all. */
  features?: readonly string[];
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

export interface RunOptions<Outputs> {
  keep?: boolean | readonly (keyof Outputs)[];
  /** These outputs are not read back. */
  draw?: { [Name in keyof Outputs]?: Canvas | Drawing | true };
}

type KeptNames<Options> = Options extends { keep: true }
  ? string
  : Options extends { keep: readonly (infer Name)[] }
    ? Name
    : never;
type Drawn<Options> = Options extends { draw: infer Each } ? Each : {};
type Image<How> = How extends Canvas | { canvas: Canvas } ? unknown : { image: ImageBitmap };

type Results<Outputs, Options> = {
  [Name in keyof Outputs]: (Name extends KeptNames<Options>
    ? KeptOutput<Outputs[Name] extends { shape: infer Shape } ? Shape : never>
    : Name extends keyof Drawn<Options>
      ? Omit<Outputs[Name], "data">
      : Outputs[Name]) &
    (Name extends keyof Drawn<Options> ? Image<Drawn<Options>[Name]> : unknown);
};

/** Failures reject with an Error whose `name` is "InputError", "ModelError" or "DeviceError". */
export interface Loaded {
  readonly backend: "webgpu" | "webgl";
  readonly title: string;
  readonly inputs: TensorInfo[];
  /** Null in a worker and on WebGL. */
  readonly device: WebGpu<"GPUDevice", any>;
  /** Whether the CPU stands in for a GPU, which is far slower. */
  readonly isSoftware: boolean;
  /** The optional features of WebGPU that the loaded variant uses. */
  readonly features: string[];
  /** Frees every buffer. Work that has not finished rejects. */
  dispose(): void;
}

export interface Model<Inputs, Outputs> extends Loaded {
  readonly outputs: TensorInfo[];
  /** Calls may overlap, and run in their order. The inputs may be changed as soon as this returns. */
  run(inputs: Inputs): Promise<Outputs>;
  run<const Options extends RunOptions<Outputs>>(inputs: Inputs, options: Options): Promise<Results<Outputs, Options>>;
  /** Times `runs` runs, or about half a second's worth. State is left as it is. */
  profile(inputs: Inputs, options?: { runs?: number }): Promise<Profile>;
  /** Puts the state kept between runs back to how it was at loading. */
  reset(): void;
}
