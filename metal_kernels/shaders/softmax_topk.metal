// Mixture-of-experts routing. A SIMD group takes a row, and lane l holds experts l, l + 32 and so on.
#include "common.h"

constant constexpr int MAX_EXPERTS = 1024;
constant constexpr int NOT_CHOSEN = -1;

struct RouterShape {
  long experts, k, prefer_last, renormalize;
  long row_stride, expert_stride;
};

// A conversion from bfloat may flush subnormals, and the ranking must see them.
inline float widen(bfloat x) { return as_type<float>(uint(as_type<ushort>(x)) << 16); }
inline float widen(half x) { return float(x); }
inline float widen(float x) { return x; }

// Integers in the order NaN > +Inf > finite > -Inf, with -0 = +0. All are above INT_MIN.
inline int rank_of(float x) {
  const int magnitude = int(magnitude_bits(x));
  if (is_nan(x)) return INT_MAX;
  return as_type<int>(x) < 0 ? -magnitude : magnitude;
}

// One lane's experts: the place of each among the chosen, and the weight of those that have one.
struct Choice {
  int count;
  short places[MAX_EXPERTS / LANES];
  float weights[MAX_EXPERTS / LANES];
};

template <typename T>
inline Choice choose(device const T* row, constant RouterShape& shape, int lane) {
  Choice choice;
  float logits[MAX_EXPERTS / LANES];
  choice.count = (int(shape.experts) - lane + LANES - 1) / LANES;
  for (int i = 0; i < choice.count; ++i) {
    logits[i] = widen(row[(i * LANES + lane) * shape.expert_stride]);
    choice.places[i] = NOT_CHOSEN;
  }

  // Among equal ranks the largest `direction * expert` wins.
  const int direction = shape.prefer_last ? 1 : -1;
  float largest = 0.0f;
  for (int place = 0; place < shape.k; ++place) {
    int best_rank = INT_MIN, best = 0;
    for (int i = 0; i < choice.count; ++i) {
      const int candidate = rank_of(logits[i]);
      if (choice.places[i] == NOT_CHOSEN && (candidate > best_rank || (candidate == best_rank && shape.prefer_last))) {
        best_rank = candidate;
        best = i;
      }
    }
    const int top_rank = simd_max(best_rank);
    const int winner = direction * simd_max(best_rank == top_rank ? direction * (best * LANES + lane) : INT_MIN);
    if (winner % LANES == lane) choice.places[best] = short(place);
    if (place == 0) largest = simd_shuffle(lane < shape.experts ? logits[best] : 0.0f, ushort(winner % LANES));
  }

  float sum = 0.0f;
  for (int i = 0; i < choice.count; ++i) {
    const bool counts = choice.places[i] != NOT_CHOSEN || !shape.renormalize;
    choice.weights[i] = counts ? precise::exp(logits[i] - largest) : 0.0f;
    sum += choice.weights[i];
  }
  sum = simd_sum(sum);
  for (int i = 0; i < choice.count; ++i) choice.weights[i] = is_finite(largest) ? choice.weights[i] / sum : NAN;
  return choice;
}

// Grid: (32, rows).
template <typename T>
kernel void softmax_topk(device const T* logits [[buffer(0)]],
                         constant RouterShape& shape [[buffer(1)]],
                         device float* weights [[buffer(2)]],
                         device int* indices [[buffer(3)]],
                         uint2 position [[thread_position_in_grid]]) {
  const int lane = int(position.x);
  const Choice choice = choose(logits + position.y * shape.row_stride, shape, lane);
  for (int i = 0; i < choice.count; ++i) {
    if (choice.places[i] == NOT_CHOSEN) continue;
    weights[position.y * shape.k + choice.places[i]] = choice.weights[i];
    indices[position.y * shape.k + choice.places[i]] = i * LANES + lane;
  }
}

// A lane writes only the elements that it has read, so `out` may be `logits`. Grid: (32, rows).
template <typename T>
kernel void softmax_topk_dense(device const T* logits [[buffer(0)]],
                               constant RouterShape& shape [[buffer(1)]],
                               device T* out [[buffer(2)]],
                               constant long* out_strides [[buffer(3)]],
                               uint2 position [[thread_position_in_grid]]) {
  const int lane = int(position.x);
  const Choice choice = choose(logits + position.y * shape.row_stride, shape, lane);
  for (int i = 0; i < choice.count; ++i) {
    const float weight = choice.places[i] == NOT_CHOSEN ? 0.0f : choice.weights[i];
    out[position.y * out_strides[0] + (i * LANES + lane) * out_strides[1]] = T(weight);
  }
}
