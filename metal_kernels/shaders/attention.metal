// Flash attention. Both kernels write `out` [batch, q_len, heads, v_dim], already divided by `exp_sums`, with
// `max_logits` and `exp_sums` [batch, q_len, heads]. No key outside a query's range affects it, whatever it holds.
#include "online_softmax.h"
#include "operands.h"
#include "tiles.h"

constant constexpr int MAX_HEAD_SIZE = 512;

struct AttentionShape {
  long q_len, kv_len, heads, heads_per_kv_head, dim, v_dim;
  long q_type;
  Strides4 q, k, v;
  Operand first, last;
};

struct LogitNumbers {
  float scale, soft_cap;
};

#define ATTENTION_BUFFERS                       \
  device const uchar* q [[buffer(0)]],          \
  device const KV* k [[buffer(1)]],             \
  device const KV* v [[buffer(2)]],             \
  device const uchar* first [[buffer(3)]],      \
  device const uchar* last [[buffer(4)]],       \
  device Out* out [[buffer(5)]],                \
  device float* max_logits [[buffer(6)]],       \
  device float* exp_sums [[buffer(7)]],         \
  constant AttentionShape& shape [[buffer(8)]], \
  constant LogitNumbers& numbers [[buffer(9)]]

// The keys from `begin` up to `end`, which is not one of them. The checks keep kv_len well within an int.
struct KeyRange {
  int begin, end;

  bool holds(int key) const thread { return key >= begin && key < end; }
};

inline KeyRange key_range(device const uchar* first, device const uchar* last, constant AttentionShape& shape,
                          long batch, long query) {
  return {int(min(max(load_integer(first, shape.first, batch, query), 0L), shape.kv_len)),
          int(min(max(load_integer(last, shape.last, batch, query), -1L), shape.kv_len - 1) + 1)};
}

inline float logit_of(float product, constant LogitNumbers& numbers) {
  const float logit = numbers.scale * product;
  return numbers.soft_cap > 0.0f ? numbers.soft_cap * precise::tanh(logit / numbers.soft_cap) : logit;
}

constant constexpr int MAX_SPLITS = 8;
constant constexpr int KEYS_PER_STEP = 4;

