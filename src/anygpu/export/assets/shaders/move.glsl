// move
#include "folded.glsl"
// `sizes` goes on with the target's width and columns, and with 1 or 2 to widen signed or unsigned integers.
out uvec4 result;

uint moved(int line, int column) {
  if (column >= sizes[5]) return 0u;
  int index = line * sizes[5] + column;
  if (sizes[6] == 0) return wordAt(index);
  uint low = wordAt(index / 2);
  return index % 2 == 0 ? low : sizes[6] == 1 && low >= 0x80000000u ? 0xffffffffu : 0u;
}

void main() {
  int texel = int(gl_FragCoord.y) * sizes[4] + int(gl_FragCoord.x), quads = (sizes[5] + 3) / 4;
  int line = texel / quads, column = texel % quads * 4;
  result = uvec4(moved(line, column), moved(line, column + 1), moved(line, column + 2), moved(line, column + 3));
}
