#include "formats/decoder.h"
#include "operands.h"

struct DequantizeShape {
  long out_type, rows_of_w;
  Operand indices;
};

// A thread to each run of the result. Grid: (runs in a row, rows).
template <typename Run>
kernel void dequantize(WEIGHT_BUFFERS,
                       device const uchar* indices [[buffer(7)]],
                       device uchar* out [[buffer(8)]],
                       constant DequantizeShape& shape [[buffer(9)]],
                       uint2 position [[thread_position_in_grid]]) {
  const Weights w = BOUND_WEIGHTS;
  const long start = long(position.x) * RUN, row = load_integer(indices, shape.indices, 0, position.y);
  const bool exists = row >= 0 && row < shape.rows_of_w;

  Run run = {};
  if (exists) run = Run::of(w, Run::span_at(w, row, start - start % SPAN), uint(start % SPAN));
  UNROLL for (uint quad = 0; quad < QUADS; ++quad) {
    float4 weights = 0.0f;
    if (exists) weights = run.exact_quad(Run::Format::codebook(w), quad);
    const long column = start + 4 * quad, at = position.y * w.k + column;
    if (Run::RAGGED) {
      for (uint i = 0; i < 4 && column + i < w.k; ++i) store_float(out, shape.out_type, at + i, weights[i]);
    } else {
      store_float4(out, shape.out_type, at / 4, weights);
    }
  }
}
