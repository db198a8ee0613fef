// Bytes, four to a word.

fn pack_bytes(codes: vec4i) -> u32 {
    let low = vec4u(codes) & vec4u(0xffu);
    return low.x | (low.y << 8u) | (low.z << 16u) | (low.w << 24u);
}

fn dynamic_code(x: f32, scale: f32, zero: i32) -> i32 {
    return i32(minimum(maximum(fence(round(divide_f32(x, scale))) + f32(zero), 0.0), 255.0));
}
