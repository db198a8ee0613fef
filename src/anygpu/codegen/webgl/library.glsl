// What WGSL defines and GLSL does not. Where a name is also in library.wgsl, this definition is the one used.

float fence(float x) {
    return uintBitsToFloat(floatBitsToUint(x) + opaque_zero);
}

// The divisor is positive.
int floor_divide(int a, int b) {
    int flip = a >> 31;
    return int(uint(a ^ flip) / uint(b)) ^ flip;
}

// The exponent of the float that is nearest, once no rounding can carry into it.
uint countLeadingZeros(uint x) {
    return min(158u - (floatBitsToUint(float(x & ~(x >> 1))) >> 23), 32u);
}

uint extractBits(uint word, uint start, uint count) {
    return (word << (32u - start - count)) >> (32u - count);
}

int extractBits(int word, uint start, uint count) {
    return (word << (32u - start - count)) >> (32u - count);
}

// Conversions saturate, as in WGSL.
int truncate_i32(float x) {
    return x >= 2147483648.0 ? 2147483647 : int(max(x, -2147483648.0));
}

uint truncate_u32(float x) {
    return x >= 4294967296.0 ? 4294967295u : uint(max(x, 0.0));
}

// SwiftShader's exp makes infinity of NaN, and its log gives finite numbers outside its domain.
float exp_of_any(float x) {
    float power = exp(x);
    return is_nan(x) ? x : power;
}

float log_of_any(float x) {
    uint bits = floatBitsToUint(x);
    uint special = bits << 1 == 0u ? 0xff800000u : bits == 0x7f800000u ? bits : 0x7fc00000u;
    return bits - 1u < 0x7f7fffffu ? log(x) : uintBitsToFloat(special);
}

// `?:` is a branch, and some compilers take minutes over the hundreds that 64-bit arithmetic would have.
uvec2 select_words(uvec2 no, uvec2 yes, bool condition) {
    return no ^ ((no ^ yes) & (0u - uint(condition)));
}
