// Rotary embeddings of x [batch, seq, heads, dim]. The result is contiguous.
#include "operands.h"

struct RopeShape {
  long seq, heads, dim, pairs;
  Strides4 x;
  Operand positions;
};

// Where one token lies in x and in the result, and its position.
struct Token {
  long x_offset, out_offset;
  float position;

  Token(device const uchar* positions, constant RopeShape& shape, uint index) thread {
    const long batch = index / uint(shape.seq), step = index - batch * shape.seq;
    x_offset = shape.x.of(batch, step, 0);
    out_offset = index * shape.heads * shape.dim;
    position = float(load_integer(positions, shape.positions, batch, step));
  }
};

// The fast sine and cosine are accurate only within a few turns.
inline float2 cos_and_sin(float angle) { return float2(precise::cos(angle), precise::sin(angle)); }

inline float2 rotated(float2 pair, float2 by) {
  return float2(pair.x * by.x - pair.y * by.y, pair.x * by.y + pair.y * by.x);
}

constant constexpr int HEADS_PER_THREAD = 8;  // which share a sine and a cosine

// A thread takes one copied channel or one adjacent pair. Grid: (dim - pairs, heads / HEADS_PER_THREAD, tokens).
template <typename T, typename Out>
kernel void tail_rope(device const T* x [[buffer(0)]],
                      device const uchar* positions [[buffer(1)]],
                      device const float* frequencies [[buffer(2)]],
                      device Out* out [[buffer(3)]],
                      constant RopeShape& shape [[buffer(4)]],
                      constant float& direction [[buffer(5)]],
                      uint3 position [[thread_position_in_grid]]) {
  const Token token(positions, shape, position.z);
  const long pair = position.x - (shape.dim - 2 * shape.pairs), channel = position.x + max(pair, 0L);
  const long first_head = long(position.y) * HEADS_PER_THREAD;
  const long end_head = min(first_head + HEADS_PER_THREAD, shape.heads);
  x += token.x_offset + channel * shape.x.channel;
  out += token.out_offset + channel;

  if (pair < 0) {
    for (long head = first_head; head < end_head; ++head) {
      const float value = float(x[head * shape.x.head]);
      out[head * shape.dim] = Out(is_finite(value) ? value : 0.0f);
    }
    return;
  }
  const float angle = token.position * frequencies[pair];
  const float2 by = cos_and_sin(direction * angle);
  for (long head = first_head; head < end_head; ++head) {
    const float2 value = float2(float(x[head * shape.x.head]), float(x[head * shape.x.head + shape.x.channel]));
    const bool sound = is_finite(angle) && is_finite(value.x) && is_finite(value.y);
    const float2 result = sound ? rotated(value, by) : float2(0.0f);
    out[head * shape.dim] = Out(result.x);
    out[head * shape.dim + 1] = Out(result.y);
  }
}

struct NormNumbers {
  float eps, weight_offset, scale;
};

// A SIMD group to each head, whose channels i and i + pairs rotate together. Grid: (32, heads, tokens).
template <typename T, typename Out>
kernel void rmsnorm_rope(device const T* x [[buffer(0)]],
                         device const uchar* positions [[buffer(1)]],
                         device const float* frequencies [[buffer(2)]],
                         device Out* out [[buffer(3)]],
                         constant RopeShape& shape [[buffer(4)]],
                         device const uchar* weight [[buffer(5)]],
                         constant Operand& weight_layout [[buffer(6)]],
                         constant NormNumbers& numbers [[buffer(7)]],
                         uint3 position [[thread_position_in_grid]]) {
  const Token token(positions, shape, position.z);
  const long lane = position.x;
  x += token.x_offset + position.y * shape.x.head;
  out += token.out_offset + position.y * shape.dim;

  float inverse_rms = 1.0f, weight_offset = 1.0f;  // an absent weight reads as 0, so these leave x as it is
  if (weight_layout.type != ABSENT) {
    float squares = 0.0f;
    for (long i = lane; i < shape.dim; i += LANES) {
      const float value = float(x[i * shape.x.channel]);
      squares = fma(value, value, squares);
    }
    inverse_rms = precise::rsqrt(simd_sum(squares) / float(shape.dim) + numbers.eps);
    weight_offset = numbers.weight_offset;
  }

  for (long i = lane; i < shape.dim - shape.pairs; i += LANES) {
    // A channel that is not rotated is its own partner.
    const long second = i + shape.pairs, first = i < shape.pairs ? i : second;
    const float2 gain = float2(load_float(weight, weight_layout, 0, first),
                               load_float(weight, weight_layout, 0, second));
    float2 value = float2(float(x[first * shape.x.channel]), float(x[second * shape.x.channel]));
    value = value * inverse_rms * (weight_offset + gain) * numbers.scale;
    if (i < shape.pairs) {
      value = rotated(value, cos_and_sin(token.position * frequencies[i]));
      out[first] = Out(value.x);
    }
    out[second] = Out(value.y);
  }
}
