// width
// Turns 32-bit elements into 64-bit ones, or back. `kind` numbers the source's: int32, uint32, float32, int64, uint64, float64.
struct Job { kind: u32, count: u32, overflowed: atomic<u32> }
@group(0) @binding(0) var<storage> source: array<u32>;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<storage, read_write> job: Job;

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
// How far binary64's exponent bias exceeds binary32's.
const BIAS = 896u;

fn widened(word: u32) -> vec2u {
  if (job.kind < 2) { return vec2u(word, select(0, 0xffffffffu, job.kind == 0 && word >= SIGN)); }
  let size = word & ~SIGN;
  // A subnormal number becomes a normal one.
  let shift = max(countLeadingZeros(size), 8) - 8;
  let high = ((size << shift) >> 3) + (select(BIAS - shift, 2 * BIAS, size >= INFINITY) << 20);
  return vec2u((size << shift) << 29, (word & SIGN) | select(high, 0, size == 0));
}

// The word, and 1 if the value does not fit it.
fn narrowed(low: u32, high: u32) -> vec2u {
  if (job.kind < 5) { return vec2u(low, u32(high != select(0, 0xffffffffu, job.kind == 3 && low >= SIGN))); }
  let exponent = extractBits(high, 20, 11);
  if (exponent == 2047) { return vec2u((high & SIGN) | INFINITY | (u32(((high << 12) | low) != 0) << 22), 0); }
  if (exponent + 23 < BIAS) { return vec2u(high & SIGN, 0); }
  // The leading 31 bits, of which the last also tells of those after it. They are rounded to the nearest, or to even.
  let digits = (1u << 30) | (extractBits(high, 0, 20) << 10) | (low >> 22) | u32((low << 10) != 0);
  let dropped = 7 + max(exponent, BIAS + 1) - exponent;
  let rounded = (digits + (1u << (dropped - 1)) - 1 + ((digits >> dropped) & 1)) >> dropped;
  let size = ((clamp(exponent, BIAS + 1, BIAS + 255) - BIAS - 1) << 23) + rounded;
  return vec2u((high & SIGN) | size, u32(size >= INFINITY));
}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let i = id.y * 32768 * 128 + id.x;
  if (i >= job.count) { return; }
  if (job.kind < 3) {
    let words = widened(source[i]);
    result[2 * i] = words.x;
    result[2 * i + 1] = words.y;
  } else {
    let found = narrowed(source[2 * i], source[2 * i + 1]);
    result[i] = found.x;
    if (found.y != 0) { atomicStore(&job.overflowed, 1); }
  }
}
