// Copies keys and values [batch, seq, kv_heads, dim] to their slots in a cache [batch, capacity, kv_heads, dim].
#include "operands.h"

struct CacheShape {
  long seq, capacity;
  Strides4 k, v, keys, values;
  Operand slots;
};

// A thread to each channel. Grid: (dim, kv_heads, tokens).
template <typename T>
kernel void write_cache(device const T* k [[buffer(0)]],
                        device const T* v [[buffer(1)]],
                        device T* keys [[buffer(2)]],
                        device T* values [[buffer(3)]],
                        device const uchar* slots [[buffer(4)]],
                        constant CacheShape& shape [[buffer(5)]],
                        uint3 position [[thread_position_in_grid]]) {
  const long channel = position.x, head = position.y;
  const long batch = position.z / uint(shape.seq), step = position.z - batch * shape.seq;
  const long slot = load_integer(slots, shape.slots, batch, step);
  if (slot < 0 || slot >= shape.capacity) return;
  keys[shape.keys.of(batch, slot, head) + channel * shape.keys.channel] =
      k[shape.k.of(batch, step, head) + channel * shape.k.channel];
  values[shape.values.of(batch, slot, head) + channel * shape.values.channel] =
      v[shape.v.of(batch, step, head) + channel * shape.v.channel];
}
