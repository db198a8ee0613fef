// picture
// A thread makes one word. `kind` numbers float32, int32, uint8, int8, float64 and int64.
struct Settings { scale: vec4f, shift: vec4f, size: vec2u, channels: u32, planar: u32, bgr: u32, kind: u32, words: u32, crop: u32 }
@group(0) @binding(0) var picture: texture_2d<f32>;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<uniform> s: Settings;

// Pillow's bilinear filter: a triangle that widens as the picture shrinks, so that every pixel counts.
fn resampled(at: vec2u) -> vec4f {
  let full = vec2f(textureDimensions(picture));
  let size = vec2f(s.size);
  var stride = select(full / size, vec2f(1), full == size);
  if (s.crop == 1) { stride = vec2f(min(stride.x, stride.y)); }
  let centre = full / 2 + (vec2f(at) + 0.5 - size / 2) * stride;
  let reach = max(stride, vec2f(1));
  let first = vec2u(max(centre - reach + 0.5, vec2f()));
  let end = vec2u(min(centre + reach + 0.5, full));
  var sum = vec4f();
  var total = 0.0;
  for (var y = first.y; y < end.y; y++) {
    for (var x = first.x; x < end.x; x++) {
      let near = max(1 - abs(vec2f(vec2u(x, y)) + 0.5 - centre) / reach, vec2f());
      let texel = textureLoad(picture, vec2u(x, y), 0);
      // A colour counts as far as it is opaque. Where none is, the least weight keeps the colours.
      sum += near.x * near.y * max(texel.a, 1e-20) * vec4f(texel.rgb, 1);
      total += near.x * near.y;
    }
  }
  let alpha = sum.a / total;
  return vec4f(select(sum.rgb / total + (1 - alpha), sum.rgb / sum.a, s.channels == 4), alpha);
}

fn element(index: u32) -> f32 {
  let area = s.size.x * s.size.y;
  let channel = select(index % s.channels, index / area % s.channels, s.planar == 1);
  let pixel = select(index / s.channels, index, s.planar == 1) % area;
  var colour = saturate(resampled(vec2u(pixel % s.size.x, pixel / s.size.x)));
  if (s.channels == 1) { colour.r = dot(colour.rgb, vec3f(0.299, 0.587, 0.114)); } else if (s.bgr == 1) { colour = colour.bgra; }
  return colour[channel] * s.scale[channel] + s.shift[channel];
}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let i = id.y * 32768 * 128 + id.x;
  if (i >= s.words) { return; }
  var word = 0u;
  if (s.kind == 2 || s.kind == 3) {
    let low = select(0.0, -128.0, s.kind == 3);
    for (var lane = 0u; lane < 4; lane++) {
      word = insertBits(word, bitcast<u32>(i32(round(clamp(element(4 * i + lane), low, low + 255)))), 8 * lane, 8);
    }
  } else {
    let value = element(select(i, i / 2, s.kind > 3));
    let bits = bitcast<u32>(value);
    let whole = i32(round(value));
    if (s.kind == 4) {
      let high = (bits & 0x80000000) | (((bits & 0x7fffffff) >> 3) + 0x38000000);
      word = select(select(bits << 29, high, i % 2 == 1), 0, value == 0);
    } else {
      word = select(bitcast<u32>(select(whole, whole >> 31, s.kind == 5 && i % 2 == 1)), bits, s.kind == 0);
    }
  }
  result[i] = word;
}
