// The source is a plan's texture. `sizes` begins with its width, its layers, and its tensor's rows and columns.
precision highp float;
precision highp int;
uniform highp usampler2DArray input0;
uniform int sizes[14];

// By its place in row-major order.
uint wordAt(int index) {
  int layers = sizes[1], rows = sizes[2], columns = sizes[3];
  int column = index % columns, row = index / columns % rows, outer = index / columns / rows;
  int texel = (outer * ((rows + layers - 1) / layers) + row / layers) * ((columns + 3) / 4) + column / 4;
  uvec4 words = texelFetch(input0, ivec3(texel % sizes[0], texel / sizes[0], row % layers), 0);
  int lane = column % 4;
  return lane < 2 ? (lane == 0 ? words.x : words.y) : (lane == 2 ? words.z : words.w);
}
