// picture
// As picture.wgsl. `sizes` has its settings, then the target's width and the words in a row of the input.
precision highp float;
precision highp int;
uniform highp sampler2D input0;
uniform int sizes[18];
out uvec4 result;

vec4 resampled(ivec2 at) {
  vec2 full = vec2(textureSize(input0, 0)), size = vec2(sizes[8], sizes[9]);
  vec2 stride = mix(full / size, vec2(1), equal(full, size));
  if (sizes[15] == 1) stride = vec2(min(stride.x, stride.y));
  vec2 centre = full / 2.0 + (vec2(at) + 0.5 - size / 2.0) * stride, reach = max(stride, 1.0);
  ivec2 first = ivec2(max(centre - reach + 0.5, 0.0)), end = ivec2(min(centre + reach + 0.5, full));
  vec4 sum = vec4(0);
  float total = 0.0;
  for (int y = first.y; y < end.y; y++) {
    for (int x = first.x; x < end.x; x++) {
      vec2 near = max(1.0 - abs(vec2(x, y) + 0.5 - centre) / reach, 0.0);
      vec4 texel = texelFetch(input0, ivec2(x, y), 0);
      sum += near.x * near.y * max(texel.a, 1e-20) * vec4(texel.rgb, 1);
      total += near.x * near.y;
    }
  }
  float alpha = sum.a / total;
  return vec4(sizes[10] == 4 ? sum.rgb / sum.a : sum.rgb / total + (1.0 - alpha), alpha);
}

float element(int index) {
  int width = sizes[8], channels = sizes[10], area = width * sizes[9];
  bool planar = sizes[11] == 1;
  int channel = (planar ? index / area : index) % channels, pixel = (planar ? index : index / channels) % area;
  vec4 colour = clamp(resampled(ivec2(pixel % width, pixel / width)), 0.0, 1.0);
  if (channels == 1) colour.r = dot(colour.rgb, vec3(0.299, 0.587, 0.114)); else if (sizes[12] == 1) colour = colour.bgra;
  return colour[channel] * intBitsToFloat(sizes[channel]) + intBitsToFloat(sizes[4 + channel]);
}

uint word(int index) {
  int kind = sizes[13];
  bool isHigh = kind > 3 && index % 2 == 1;
  float value = element(kind > 3 ? index / 2 : index), low = kind == 3 ? -128.0 : 0.0;
  uint bits = floatBitsToUint(value);
  if (kind == 0) return bits;
  if (kind == 4) return value == 0.0 ? 0u : isHigh ? (bits & 0x80000000u) | (((bits & 0x7fffffffu) >> 3) + 0x38000000u) : bits << 29;
  int whole = int(roundEven(kind == 2 || kind == 3 ? clamp(value, low, low + 255.0) : value));
  return uint(isHigh ? whole >> 31 : whole);
}

void main() {
  int texel = int(gl_FragCoord.y) * sizes[16] + int(gl_FragCoord.x), across = (sizes[17] + 3) / 4;
  int first = texel / across * sizes[17] + texel % across * 4;
  result = uvec4(word(first), word(first + 1), word(first + 2), word(first + 3));
}
