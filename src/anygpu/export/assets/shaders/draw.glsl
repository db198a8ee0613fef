// draw
#include "folded.glsl"
// `sizes` goes on with the settings that draw.wgsl names.
out vec4 result;

float level(int pixel, int channel) {
  uint word = wordAt(sizes[6] + pixel * sizes[7] + channel * sizes[8]);
  if (sizes[10] == 0 && (word & 0x7fffffffu) > 0x7f800000u) return 0.0;
  float value = sizes[10] == 0 ? uintBitsToFloat(word) : sizes[10] == 1 ? float(int(word)) : float(word);
  float black = intBitsToFloat(sizes[12]), white = intBitsToFloat(sizes[13]);
  return clamp((value - black) / (white - black), 0.0, 1.0);
}

void main() {
  int pixel = (sizes[5] - 1 - int(gl_FragCoord.y)) * sizes[4] + int(gl_FragCoord.x);
  float first = level(pixel, 0);
  if (sizes[9] == 1) {
    result = vec4(vec3(first), sizes[11] == 1 ? first : 1.0);
  } else {
    result = vec4(first, level(pixel, 1), level(pixel, 2), 1) * (sizes[9] == 4 ? level(pixel, 3) : 1.0);
  }
}
