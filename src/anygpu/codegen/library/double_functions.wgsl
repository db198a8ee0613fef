// Exponentials, logarithms and angles in float64, to within a few ULP. Rounded to float32, they are exact wherever
// the result can be.

// The sum of c[first + k * stride] * z^k, for |z| < 1, in 64-bit fixed point. It must lie between 0 and 2.
// The table has 1 / n! from place 0, and 1 / (2n + 1) from place 19.
fn series(z: vec2u, first: i32, stride: i32, count: i32) -> vec2u {
    var table = array(
        vec2u(0x0u, 0x80000000u), vec2u(0x0u, 0x80000000u), vec2u(0x0u, 0x40000000u),
        vec2u(0x55555555u, 0x15555555u), vec2u(0x55555555u, 0x5555555u), vec2u(0x11111111u, 0x1111111u),
        vec2u(0x2d82d82eu, 0x2d82d8u), vec2u(0x6806807u, 0x68068u), vec2u(0xd00d01u, 0xd00du),
        vec2u(0xe3a556c7u, 0x171du), vec2u(0xc9f6ef14u, 0x24fu), vec2u(0xcc8acfebu, 0x35u),
        vec2u(0x7bb63bfeu, 0x4u), vec2u(0x5849184fu, 0x0u), vec2u(0x64e5d2au, 0x0u),
        vec2u(0x6b9fd0u, 0x0u), vec2u(0x6b9fdu, 0x0u), vec2u(0x654bu, 0x0u),
        vec2u(0x5a1u, 0x0u), vec2u(0x0u, 0x80000000u), vec2u(0xaaaaaaabu, 0x2aaaaaaau),
        vec2u(0x9999999au, 0x19999999u), vec2u(0x49249249u, 0x12492492u), vec2u(0x38e38e39u, 0xe38e38eu),
        vec2u(0x2e8ba2e9u, 0xba2e8bau), vec2u(0xd89d89d9u, 0x9d89d89u), vec2u(0x88888889u, 0x8888888u),
        vec2u(0x87878788u, 0x7878787u), vec2u(0x286bca1bu, 0x6bca1afu), vec2u(0x18618618u, 0x6186186u),
        vec2u(0x42c8590bu, 0x590b216u));
    let size = truncated(digits_of(z), power_of(z) + 64);
    var total = vec2u();
    for (var k = count - 1; k >= 0; k -= 1) {
        total = add_long(table[first + k * stride], negated_if(multiply_whole(total, size).zw, has_sign(z)));
    }
    return nearest_f64(total, -63);
}

// For |x| < 0.35.
fn expm1_near_zero(x: vec2u) -> vec2u {
    return multiply_f64(x, series(x, 1, 1, 14));
}

fn exp_f64(x: vec2u) -> vec2u {
    if (!less_f64(abs_f64(x), vec2u(0x0u, 0x40890000u))) {
        return select(select(infinity_f64(), vec2u(), has_sign(x)), x, is_nan_f64(x));
    }
    let n = round(f32_of_f64(x) * 1.4426950408889634);
    // -log(2) in two parts, of which the first multiplies exactly.
    let coarse = add_f64(x, multiply_f64(f64_of_f32(n), vec2u(0xfee00000u, 0xbfe62e42u)));
    let rest = add_f64(coarse, multiply_f64(f64_of_f32(n), vec2u(0x35793c76u, 0xbdea39efu)));
    let size = series(rest, 0, 1, 15);
    return nearest_f64(digits_of(size), power_of(size) + i32(n));
}

fn expm1_f64(x: vec2u) -> vec2u {
    if (less_f64(abs_f64(x), vec2u(0x0u, 0x3fd60000u))) {
        return expm1_near_zero(x);
    }
    return add_f64(exp_f64(x), negative_f64(one_f64()));
}

// log(1 + x) for x between -0.3 and 0.42, from the series of atanh.
fn log_near_one_f64(x: vec2u) -> vec2u {
    let twice = divide_f64(x, add_f64(one_f64(), multiply_f64(x, vec2u(0x0u, 0x3fe00000u))));
    return multiply_f64(twice, series(multiply_f64(multiply_f64(twice, twice), vec2u(0x0u, 0x3fd00000u)), 19, 1, 12));
}

fn log_f64(x: vec2u) -> vec2u {
    if (is_zero_f64(x) || has_sign(x) || !is_finite_f64(x)) {
        return select(select(x, nan_f64(), has_sign(x)), negative_f64(infinity_f64()), is_zero_f64(x));
    }
    let digits = full_digits(x);
    // The mantissa is brought between the roots of 1/2 and 2.
    let shift = select(52, 53, digits.y > 0x16a09eu);
    let small = log_near_one_f64(add_f64(nearest_f64(digits, -shift), negative_f64(one_f64())));
    let power = f64_of_f32(f32(full_power(x) + shift));
    let fine = add_f64(small, multiply_f64(power, vec2u(0x35793c76u, 0x3dea39efu)));
    return add_f64(fine, multiply_f64(power, vec2u(0xfee00000u, 0x3fe62e42u)));
}

fn log1p_f64(x: vec2u) -> vec2u {
    if (less_f64(abs_f64(x), vec2u(0x0u, 0x3fd20000u))) {
        return log_near_one_f64(x);
    }
    return log_f64(add_f64(x, one_f64()));
}

