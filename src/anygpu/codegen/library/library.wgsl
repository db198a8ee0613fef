// Functions that generated shaders call. A shader carries only those that it uses.
// WGSL promises little about NaN, infinity and the accuracy of its built-ins, so these make up for it.

// Browsers refuse a constant infinity, but not one that passes through a function.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

// The same number, which a compiler cannot see. So it can neither regroup nor cancel the steps on either side.
fn fence(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) + opaque_zero);
}

// Some drivers subtract from zero, which loses the sign of a zero.
fn negative(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u);
}

fn signum(x: f32) -> f32 {
    return select(f32(x > 0.0) - f32(x < 0.0), x, is_nan(x));
}

// A compiler may take `x != x` to be false.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn is_infinite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) == 0x7f800000u;
}

fn maximum(a: f32, b: f32) -> f32 {
    return select(select(max(a, b), b, is_nan(b)), a, is_nan(a));
}

fn minimum(a: f32, b: f32) -> f32 {
    return select(select(min(a, b), b, is_nan(b)), a, is_nan(a));
}

fn maximum4(a: vec4f, b: vec4f) -> vec4f {
    return vec4f(maximum(a.x, b.x), maximum(a.y, b.y), maximum(a.z, b.z), maximum(a.w, b.w));
}

fn minimum4(a: vec4f, b: vec4f) -> vec4f {
    return vec4f(minimum(a.x, b.x), minimum(a.y, b.y), minimum(a.z, b.z), minimum(a.w, b.w));
}

// An integer that sorts as the float does, with NaN above infinity and both zeros equal.
fn sort_key(x: f32) -> i32 {
    let bits = bitcast<i32>(x);
    let size = bits & 0x7fffffff;
    return select(select(size, -size, bits < 0), 0x7fffffff, size > 0x7f800000);
}

