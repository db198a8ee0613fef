// draw
// `first` and the strides count words. `kind` numbers floats, signed and unsigned integers.
struct Settings { width: u32, height: u32, first: u32, pixel_stride: u32, channel_stride: u32, channels: u32, kind: u32, is_alpha: u32, black: f32, white: f32 }
@group(0) @binding(0) var<storage, read> words: array<u32>;
@group(0) @binding(1) var<uniform> s: Settings;

fn level(pixel: u32, channel: u32) -> f32 {
  let word = words[s.first + pixel * s.pixel_stride + channel * s.channel_stride];
  if (s.kind == 0 && (word & 0x7fffffff) > 0x7f800000) { return 0; }
  let value = select(select(f32(word), f32(bitcast<i32>(word)), s.kind == 1), bitcast<f32>(word), s.kind == 0);
  return saturate((value - s.black) / (s.white - s.black));
}

@vertex
fn corner(@builtin(vertex_index) index: u32) -> @builtin(position) vec4f {
  return vec4f(f32(index & 1) * 4 - 1, f32(index & 2) * 2 - 1, 0, 1);
}

// A canvas holds colours that are multiplied by alpha.
@fragment
fn colour(@builtin(position) at: vec4f) -> @location(0) vec4f {
  let pixel = u32(at.y) * s.width + u32(at.x);
  let first = level(pixel, 0);
  if (s.channels == 1) { return vec4f(vec3f(first), select(1.0, first, s.is_alpha == 1)); }
  return vec4f(first, level(pixel, 1), level(pixel, 2), 1) * select(1.0, level(pixel, 3), s.channels == 4);
}
