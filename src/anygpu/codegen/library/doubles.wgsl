// IEEE 754 float64 arithmetic on pairs of words, correctly rounded. It is all done in integers, so no driver's fast
// math or flushing of subnormals can touch it.
//
//     high word                       low word
//     [sign | exponent: 11 | 20 bits] [32 more bits of mantissa]
//
// A finite number's size is digits_of(a) * 2^power_of(a).

fn abs_f64(a: vec2u) -> vec2u {
    return vec2u(a.x, a.y & 0x7fffffffu);
}

fn negative_f64(a: vec2u) -> vec2u {
    return vec2u(a.x, a.y ^ 0x80000000u);
}

// `size` with the sign of `model`.
fn signed_like(size: vec2u, model: vec2u) -> vec2u {
    return abs_f64(size) | vec2u(0u, model.y & 0x80000000u);
}

fn infinity_f64() -> vec2u {
    return vec2u(0u, 0x7ff00000u);
}

fn nan_f64() -> vec2u {
    return vec2u(0u, 0x7ff80000u);
}

fn one_f64() -> vec2u {
    return vec2u(0u, 0x3ff00000u);
}

fn is_finite_f64(a: vec2u) -> bool {
    return (a.y & 0x7ff00000u) != 0x7ff00000u;
}

fn is_infinite_f64(a: vec2u) -> bool {
    return equal_long(abs_f64(a), infinity_f64());
}

fn is_nan_f64(a: vec2u) -> bool {
    return less_u64(infinity_f64(), abs_f64(a));
}

fn is_zero_f64(a: vec2u) -> bool {
    return is_zero_long(abs_f64(a));
}

fn equal_f64(a: vec2u, b: vec2u) -> bool {
    return (equal_long(a, b) || is_zero_f64(a | b)) && !is_nan_f64(a);
}

fn less_f64(a: vec2u, b: vec2u) -> bool {
    let is_less = less_i64(negated_if(abs_f64(a), has_sign(a)), negated_if(abs_f64(b), has_sign(b)));
    return is_less && !is_nan_f64(a) && !is_nan_f64(b);
}

fn maximum_f64(a: vec2u, b: vec2u) -> vec2u {
    return select(a, b, less_f64(a, b) || is_nan_f64(b));
}

fn minimum_f64(a: vec2u, b: vec2u) -> vec2u {
    return select(a, b, less_f64(b, a) || is_nan_f64(b));
}

fn digits_of(a: vec2u) -> vec2u {
    return vec2u(a.x, (a.y & 0xfffffu) | select(0u, 0x100000u, (a.y & 0x7ff00000u) != 0u));
}

fn power_of(a: vec2u) -> i32 {
    return max(i32((a.y >> 20u) & 0x7ffu), 1) - 1075;
}

// The same two, with a subnormal's digits moved up to fill 53 bits.
fn full_digits(a: vec2u) -> vec2u {
    return shift_left_u64(digits_of(a), leading_zeros(digits_of(a)) - 11u);
}

fn full_power(a: vec2u) -> i32 {
    return power_of(a) + 11 - i32(leading_zeros(digits_of(a)));
}

// The float64 nearest to digits * 2^power. Digits that are not exact must have 55 bits, and end in a sticky one.
fn nearest_f64(digits: vec2u, power: i32) -> vec2u {
    let room = leading_zeros(digits);
    let exponent = power + 1085 - i32(room);
    let kept = shift_rounding(shift_left_u64(digits, room), u32(11 - min(exponent, 0)));
    let size = select(kept + vec2u(0u, u32(max(exponent, 0)) << 20u), infinity_f64(), exponent > 2045);
    return select(size, vec2u(), room == 64u);
}

fn add_f64(a: vec2u, b: vec2u) -> vec2u {
    let is_swapped = less_u64(abs_f64(a), abs_f64(b));
    let larger = select(a, b, is_swapped);
    let smaller = select(b, a, is_swapped);
    let part = shift_sticky(shift_left_u64(digits_of(smaller), 10u), u32(power_of(larger) - power_of(smaller)));
    let total = add_long(shift_left_u64(digits_of(larger), 10u), negated_if(part, has_sign(a ^ b)));
    let result = signed_like(nearest_f64(total, power_of(larger) - 10), select(larger, a & b, is_zero_long(total)));
    return select(select(larger, nan_f64(), equal_long(a, negative_f64(b))), result, is_finite_f64(larger));
}

fn multiply_f64(a: vec2u, b: vec2u) -> vec2u {
    let whole = multiply_whole(shift_left_u64(full_digits(a), 11u), shift_left_u64(full_digits(b), 11u));
    let size = nearest_f64(vec2u(whole.z | u32((whole.x | whole.y) != 0u), whole.w), full_power(a) + full_power(b) + 42);
    let special = select(infinity_f64(), nan_f64(), is_nan_f64(a) || is_nan_f64(b) || is_zero_f64(a) || is_zero_f64(b));
    return signed_like(select(special, size, is_finite_f64(a) && is_finite_f64(b)), a ^ b);
}

// The whole number nearest to rest * scale, where `rest` has a sign.
fn next_digit(rest: vec2u, scale: f32) -> vec2u {
    return i64_of_i32(i32(round(fence(f32(i32(rest.y)) * 4294967296.0 + f32(rest.x)) * scale)));
}

// A result within one of the truth, whose `rest` says on which side, as digits for `nearest_f64`.
fn settled(result: vec2u, rest: vec2u) -> vec2u {
    return subtract_long(result, vec2u(u32(has_sign(rest)), 0u)) | vec2u(u32(!is_zero_long(rest)), 0u);
}

