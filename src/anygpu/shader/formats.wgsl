// Rounding that must be exact, and the floats of 16 bits or fewer that WGSL has no type for.

// The correctly rounded quotient. `/` may be off by 2.5 ULP, which would break the ties of a quantiser.
// Its error is measured in integers, since `fma` need not be fused.
fn divide_exactly(a: f32, b: f32) -> f32 {
    let bits = bitcast<vec2u>(vec2f(a, b));
    let powers = vec2i((bits >> vec2u(23u)) & vec2u(0xffu));
    let digits = vec2i((bits & vec2u(0x7fffffu)) | vec2u(0x800000u));
    let smaller = i32(digits.x < digits.y);
    let top = digits.x << u32(smaller);
    let guess = i32(f32(top) / f32(digits.y) * 8388608.0);
    let error = bitcast<i32>((u32(top) << 23u) - u32(guess) * u32(digits.y));
    let steps = i32(round(f32(error) / f32(digits.y)));
    let left = 2 * (error - steps * digits.y);
    let quotient = guess + steps + i32(left > digits.y) - i32(left < -digits.y);
    let power = powers.x - powers.y - smaller + 126;
    let exact = ((u32(power) << 23u) + u32(quotient)) | ((bits.x ^ bits.y) & 0x80000000u);
    let normal = all(powers > vec2i(0)) && all(powers < vec2i(255)) && power >= 0 && power < 254;
    return select(a / b, bitcast<f32>(exact), normal);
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
