// 64-bit integers, as (low word, high word). Functions that serve both signs end in `long`.

// These two avoid `all`, which SwiftShader gets wrong for constant vectors.
fn is_zero_long(a: vec2u) -> bool {
    return (a.x | a.y) == 0u;
}

fn equal_long(a: vec2u, b: vec2u) -> bool {
    return is_zero_long(a ^ b);
}

fn add_long(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn subtract_long(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn negated_if(a: vec2u, condition: bool) -> vec2u {
    return select(a, subtract_long(vec2u(), a), condition);
}

// Whether the top bit is set, which is the sign of an int64 and of a float64.
fn has_sign(a: vec2u) -> bool {
    return a.y >= 0x80000000u;
}

fn less_u64(a: vec2u, b: vec2u) -> bool {
    return select(a.y < b.y, a.x < b.x, a.y == b.y);
}

fn less_i64(a: vec2u, b: vec2u) -> bool {
    return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y);
}

fn leading_zeros(a: vec2u) -> u32 {
    return countLeadingZeros(select(a.y, a.x, a.y == 0u)) + select(0u, 32u, a.y == 0u);
}

fn multiply_words(a: u32, b: u32) -> vec2u {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return vec2u(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

fn multiply_long(a: vec2u, b: vec2u) -> vec2u {
    return multiply_words(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x);
}

// All four words of an unsigned product, lowest first.
fn multiply_whole(a: vec2u, b: vec2u) -> vec4u {
    let low = multiply_words(a.x, b.x);
    let first = add_long(multiply_words(a.y, b.x), vec2u(low.y, 0u));
    let second = add_long(multiply_words(a.x, b.y), vec2u(first.x, 0u));
    return vec4u(low.x, second.x, add_long(add_long(multiply_words(a.y, b.y), vec2u(first.y, 0u)), vec2u(second.y, 0u)));
}

// As in NumPy, a negative count shifts everything out.
fn shift_count(bits: vec2u) -> u32 {
    return select(bits.x, 64u, bits.y != 0u);
}

fn shift_left_u64(a: vec2u, bits: u32) -> vec2u {
    let n = bits & 31u;
    let near = vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(select(near, vec2u(0u, near.x), bits > 31u), vec2u(), bits > 63u);
}

fn shift_left_i64(a: vec2u, bits: u32) -> vec2u {
    return shift_left_u64(a, bits);
}

fn shift_right_u64(a: vec2u, bits: u32) -> vec2u {
    let n = bits & 31u;
    let near = vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
    return select(select(near, vec2u(near.y, 0u), bits > 31u), vec2u(), bits > 63u);
}

fn shift_right_i64(a: vec2u, bits: u32) -> vec2u {
    let flip = vec2u(0u - (a.y >> 31u));
    return shift_right_u64(a ^ flip, bits) ^ flip;
}

// Shifted right, with the lowest bit set if anything was lost. That keeps a later rounding right.
fn shift_sticky(a: vec2u, bits: u32) -> vec2u {
    let kept = shift_right_u64(a, bits);
    return kept | vec2u(u32(!equal_long(shift_left_u64(kept, bits), a)), 0u);
}

// Shifted right by one bit or more, to the nearest, with ties to even.
fn shift_rounding(a: vec2u, bits: u32) -> vec2u {
    let halves = shift_right_u64(a, bits - 1u);
    let goes_up = (halves.x & 1u) == 1u && ((halves.x & 2u) == 2u || !equal_long(shift_left_u64(halves, bits - 1u), a));
    return add_long(shift_right_u64(halves, 1u), vec2u(u32(goes_up), 0u));
}

fn i64_of_i32(a: i32) -> vec2u {
    return vec2u(u32(a), u32(a >> 31u));
}

// Some drivers round twice where the top bit is set, so this converts half of such a number.
fn f32_of_u32(a: u32) -> f32 {
    return select(f32(i32(a)), 2.0 * f32(i32((a >> 1u) | (a & 1u))), a >= 0x80000000u);
}

// Correctly rounded: the top word, with a mark of the bits below it, rounds as the whole would.
fn f32_of_u64(a: vec2u) -> f32 {
    let lost = 32u - countLeadingZeros(a.y);
    return f32_of_u32(shift_sticky(a, lost).x) * bitcast<f32>((127u + lost) << 23u);
}

fn f32_of_i64(a: vec2u) -> f32 {
    return f32_of_u64(negated_if(a, has_sign(a))) * select(1.0, -1.0, has_sign(a));
}

// digits * 2^power, without its fraction, and at most the largest uint64.
fn truncated(digits: vec2u, power: i32) -> vec2u {
    let whole = select(shift_right_u64(digits, u32(0 - power)), shift_left_u64(digits, u32(power)), power >= 0);
    return select(whole, vec2u(0xffffffffu), power > i32(leading_zeros(digits)));
}

// The int64 of this size and sign, or the nearest that there is.
fn saturated_i64(size: vec2u, is_negative: bool) -> vec2u {
    let limit = select(vec2u(0xffffffffu, 0x7fffffffu), vec2u(0u, 0x80000000u), is_negative);
    return select(negated_if(size, is_negative), limit, has_sign(size));
}

fn u64_of_f32(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let whole = truncated(vec2u((bits & 0x7fffffu) | 0x800000u, 0u), i32(bits >> 23u) - 150);
    return select(whole, vec2u(), bits > 0x7f800000u);
}

fn i64_of_f32(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    return saturated_i64(u64_of_f32(bitcast<f32>(bits & 0x7fffffffu)), bits >= 0x80000000u);
}

// Within two roundings. It serves for the estimates of a long division.
fn roughly(a: vec2u) -> f32 {
    return f32(a.y) * 4294967296.0 + f32(a.x);
}

// Each turn takes off a float32 estimate that is a little short, and so gains 18 bits.
fn divide_u64(a: vec2u, b: vec2u) -> vec2u {
    if ((a.y | b.y) == 0u || (b.x | b.y) == 0u) {
        return vec2u(divide_u32(a.x, b.x), 0u);
    }
    let scale = fence(0.999998 / roughly(b));
    var quotient = vec2u();
    var rest = a;
    for (var turn = 0; turn < 4; turn += 1) {
        let part = u64_of_f32(roughly(rest) * scale);
        quotient = add_long(quotient, part);
        rest = subtract_long(rest, multiply_long(part, b));
    }
    return add_long(quotient, vec2u(u32(!less_u64(rest, b)), 0u));
}

fn divide_i64(a: vec2u, b: vec2u) -> vec2u {
    return negated_if(divide_u64(negated_if(a, has_sign(a)), negated_if(b, has_sign(b))), has_sign(a ^ b));
}

fn remainder_long(a: vec2u, b: vec2u, quotient: vec2u) -> vec2u {
    return select(subtract_long(a, multiply_long(quotient, b)), vec2u(), is_zero_long(b));
}

fn floor_divide_u64(a: vec2u, b: vec2u) -> vec2u {
    return divide_u64(a, b);
}

fn floor_divide_i64(a: vec2u, b: vec2u) -> vec2u {
    let quotient = divide_i64(a, b);
    return subtract_long(quotient, vec2u(u32(has_sign(a ^ b) && !is_zero_long(remainder_long(a, b, quotient))), 0u));
}

fn fmod_u64(a: vec2u, b: vec2u) -> vec2u {
    return remainder_long(a, b, divide_u64(a, b));
}

fn fmod_i64(a: vec2u, b: vec2u) -> vec2u {
    return remainder_long(a, b, divide_i64(a, b));
}

fn mod_u64(a: vec2u, b: vec2u) -> vec2u {
    return fmod_u64(a, b);
}

fn mod_i64(a: vec2u, b: vec2u) -> vec2u {
    return remainder_long(a, b, floor_divide_i64(a, b));
}

fn power_u64(base: vec2u, exponent: vec2u) -> vec2u {
    var result = vec2u(1u, 0u);
    var square = base;
    for (var rest = exponent; !is_zero_long(rest); rest = shift_right_u64(rest, 1u)) {
        result = select(result, multiply_long(result, square), (rest.x & 1u) == 1u);
        square = multiply_long(square, square);
    }
    return result;
}

fn power_i64(base: vec2u, exponent: vec2u) -> vec2u {
    let is_fraction = has_sign(exponent) && !equal_long(negated_if(base, has_sign(base)), vec2u(1u, 0u));
    return select(power_u64(base, negated_if(exponent, has_sign(exponent))), vec2u(), is_fraction);
}