// For decoding. A threadgroup takes one head of one query. Its SIMD groups split the keys, and their lanes the
// channels. Grid in groups: (heads, q_len, batch).
template <typename KV, typename Out>
kernel void attention_vector(ATTENTION_BUFFERS,
                             uint3 group [[threadgroup_position_in_grid]],
                             uint lane [[thread_index_in_simdgroup]],
                             uint split [[simdgroup_index_in_threadgroup]],
                             uint splits [[simdgroups_per_threadgroup]]) {
  threadgroup float split_sums[MAX_SPLITS][MAX_HEAD_SIZE];
  threadgroup float split_max_logits[MAX_SPLITS], split_exp_sums[MAX_SPLITS];

  const long head = group.x, query = group.y, batch = group.z, kv_head = head / shape.heads_per_kv_head;
  const uint dim = uint(shape.dim), v_dim = uint(shape.v_dim);
  const KeyRange range = key_range(first, last, shape, batch, query);
  k += shape.k.of(batch, 0, kv_head);
  v += shape.v.of(batch, 0, kv_head);

  float queried[MAX_HEAD_SIZE / LANES], sums[MAX_HEAD_SIZE / LANES] = {};
  for (uint c = lane; c < dim; c += LANES) {
    queried[c / LANES] = load_float(q, shape.q_type, shape.q.of(batch, query, head) + c * shape.q.channel);
  }

  float max_logit = -INFINITY, exp_sum = 0.0f;
  for (long start = long(range.begin) + split * KEYS_PER_STEP; start < range.end; start += splits * KEYS_PER_STEP) {
    const int keys = int(min(range.end - start, long(KEYS_PER_STEP)));
    float4 products = 0.0f;
    for (int j = 0; j < keys; ++j) {
      device const KV* key = k + (start + j) * shape.k.position;
      for (uint c = lane; c < dim; c += LANES) {
        products[j] = fma(queried[c / LANES], float(key[c * shape.k.channel]), products[j]);
      }
    }
    products = simd_sum(products);

    for (int j = 0; j < keys; ++j) {
      const float logit = logit_of(products[j], numbers), new_max = fmax(max_logit, logit);
      const float kept = relative_weight(max_logit, new_max), weight = relative_weight(logit, new_max);
      device const KV* value = v + (start + j) * shape.v.position;
      for (uint c = lane; c < v_dim; c += LANES) {
        sums[c / LANES] = fma(weight, float(value[c * shape.v.channel]), kept * sums[c / LANES]);
      }
      exp_sum = fma(kept, exp_sum, weight);
      max_logit = new_max;
    }
  }

  for (uint c = lane; c < v_dim; c += LANES) split_sums[split][c] = sums[c / LANES];
  if (lane == 0) {
    split_max_logits[split] = max_logit;
    split_exp_sums[split] = exp_sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float shares[MAX_SPLITS];
  for (uint s = 0; s < splits; ++s) max_logit = fmax(max_logit, split_max_logits[s]);
  exp_sum = 0.0f;
  for (uint s = 0; s < splits; ++s) {
    shares[s] = relative_weight(split_max_logits[s], max_logit);
    exp_sum = fma(shares[s], split_exp_sums[s], exp_sum);
  }
  const long row = (batch * shape.q_len + query) * shape.heads + head;
  for (uint c = split * LANES + lane; c < v_dim; c += splits * LANES) {
    float sum = 0.0f;
    for (uint s = 0; s < splits; ++s) sum = fma(shares[s], split_sums[s][c], sum);
    out[row * v_dim + c] = Out(normalised(sum, exp_sum));
  }
  if (split == 0 && lane == 0) {
    max_logits[row] = max_logit;
    exp_sums[row] = exp_sum;
  }
}

// Over the four threads that share a row of a tile.
inline float row_max(float x) {
  x = fmax(x, simd_shuffle_xor(x, 1));
  return fmax(x, simd_shuffle_xor(x, 2));
}

inline float row_sum(float x) {
  x += simd_shuffle_xor(x, 1);
  return x + simd_shuffle_xor(x, 2);
}

// One element of weights * values over a query's own keys. In the matrix product, a NaN or an Inf in another key's
// value meets a weight of 0 and gives NaN.
inline float masked_sum(threadgroup const float* weights, threadgroup const float* values, KeyRange range, int start) {
  float sum = 0.0f;
  for (int j = 0; j < TILE; ++j) {
    if (range.holds(start + j)) sum = fma(weights[j], values[j * TILE], sum);
  }
  return sum;
}

constant constexpr int SLAB = 128;  // as many output channels as a threadgroup's registers hold

// For prefill. A threadgroup takes a tile of rows, each a query and one of the heads that share a KV head, and a slab
// of the output's channels. Grid in groups: (slabs * tiles of rows, KV heads, batch).
template <typename KV, typename Out>
kernel void attention_tiled(ATTENTION_BUFFERS,
                            constant long& slabs [[buffer(10)]],
                            uint3 group [[threadgroup_position_in_grid]],
                            uint index [[thread_index_in_threadgroup]],
                            uint simd [[simdgroup_index_in_threadgroup]]) {
  // `left` holds queries and then their weights, `right` keys and then values.
  threadgroup float left[TILE * TILE], right[TILE * TILE], result[TILE * TILE];
  threadgroup int begins[TILE_THREADS / LANES], ends[TILE_THREADS / LANES];

  const long tile = group.x / slabs, slab_start = (group.x - tile * slabs) * SLAB, kv_head = group.y, batch = group.z;
  const int tile_row = int(index / 4), strip_start = int(index & 3) * STRIP;
  const uint strip = index * STRIP, stripe = simd * 8 * TILE;  // this thread's part of a tile, and its SIMD group's
  const long row = tile * TILE + tile_row, query = row / shape.heads_per_kv_head;
  const long head = row + (kv_head - query) * shape.heads_per_kv_head;
  const bool real = query < shape.q_len;
  const long q_offset = shape.q.of(batch, query, head);

  KeyRange range = {0, 0};
  if (real) range = key_range(first, last, shape, batch, query);
  const bool empty = range.begin >= range.end;
  int begin = simd_min(empty ? INT_MAX : range.begin), end = simd_max(empty ? 0 : range.end);
  if (index % LANES == 0) {
    begins[simd] = begin;
    ends[simd] = end;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int s = 0; s < TILE_THREADS / LANES; ++s) {
    begin = min(begin, begins[s]);
    end = max(end, ends[s]);
  }

  float max_logit = -INFINITY, exp_sum = 0.0f, sums[SLAB / TILE][STRIP] = {};
  for (int start = begin; start < end; start += TILE) {
    const int key = start + tile_row;

    Product<1, TILE / 8> products;
    for (long c = strip_start; c - strip_start < shape.dim; c += TILE) {
      for (int i = 0; i < STRIP; ++i) {
        const bool inside = real && c + i < shape.dim;
        left[strip + i] = inside ? load_float(q, shape.q_type, q_offset + (c + i) * shape.q.channel) : 0.0f;
      }
      const long k_offset = shape.k.of(batch, key, kv_head) + c * shape.k.channel;
      load_strip(right + strip, k, k_offset, shape.k.channel, key < end ? shape.dim - c : 0);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      products.accumulate(left + stripe, right, true);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    products.store(result + stripe, TILE);
    simdgroup_barrier(mem_flags::mem_threadgroup);

    float logits[STRIP], new_max = max_logit;
    for (int i = 0; i < STRIP; ++i) {
      logits[i] = range.holds(start + strip_start + i) ? logit_of(result[strip + i], numbers) : -INFINITY;
      new_max = fmax(new_max, logits[i]);
    }
    new_max = row_max(new_max);
    const float kept = relative_weight(max_logit, new_max);
    float added = 0.0f;
    for (int i = 0; i < STRIP; ++i) {
      const float weight = relative_weight(logits[i], new_max);
      left[strip + i] = weight;
      added += weight;
    }
    exp_sum = fma(kept, exp_sum, row_sum(added));
    max_logit = new_max;

    for (int part = 0; part < SLAB / TILE && slab_start + part * TILE < shape.v_dim; ++part) {
      const long c = slab_start + part * TILE + strip_start;
      const long v_offset = shape.v.of(batch, key, kv_head) + c * shape.v.channel;
      load_strip(right + strip, v, v_offset, shape.v.channel, key < end ? shape.v_dim - c : 0);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      Product<1, TILE / 8> weighted;
      weighted.accumulate(left + stripe, right, false);
      weighted.store(result + stripe, TILE);
      simdgroup_barrier(mem_flags::mem_threadgroup);
      for (int i = 0; i < STRIP; ++i) {
        float sum = result[strip + i];
        if (!is_finite(sum)) sum = masked_sum(left + tile_row * TILE, right + strip_start + i, range, start);
        sums[part][i] = fma(kept, sums[part][i], sum);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  if (!real) return;
  const long out_row = (batch * shape.q_len + query) * shape.heads + head;
  for (int part = 0; part < SLAB / TILE; ++part) {
    for (int i = 0; i < STRIP; ++i) {
      const long c = slab_start + part * TILE + strip_start + i;
      if (c < shape.v_dim) out[out_row * shape.v_dim + c] = Out(normalised(sums[part][i], exp_sum));
    }
  }
  if (slab_start == 0 && strip_start == 0) {
    max_logits[out_row] = max_logit;
    exp_sums[out_row] = exp_sum;
  }
}
