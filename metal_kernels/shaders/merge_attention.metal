// Joins attention over disjoint sets of keys. One buffer holds all partials' outs, then their max_logits, and then
// their exp_sums.
#include "online_softmax.h"
#include "operands.h"

struct MergeShape {
  long partials, rows, v_dim, out_type, wants_statistics;
};

// A thread to each channel, and one to a row that has none. Grid: (channels, rows).
kernel void merge_attention(device const float* outs [[buffer(0)]],
                            device uchar* merged_out [[buffer(1)]],
                            device float* merged_max_logit [[buffer(2)]],
                            device float* merged_exp_sum [[buffer(3)]],
                            constant MergeShape& shape [[buffer(4)]],
                            uint2 position [[thread_position_in_grid]]) {
  const long channel = position.x, row = position.y, end = shape.partials * shape.rows;
  device const float* max_logits = outs + end * shape.v_dim;
  device const float* exp_sums = max_logits + end;
  float max_logit = -INFINITY, exp_sum = 0.0f;
  for (long i = row; i < end; i += shape.rows) max_logit = precise::fmax(max_logit, max_logits[i]);
  for (long i = row; i < end; i += shape.rows) exp_sum += exp_sums[i] * relative_weight(max_logits[i], max_logit);
  if (channel == 0 && shape.wants_statistics) {
    merged_max_logit[row] = max_logit;
    merged_exp_sum[row] = exp_sum;
  }
  if (channel >= shape.v_dim) return;

  // Dividing the weights, not the sum, leaves a lone partial exactly as it is.
  float sum = 0.0f;
  for (long i = row; i < end; i += shape.rows) {
    const float share = normalised(exp_sums[i] * relative_weight(max_logits[i], max_logit), exp_sum);
    sum = fma(share, outs[i * shape.v_dim + channel], sum);
  }
  store_float(merged_out, shape.out_type, row * shape.v_dim + channel, sum);
}