// To the nearest float16, ties to even. The built-ins may truncate, and leave overflow undefined.
fn round_to_half(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    var rounded = (size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u;
    rounded = select(rounded, 0x7f800000u, rounded >= 0x47800000u);
    rounded = select(rounded, bitcast<u32>(round(abs(x) * 16777216.0) * 5.9604644775390625e-8), size < 0x38800000u);
    return bitcast<f32>(select(rounded | (bits & 0x80000000u), bits, size > 0x7f800000u));
}

fn floor_divide(a: i32, b: i32) -> i32 {
    return select(a, a - b + 1, a < 0) / b;
}

fn floor_remainder(a: i32, b: i32) -> i32 {
    return a - floor_divide(a, b) * b;
}

// As in NumPy, dividing an integer by zero gives zero, and so does its remainder. OpenGL defines neither.
fn divide_u32(a: u32, b: u32) -> u32 {
    return select(a / max(b, 1u), 0u, b == 0u);
}

// Nor does it define division of negative numbers.
fn divide_i32(a: i32, b: i32) -> i32 {
    let size = i32(divide_u32(u32(abs(a)), u32(abs(b))));
    return select(size, 0 - size, (a ^ b) < 0);
}

fn floor_divide_i32(a: i32, b: i32) -> i32 {
    return divide_i32(a, b) - i32(fmod_i32(a, b) != 0 && (a ^ b) < 0);
}

fn floor_divide_u32(a: u32, b: u32) -> u32 {
    return divide_u32(a, b);
}

fn fmod_i32(a: i32, b: i32) -> i32 {
    return select(a - divide_i32(a, b) * b, 0, b == 0);
}

fn fmod_u32(a: u32, b: u32) -> u32 {
    return a % max(b, 1u);
}

fn mod_i32(a: i32, b: i32) -> i32 {
    let rest = fmod_i32(a, b);
    return select(rest, rest + b, rest != 0 && (rest < 0) != (b < 0));
}

fn mod_u32(a: u32, b: u32) -> u32 {
    return fmod_u32(a, b);
}

// Long division on the mantissas, which is exact where `a - b * trunc(a / b)` is not.
fn fmod_f32(a: f32, b: f32) -> f32 {
    let x = bitcast<u32>(a) & 0x7fffffffu;
    let y = bitcast<u32>(b) & 0x7fffffffu;
    if (y < 0x800000u || x >= 0x7f800000u || y > 0x7f800000u) {
        return from_bits(0x7fc00000u);
    }
    if (x < y) {
        return a;
    }
    let divisor = (y & 0x7fffffu) | 0x800000u;
    var rest = ((x & 0x7fffffu) | 0x800000u) % divisor;
    for (var shift = i32(x >> 23u) - i32(y >> 23u); shift > 0; shift -= 8) {
        rest = (rest << u32(min(shift, 8))) % divisor;
    }
    let size = fence(f32(rest) * 1.1920928955078125e-7) * bitcast<f32>(y & 0x7f800000u);
    return bitcast<f32>(bitcast<u32>(size) | (bitcast<u32>(a) & 0x80000000u));
}

fn mod_f32(a: f32, b: f32) -> f32 {
    let rest = fmod_f32(a, b);
    let size = select(rest, rest + b, rest != 0.0 && (rest < 0.0) != (b < 0.0));
    return bitcast<f32>((bitcast<u32>(size) & 0x7fffffffu) | (bitcast<u32>(b) & 0x80000000u));
}

fn shift_left_i32(a: i32, bits: u32) -> i32 {
    return select(a << (bits & 31u), 0, bits > 31u);
}

fn shift_left_u32(a: u32, bits: u32) -> u32 {
    return select(a << (bits & 31u), 0u, bits > 31u);
}

fn shift_right_i32(a: i32, bits: u32) -> i32 {
    return a >> min(bits, 31u);
}

fn shift_right_u32(a: u32, bits: u32) -> u32 {
    return select(a >> (bits & 31u), 0u, bits > 31u);
}

fn power_u32(base: u32, exponent: u32) -> u32 {
    var result = 1u;
    var square = base;
    for (var rest = exponent; rest > 0u; rest >>= 1u) {
        result *= select(1u, square, (rest & 1u) == 1u);
        square *= square;
    }
    return result;
}

fn power_i32(base: i32, exponent: i32) -> i32 {
    return select(i32(power_u32(u32(base), u32(abs(exponent)))), 0, exponent < 0 && abs(base) != 1);
}

// Small whole exponents multiply, so that results such as 3^2 are exact.
fn power_f32(base: f32, exponent: f32) -> f32 {
    let whole = exponent == floor(exponent) && !is_nan(exponent);
    if (whole && abs(exponent) < 64.0) {
        var result = 1.0;
        var square = base;
        for (var rest = u32(abs(exponent)); rest > 0u; rest >>= 1u) {
            result *= select(1.0, square, (rest & 1u) == 1u);
            square *= square;
        }
        return select(result, 1.0 / result, exponent < 0.0);
    }
    var size = select(exp(exponent * logarithm(abs(base))), 1.0, abs(base) == 1.0 && !is_nan(base));
    size = select(size, select(0.0, from_bits(0x7f800000u), exponent < 0.0), base == 0.0 && !is_nan(base));
    size = select(size, exponent, is_nan(exponent) && base != 1.0);
    let signed_size = select(size, -size, whole && abs(exponent) < 16777216.0 && (i32(exponent) & 1) == 1);
    return select(size, select(from_bits(0x7fc00000u), signed_size, whole || is_infinite(base)), base < 0.0);
}

// log(1 + x) for small x, from the series of atanh.
fn log_near_one(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let q = s * s;
    return 2.0 * s * (1.0 + q * (1.0 / 3.0 + q * (1.0 / 5.0 + q * (1.0 / 7.0 + q * (1.0 / 9.0)))));
}

fn logarithm(x: f32) -> f32 {
    return select(select(log(x), log_near_one(x - 1.0), abs(x - 1.0) < 0.3), x, is_nan(x));
}

// Exact for powers of two.
fn binary_logarithm(x: f32) -> f32 {
    let bits = bitcast<i32>(x);
    let power = select(0, (bits - 0x3f3504f3) >> 23u, bits >= 0x800000 && bits < 0x7f800000);
    return f32(power) + logarithm(bitcast<f32>(bits - (power << 23u))) * 1.4426950408889634;
}

fn log1p(x: f32) -> f32 {
    return select(select(log(1.0 + x), log_near_one(x), abs(x) < 0.3), x, is_nan(x));
}

fn split_term(gap: vec4f) -> vec4f {
    // Log-softmax totals exp(gap), where a 1 would swallow the small terms. So a negative total stands for
    // 1 + its magnitude, and a 1 alone is a negative number too small to matter.
    return select(exp(gap), vec4f(-0x1p-120f), gap == vec4f());
}

fn split_add(a: vec4f, b: vec4f) -> vec4f {
    let rest = abs(a) + abs(b) + select(vec4f(), vec4f(1.0), max(a, b) < vec4f());
    return select(rest, -rest, min(a, b) < vec4f());
}

fn split_scale(total: vec4f, gap: vec4f) -> vec4f {
    return select(select(total, 1.0 - total, total < vec4f()) * exp(gap), total, gap == vec4f());
}

fn split_log(total: vec4f) -> vec4f {
    let rest = -total - 0x1p-120f;
    return select(log(total), vec4f(log1p(rest.x), log1p(rest.y), log1p(rest.z), log1p(rest.w)), total < vec4f());
}

fn expm1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    return select(exp(x) - 1.0, x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail)), abs(x) < 0.35);
}