// Long division, with digits of 19 bits that float32 estimates. The remainder is exact, and may be negative.
fn divide_f64(a: vec2u, b: vec2u) -> vec2u {
    if (!is_finite_f64(a) || !is_finite_f64(b) || is_zero_f64(b)) {
        let is_undefined = is_nan_f64(a) || is_nan_f64(b) || equal_long(abs_f64(a), abs_f64(b));
        return signed_like(select(select(infinity_f64(), vec2u(), is_infinite_f64(b)), nan_f64(), is_undefined), a ^ b);
    }
    let divisor = full_digits(b);
    let scale = fence(524288.0 / roughly(divisor));
    var quotient = vec2u();
    var rest = full_digits(a);
    for (var turn = 0; turn < 3; turn += 1) {
        let digit = next_digit(rest, scale);
        quotient = add_long(shift_left_u64(quotient, 19u), digit);
        rest = subtract_long(shift_left_u64(rest, 19u), multiply_long(digit, divisor));
    }
    return signed_like(nearest_f64(settled(quotient, rest), full_power(a) - full_power(b) - 57), a ^ b);
}

// Newton's steps on a root of 27 bits, each of which adds 15.
fn sqrt_f64(a: vec2u) -> vec2u {
    if (is_zero_f64(a) || has_sign(a) || !is_finite_f64(a)) {
        return select(a, nan_f64(), has_sign(a) && !is_zero_f64(a));
    }
    let odd = full_power(a) & 1;
    let square = shift_left_u64(full_digits(a), u32(odd));
    var root = vec2u(u32(sqrt(roughly(square))), 0u);
    var rest = subtract_long(square, multiply_long(root, root));
    for (var turn = 0; turn < 2; turn += 1) {
        let digit = next_digit(rest, 16384.0 / roughly(root));
        rest = subtract_long(shift_left_u64(rest, 30u), multiply_long(digit, add_long(shift_left_u64(root, 16u), digit)));
        root = add_long(shift_left_u64(root, 15u), digit);
    }
    return nearest_f64(settled(root, rest), ((full_power(a) - odd) >> 1u) - 30);
}

fn floor_f64(a: vec2u) -> vec2u {
    let cut = u32(0 - power_of(a));
    let whole = shift_right_u64(digits_of(a), cut);
    let more = u32(has_sign(a) && !equal_long(shift_left_u64(whole, cut), digits_of(a)));
    return select(signed_like(nearest_f64(add_long(whole, vec2u(more, 0u)), 0), a), a, power_of(a) >= 0);
}

fn ceil_f64(a: vec2u) -> vec2u {
    return negative_f64(floor_f64(negative_f64(a)));
}

fn round_f64(a: vec2u) -> vec2u {
    return select(signed_like(nearest_f64(shift_rounding(digits_of(a), u32(0 - power_of(a))), 0), a), a, power_of(a) >= 0);
}

fn fmod_f64(a: vec2u, b: vec2u) -> vec2u {
    if (!is_finite_f64(a) || is_nan_f64(b) || is_zero_f64(b)) {
        return nan_f64();
    }
    if (less_u64(abs_f64(a), abs_f64(b))) {
        return a;
    }
    var rest = digits_of(a);
    for (var shift = power_of(a) - power_of(b); shift >= 0; shift -= 11) {
        rest = fmod_u64(shift_left_u64(rest, u32(min(shift, 11))), digits_of(b));
    }
    return signed_like(nearest_f64(rest, power_of(b)), a);
}

fn mod_f64(a: vec2u, b: vec2u) -> vec2u {
    let rest = fmod_f64(a, b);
    return signed_like(select(rest, add_f64(rest, b), has_sign(a ^ b) && !is_zero_f64(rest)), b);
}

fn f64_of_u64(a: vec2u) -> vec2u {
    return nearest_f64(a, 0);
}

fn f64_of_i64(a: vec2u) -> vec2u {
    return signed_like(nearest_f64(negated_if(a, has_sign(a)), 0), a);
}

fn f64_of_f32(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let exponent = i32((bits >> 23u) & 0xffu);
    let size = nearest_f64(vec2u((bits & 0x7fffffu) | select(0u, 0x800000u, exponent > 0), 0u), max(exponent, 1) - 150);
    return signed_like(select(size, select(infinity_f64(), nan_f64(), is_nan(x)), exponent == 255), vec2u(0u, bits));
}

fn f32_of_f64(a: vec2u) -> f32 {
    let exponent = power_of(a) + 178;
    let size = shift_rounding(digits_of(a), u32(29 - min(exponent, 0))).x + (u32(max(exponent, 0)) << 23u);
    let bits = select(select(size, 0x7f800000u, exponent > 253), 0x7fc00000u, is_nan_f64(a));
    return bitcast<f32>(bits | (a.y & 0x80000000u));
}

// Cut to float32's digits, of which the last marks any loss.
fn rounded_to_odd(a: vec2u) -> vec2u {
    return shift_left_u64(shift_sticky(a, 29u), 29u);
}

fn u64_of_f64(a: vec2u) -> vec2u {
    return select(truncated(digits_of(a), power_of(a)), vec2u(), has_sign(a) || is_nan_f64(a));
}

fn i64_of_f64(a: vec2u) -> vec2u {
    return saturated_i64(u64_of_f64(abs_f64(a)), has_sign(a));
}

fn u32_of_f64(a: vec2u) -> u32 {
    let whole = u64_of_f64(a);
    return select(whole.x, 0xffffffffu, whole.y != 0u);
}

fn i32_of_f64(a: vec2u) -> i32 {
    let size = min(u32_of_f64(abs_f64(a)), 0x7fffffffu + u32(has_sign(a)));
    return i32(select(size, 0u - size, has_sign(a)));
}
