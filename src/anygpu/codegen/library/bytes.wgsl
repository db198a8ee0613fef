// Bytes, four to a word.

fn pack_bytes(codes: vec4i) -> u32 {
    let low = vec4u(codes) & vec4u(0xffu);
    return low.x | (low.y << 8u) | (low.z << 16u) | (low.w << 24u);
}

// A chain, since the instruction adds as it multiplies.
fn add_dots(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn dynamic_code(x: f32, scale: f32, zero: i32) -> i32 {
    return i32(minimum(maximum(fence(round(divide_f32(x, scale))) + f32(zero), 0.0), 255.0));
}

// The same for four values, whose quotients are at most 256. A product with the scale's inverse is then within 4e-5 of
// the quotient, so only values near a tie need the division. Adding 1.5 * 2^23 rounds faster than `round` does.
fn dynamic_codes(x: vec4f, scale: f32, inverse: f32, zero: i32) -> vec4i {
    let bits = bitcast<vec4u>(fma(x, vec4f(inverse), vec4f(12582912.0))) + opaque_zero;
    let whole = bitcast<vec4u>(bitcast<vec4f>(bits) - 12582912.0) + opaque_zero;
    let errors = abs(fma(x, vec4f(inverse), -bitcast<vec4f>(whole)));
    var codes = clamp(bitcast<vec4i>(bits) + (zero - 0x4b400000), vec4i(0), vec4i(255));
    let is_extreme = bitcast<u32>(scale) - 0x10000000u > 0x60000000u;
    if (is_extreme || max(max(errors.x, errors.y), max(errors.z, errors.w)) > 0.4999) {
        // A loop whose length no compiler knows stays short.
        var rest = x;
        for (var lane = opaque_zero; lane < 4u; lane++) {
            codes = vec4i(codes.yzw, dynamic_code(rest.x, scale, zero));
            rest = rest.yzwx;
        }
    }
    return codes;
}