fn safe_tanh(x: f32) -> f32 {
    let e = expm1(-2.0 * min(abs(x), 20.0));
    return select(-sign(x) * e / (2.0 + e), x, is_nan(x));
}

fn sigmoid(x: f32) -> f32 {
    let e = exp(-abs(x));
    return select(1.0, e, x < 0.0) / (1.0 + e);
}

fn arcsinh(x: f32) -> f32 {
    let a = abs(x);
    return sign(x) * select(log1p(a + a * a / (1.0 + sqrt(1.0 + a * a))), log(a) + 0.6931471805599453, a > 1e9);
}

fn arccosh(x: f32) -> f32 {
    let t = fence(x - 1.0);
    let result = select(log1p(t + sqrt(t * (t + 2.0))), log(x) + 0.6931471805599453, x > 1e9);
    return select(result, from_bits(0x7fc00000u), x < 1.0);
}

// sin(x + turns * pi / 2). The angle is reduced by pi / 2 in parts short enough to multiply exactly.
fn quarter_sine(x: f32, turns: i32) -> f32 {
    let n = round(x * 0.6366197723675814);
    let r = fma(n, -7.54978995489e-8, fence(fma(n, -4.837512969970703e-4, fence(fma(n, -1.5703125, x)))));
    let q = r * r;
    let s = r + r * q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q * (1.0 / 362880.0))));
    let c = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0))));
    let quadrant = i32(n) + turns;
    let size = select(s, c, (quadrant & 1) == 1);
    return select(size, -size, (quadrant & 2) == 2);
}

// For large angles that reduction fails, so the mantissa is multiplied by the bits of 1 / (2 pi) that matter.
fn within_one_turn(x: f32) -> f32 {
    let bits = bitcast<u32>(x) & 0x7fffffffu;
    var table = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let start = (bits >> 23u) - 118u;
    let word = start >> 5u;
    let shift = start & 31u;
    let upper = (table[word] << shift) | ((table[word + 1u] >> 1u) >> (31u - shift));
    let lower = (table[word + 1u] << shift) | ((table[word + 2u] >> 1u) >> (31u - shift));
    let mantissa = (bits & 0x7fffffu) | 0x800000u;
    let turn = mantissa * upper + u32(f32(mantissa) * f32(lower) * 2.3283064365386963e-10);
    return select(sign(x) * f32(bitcast<i32>(turn)) * 1.4629180792671596e-9, from_bits(0x7fc00000u), bits >= 0x7f800000u);
}

fn sine(x: f32) -> f32 {
    if (abs(x) > 8192.0) {
        return quarter_sine(within_one_turn(x), 0);
    }
    return quarter_sine(x, 0);
}

fn cosine(x: f32) -> f32 {
    if (abs(x) > 8192.0) {
        return quarter_sine(within_one_turn(x), 1);
    }
    return quarter_sine(x, 1);
}

fn arctan2(y: f32, x: f32) -> f32 {
    let larger = max(abs(x), abs(y));
    let ratio = select(select(min(abs(x), abs(y)) / larger, 1.0, abs(x) == abs(y)), 0.0, larger == 0.0);
    // Two halvings bring the tangent under 0.2, where the series is short.
    let half = ratio / (1.0 + sqrt(1.0 + ratio * ratio));
    let t = half / (1.0 + sqrt(1.0 + half * half));
    let q = t * t;
    var angle = 4.0 * t * (1.0 + q * (-1.0 / 3.0 + q * (1.0 / 5.0 + q * (-1.0 / 7.0 + q * (1.0 / 9.0)))));
    angle = select(angle, 1.5707963267948966 - angle, abs(y) > abs(x));
    angle = select(angle, 3.141592653589793 - angle, bitcast<i32>(x) < 0);
    return select(select(angle, -angle, bitcast<i32>(y) < 0), x + y, is_nan(x) || is_nan(y));
}

