// Version 1 of the profile's format, for the type checker. Times are in milliseconds.

export interface Span {
  start_ms: number;
  ms: number;
}

export interface Stage {
  wall_ms: number;
  phases: Record<string, number>;
  timeline: (Span & { phase: string })[];
}

export interface Kernel {
  name: string;
  operator: string;
  algorithm: string;
  variant: string;
  nodes: string[];
  gpu_ms: number;
  percent: number;
  calls: number;
  inputs: number[][];
  outputs: number[][];
  flops: number;
  bytes: number;
  flops_per_s: number;
  bytes_per_s: number;
  ceiling_share: number | null;
  unfused: string | null;
  shader: number;
}

export interface Ceilings {
  flops_per_s: number;
  bytes_per_s: number;
}

/** The profile's own stage is the median steady run. */
export interface Profile extends Stage {
  anygpu: string;
  title: string;
  device: { name: string; backend: string; driver: string; is_hardware: boolean };
  inputs: { name: string; dtype: string; shape: number[] }[];
  notes: string[];
  runs: number;
  fastest_ms: number;
  slowest_ms: number;
  gpu_timeline: (Span & { kernel: number })[];
  load: Stage | null;
  first_run: Stage | null;
  syncs: number;
  read_backs: { node: string; count: number; ms: number }[];
  gpu_ms: number;
  dispatches: number;
  gpu_timing: { method: string; one_pass_ms: number; separate_ms: number; summary: string } | null;
  ceilings: Ceilings | null;
  kernels: Kernel[];
  totals: { name: string; dispatches: number; gpu_ms: number; percent: number }[];
  shaders: string[];
  memory: { weight_bytes: number; activation_bytes: number; input_bytes: number; staging_bytes: number };
  findings: { kind: string; text: string }[];
}