// Small whole exponents multiply. Other results are cut to the 46 bits that are sure, so that 8^(1/3) is 2.
fn power_f64(base: vec2u, exponent: vec2u) -> vec2u {
    let is_whole = equal_f64(floor_f64(exponent), exponent);
    let count = u64_of_f64(abs_f64(exponent));
    var size = one_f64();
    if (is_whole && less_u64(count, vec2u(64u, 0u))) {
        var square = base;
        for (var rest = count.x; rest > 0u; rest >>= 1u) {
            size = select(size, multiply_f64(size, square), (rest & 1u) == 1u);
            square = multiply_f64(square, square);
        }
        return select(size, divide_f64(one_f64(), size), has_sign(exponent));
    }
    if (!equal_long(abs_f64(base), one_f64())) {
        size = exp_f64(multiply_f64(exponent, log_f64(abs_f64(base))));
        size = shift_left_u64(shift_rounding(size, 7u), 7u);
    }
    let is_odd = is_whole && power_of(exponent) <= 0 && (count.x & 1u) == 1u;
    let is_undefined = has_sign(base) && !is_whole && is_finite_f64(base) && !is_zero_f64(base);
    return select(select(size, signed_like(size, base), is_odd), nan_f64(), is_undefined);
}

// 64 bits of 1 / (2 pi), of which the first is worth 2^(63 - start).
fn turn_bits(start: u32) -> vec2u {
    var table = array(
        0x0u, 0x0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
        0x7f9458eau, 0xf7aef158u, 0x6dc91b8eu, 0x909374b8u, 0x1924bbau, 0x82746487u, 0x3f877ac7u, 0x2c4a69cfu,
        0xba208d7du, 0x4baed121u, 0x3a671c09u, 0xad17df90u, 0x4e64758eu, 0x60d4ce7du, 0x272117e2u, 0xef7e4a0eu,
        0xc7fe25ffu, 0xf7816603u, 0xfbcbc462u, 0xd6829b47u, 0xdb4d9fb3u, 0xc9f2c26du, 0xd3d18fd9u, 0xa797fa8bu,
        0x5d49eeb1u, 0xfaf97c5eu, 0xcf41ce7du, 0xe294a4bau, 0x9afed7ecu, 0x47e35742u, 0x1580cc11u, 0xbf1edaeau,
        0xfc33ef08u);
    let word = start >> 5u;
    let middle = table[word + 1u];
    let low = shift_left_u64(vec2u(table[word + 2u], middle), start & 31u).y;
    return vec2u(low, shift_left_u64(vec2u(middle, table[word]), start & 31u).y);
}

// sin(x + turns * pi / 2). The digits of x times the bits of 1 / (2 pi) that matter give 128 bits of its last turn.
fn quarter_sine_f64(x: vec2u, turns: u32) -> vec2u {
    var angle = abs_f64(x);
    var quadrant = turns;
    if (!is_finite_f64(x)) {
        return nan_f64();
    }
    if (angle.y >= 0x3fe80000u) {
        let start = u32(power_of(x) + 64);
        let middle = multiply_whole(digits_of(x), turn_bits(start + 64u));
        let low = add_long(middle.xy, multiply_whole(digits_of(x), turn_bits(start + 128u)).zw);
        let upper = add_long(multiply_long(digits_of(x), turn_bits(start)), middle.zw);
        let high = add_long(upper, vec2u(u32(less_u64(low, middle.xy)), 0u));
        let nearest = (high.y + 0x20000000u) >> 30u;
        quadrant += nearest;
        let rest = add_f64(f64_of_i64(high - vec2u(0u, nearest << 30u)), nearest_f64(low, -64));
        angle = multiply_f64(rest, vec2u(0x54442d18u, 0x3c1921fbu));
    }
    let is_sine = (quadrant & 1u) == 0u;
    let total = series(negative_f64(multiply_f64(angle, angle)), i32(is_sine), 2, 9);
    let size = select(total, multiply_f64(total, angle), is_sine);
    return select(size, negative_f64(size), ((quadrant & 2u) == 2u) != has_sign(x));
}

fn arctan2_f64(y: vec2u, x: vec2u) -> vec2u {
    let is_steep = less_u64(abs_f64(x), abs_f64(y));
    var tangent = abs_f64(divide_f64(select(y, x, is_steep), select(x, y, is_steep)));
    tangent = select(select(tangent, one_f64(), equal_long(abs_f64(x), abs_f64(y))), vec2u(), is_zero_f64(y));
    // Two halvings bring the tangent under 0.2, where the series is short. A tiny one is its own angle.
    var scale = one_f64();
    for (var turn = 0; turn < 2 && tangent.y > 0x3f000000u; turn += 1) {
        tangent = divide_f64(tangent, add_f64(one_f64(), sqrt_f64(add_f64(one_f64(), multiply_f64(tangent, tangent)))));
        scale += vec2u(0u, 0x100000u);
    }
    var angle = multiply_f64(multiply_f64(tangent, scale), series(negative_f64(multiply_f64(tangent, tangent)), 19, 1, 12));
    angle = select(angle, vec2u(0x54442d18u, 0x3fe921fbu), equal_long(abs_f64(x), abs_f64(y)) && !is_zero_f64(y));
    let start = select(select(vec2u(), vec2u(0x54442d18u, 0x400921fbu), has_sign(x)), vec2u(0x54442d18u, 0x3ff921fbu), is_steep);
    angle = add_f64(start, select(angle, negative_f64(angle), is_steep != has_sign(x)));
    return select(signed_like(angle, y), nan_f64(), is_nan_f64(x) || is_nan_f64(y));
}
