// Rounding that must be exact, and the floats of 16 bits or fewer that WGSL has no type for.

// The correctly rounded quotient. `/` may be off by 2.5 ULP, which makes 4 of ceil(45 / 15).
// Its error is measured in integers, since `fma` need not be fused.
fn divide_f32(a: f32, b: f32) -> f32 {
    let x = bitcast<u32>(a);
    let y = bitcast<u32>(b);
    // Both mantissas as whole floats, with the upper one doubled if it is the smaller.
    let smaller = u32((x & 0x7fffffu) < (y & 0x7fffffu));
    let top = ((x & 0x7fffffu) | 0x800000u) << smaller;
    let bottom = (y & 0x7fffffu) | 0x800000u;
    let inverse = 1.0 / bitcast<f32>(bottom + 0x4a800000u);
    let guess = u32(bitcast<f32>((x & 0x7fffffu) + 0x56800000u + (smaller << 23u)) * inverse);
    let error = bitcast<i32>((top << 23u) - guess * bottom);
    let steps = i32(floor(f32(error) * inverse));
    let quotient = i32(guess) + steps + i32(2 * (error - steps * i32(bottom)) > i32(bottom));
    let upper = (x >> 23u) & 0xffu;
    let lower = (y >> 23u) & 0xffu;
    let power = upper - lower - smaller + 126u;
    let exact = ((power << 23u) + u32(quotient)) | ((x ^ y) & 0x80000000u);
    if (max(max(upper - 1u, lower - 1u), power) < 254u) {
        return bitcast<f32>(exact);
    }
    // The reciprocal of a huge divisor may be flushed to zero.
    let scale = select(1.0, 0.25, lower > 251u);
    return fence(a * scale) / fence(b * scale);
}

// The correctly rounded root, likewise.
fn sqrt_f32(a: f32) -> f32 {
    let x = bitcast<u32>(a);
    if (x - 0x800000u >= 0x7f000000u) {
        return select(sqrt(a), from_bits(0x7fc00000u), x >= 0x80800000u);
    }
    let doubling = 1u - ((x >> 23u) & 1u);
    let square = ((x & 0x7fffffu) | 0x800000u) << (23u + doubling);
    let rough = sqrt(bitcast<f32>((x & 0x7fffffu) + 0x56800000u + (doubling << 23u)));
    let guess = u32(rough);
    let root = guess + u32(i32(floor(f32(bitcast<i32>(square - guess * guess)) * 0.5 / rough)));
    let nearest = root + u32(bitcast<i32>(square - root * root) > i32(root));
    return bitcast<f32>(((((x >> 23u) + 125u) >> 1u) << 23u) + nearest);
}

fn divide4(a: vec4f, b: vec4f) -> vec4f {
    return vec4f(divide_f32(a.x, b.x), divide_f32(a.y, b.y), divide_f32(a.z, b.z), divide_f32(a.w, b.w));
}

fn sqrt4(a: vec4f) -> vec4f {
    return vec4f(sqrt_f32(a.x), sqrt_f32(a.y), sqrt_f32(a.z), sqrt_f32(a.w));
}

fn round_to_bfloat16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return bitcast<f32>(select(bits + 0x7fffu + ((bits >> 16u) & 1u), 0x7fc00000u, is_nan(x)) & 0xffff0000u);
}

// Ties go to even. `largest`, `overflow` and `nan` are the bits of float32 values.
fn round_to_minifloat(x: f32, digits: u32, bias: u32, largest: u32, overflow: u32, nan: u32, signs_zero: bool) -> f32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let cut = 23u - digits;
    let normal = ((size + (1u << (cut - 1u)) - 1u + ((size >> cut) & 1u)) >> cut) << cut;
    let steps = round(abs(x) * bitcast<f32>((126u + bias + digits) << 23u));
    let subnormal = bitcast<u32>(steps * bitcast<f32>((128u - bias - digits) << 23u));
    var rounded = select(normal, subnormal, size < ((128u - bias) << 23u));
    rounded = select(select(rounded, overflow, rounded > largest), nan, size > 0x7f800000u);
    return bitcast<f32>(rounded | select(0u, bitcast<u32>(x) & 0x80000000u, signs_zero || rounded != 0u));
}

// `largest` and `overflow` are as above: the first code past the largest value stands for `overflow`.
fn from_minifloat(code: u32, width: u32, digits: u32, bias: u32, largest: u32, overflow: u32, signs_zero: bool) -> f32 {
    let negative = (code >> (width - 1u)) & 1u;
    let size = code & ((1u << (width - 1u)) - 1u);
    let normal = (size << (23u - digits)) + ((127u - bias) << 23u);
    let subnormal = bitcast<u32>(f32(size) * bitcast<f32>((128u - bias - digits) << 23u));
    var bits = select(normal, subnormal, size < (1u << digits));
    bits = select(bits, select(0x7fc00000u, overflow, bits == largest + (1u << (23u - digits))), bits > largest);
    bits = select(bits, 0x7fc00000u, !signs_zero && size == 0u && negative == 1u);
    return bitcast<f32>(bits | (negative << 31u));
}

fn from_bfloat16(code: u32) -> f32 {
    return bitcast<f32>(code << 16u);
}

// A power of two. The smallest is a subnormal float32.
fn from_exponent(code: u32) -> f32 {
    return bitcast<f32>((code << 23u) | select(0u, 0x400000u, code == 0u || code == 255u));
}

fn pack_halves(low: f32, high: f32) -> u32 {
    return pack2x16float(vec2f(low, high));
}
