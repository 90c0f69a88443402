// A residual connection, and the norm that follows it. The results are contiguous.
#include "operands.h"

constant constexpr int ROW_THREADS = 256;

struct RowsShape {
  long dim;
  Operand x, update, weight;
};

// A threadgroup to each row. Grid: (ROW_THREADS, rows).
template <typename T>
kernel void add_rmsnorm(device const T* x [[buffer(0)]],
                        device const T* update [[buffer(1)]],
                        device const uchar* weight [[buffer(2)]],
                        device T* total [[buffer(3)]],
                        device T* normed [[buffer(4)]],
                        constant RowsShape& shape [[buffer(5)]],
                        constant float& eps [[buffer(6)]],
                        constant float& weight_offset [[buffer(7)]],
                        uint2 position [[thread_position_in_grid]]) {
  threadgroup float simd_squares[ROW_THREADS / LANES];
  const long row = position.y;
  total += row * shape.dim;
  normed += row * shape.dim;

  float squares = 0.0f;
  for (long i = position.x; i < shape.dim; i += ROW_THREADS) {
    T sum = x[shape.x.offset(row, i)];
    if (shape.update.type != ABSENT) sum = T(float(sum) + float(update[shape.update.offset(row, i)]));
    total[i] = sum;
    squares = fma(float(sum), float(sum), squares);
  }
  squares = simd_sum(squares);
  if (position.x % LANES == 0) simd_squares[position.x / LANES] = squares;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  squares = 0.0f;
  for (int simd = 0; simd < ROW_THREADS / LANES; ++simd) squares += simd_squares[simd];

  const float inverse_rms = precise::rsqrt(squares / float(shape.dim) + eps);
  // Each thread reads back only the sums that it wrote.
  for (long i = position.x; i < shape.dim; i += ROW_THREADS) {
    normed[i] = T(float(total[i]) * inverse_rms * (weight_offset + load_float(weight, shape.weight, 0, i)));
  }
}