// 1 - erf(a) for a >= 0, within 1.5e-7 (Abramowitz and Stegun, 7.1.26).
fn erf_tail(a: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * a);
    return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) * exp(-a * a);
}

fn erf(x: f32) -> f32 {
    let q = x * x;
    let series = 1.1283791670955126 * x * (1.0 + q * (-1.0 / 3.0 + q * (0.1 + q * (-1.0 / 42.0 + q * (1.0 / 216.0)))));
    return select(select(sign(x) * (1.0 - erf_tail(abs(x))), series, q < 0.16), x, is_nan(x));
}

fn gelu(x: f32) -> f32 {
    let tail = 0.5 * erf_tail(abs(x) * 0.7071067811865476);
    return x * select(1.0 - tail, tail, x < 0.0);
}

// A negative index counts from the end. One out of range is reported to the host.
fn checked(index: i32, size: i32, check: i32) -> i32 {
    if (index < -size || index >= size) {
        status[${in_status}(2 * check)] = 1;
        status[${in_status}(2 * check + 1)] = index;
        return 0;
    }
    return select(index, index + size, index < 0);
}

// An index for `checked`. One that does not fit is out of range of any axis, and stays so.
fn saturated_index(index: vec2u, is_signed: bool) -> i32 {
    let is_negative = is_signed && has_sign(index);
    let size = negated_if(index, is_negative);
    let near = i32(select(min(size.x, 0x7fffffffu), 0x7fffffffu, size.y != 0u));
    return select(near, -near, is_negative);
}

// A finite float64 beyond float32's range is reported to the host.
fn bounded(x: vec2u, check: i32) -> vec2u {
    if (is_finite_f64(x) && is_infinite(f32_of_f64(x))) {
        status[${in_status}(2 * check)] = 1;
    }
    return x;
}

// What float64 keeps of `residue`, a tiny addition to `value` in units of 2^-52.
fn kept_by_float64(residue: f32, value: f32) -> f32 {
    // Just under a power of two, the spacing is half as wide.
    let bits = bitcast<u32>(max(abs(value), 1e-6)) - u32(residue * value < 0.0);
    let exponent = bits & 0x7f800000u;
    return round(residue * bitcast<f32>(0x7f000000u - exponent)) * bitcast<f32>(exponent);
}

// (a - pivot_a) cos - (b - pivot_b) sin + pivot_a, rounded as it is in float64 with halves going up.
// The other arguments are (coarse, fine, residue). Coarse parts multiply exactly, and residues decide ties.
fn turned(a: f32, b: f32, pivot_a: vec3f, pivot_b: vec3f, c: vec3f, s: vec3f) -> f32 {
    let arm = vec2f(fence(a - pivot_a.x), fence(b - pivot_b.x));
    let whole = arm - vec2f(pivot_a.y, pivot_b.y);
    let coarse = fence(arm.x * c.x - arm.y * s.x + pivot_a.x);
    let fine = fence(whole.x * c.y - whole.y * s.y + (pivot_a.y * fence(1.0 - c.x) + pivot_b.y * s.x));
    let tie = fence(floor(coarse + fine) + 0.5);
    var excess = fence(coarse - tie) + fine;
    if (abs(excess) < 2e-7) {
        let factors = vec2f(c.x + c.y, s.x + s.y);
        let arm_residue = vec2f(kept_by_float64(-pivot_a.z, whole.x), kept_by_float64(-pivot_b.z, whole.y));
        let exact = whole * vec2f(c.z, s.z) + arm_residue * factors;
        let products = kept_by_float64(exact.x, whole.x * factors.x) - kept_by_float64(exact.y, whole.y * factors.y);
        var residue = kept_by_float64(products, tie - pivot_a.x - pivot_a.y) + pivot_a.z;
        residue -= 65536.0 * round(residue / 65536.0);
        // More than rounding can explain means that this was only near a tie.
        if (abs(residue) <= 8.0 * (abs(whole.x) + abs(whole.y) + abs(tie))) {
            excess = kept_by_float64(residue, tie);
        }
    }
    return tie + select(-0.5, 0.5, excess >= 0.0);
}
