#include "formats/decoder.h"
#include "operands.h"

struct DequantizeShape {
  long n, k;
  Operand rows;
};

// A thread to each run of the result. Grid: (runs in a row, rows).
template <typename Format, typename T>
kernel void dequantize(WEIGHT_BUFFERS,
                       device const uchar* rows [[buffer(7)]],
                       device T* out [[buffer(8)]],
                       constant DequantizeShape& shape [[buffer(9)]],
                       uint2 position [[thread_position_in_grid]]) {
  const long start = long(position.x) * RUN, row = load_integer(rows, shape.rows, 0, position.y);
  const int count = run_length(start, shape.k);
  Run run = {};
  if (row >= 0 && row < shape.n) run = Format::decode(BOUND_WEIGHTS, row * shape.k + start, count);

  out += position.y * shape.k + start;
  for (int i = 0; i < count; ++i) out[i] = T(run.quads[i / 4][i % 4]);
}
