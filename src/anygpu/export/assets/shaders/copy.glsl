// copy
// `sizes` has the widths of the target and of the source.
precision highp int;
uniform highp usampler2DArray input0;
uniform int sizes[2];
out uvec4 result;

void main() {
  int texel = int(gl_FragCoord.y) * sizes[0] + int(gl_FragCoord.x);
  result = texelFetch(input0, ivec3(texel % sizes[1], texel / sizes[1], 0), 0);
}
