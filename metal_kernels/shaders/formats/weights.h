// What a format's decoder reads and returns. A decoder is a struct with one function:
//
//   static Run decode(Weights w, ulong first, int count)
//
// It gives `count` weights from element `first` of the flattened tensor, and zeros after them.
#pragma once
#include "common.h"

// No format has fewer weights to a scale.
constant constexpr int RUN = 16;
constant constexpr int QUADS = RUN / 4;

struct Run {
  float4 quads[QUADS];
};

// Base-2 logarithms of the bitsandbytes block sizes. `nested` is 0 when the scales are plain floats.
struct BlockShifts {
  long block, nested;
};

// A GGML format uses only `data`.
struct Weights {
  device const uchar* data;
  device const uchar* absmax;
  device const float* code;
  device const float* nested_absmax;
  device const float* nested_code;
  device const float* offset;
  uint block_shift, nested_shift;
};

// A kernel's first seven buffers, as weights.py binds them, and the Weights that they make.
#define WEIGHT_BUFFERS                               \
  device const uchar* w_data [[buffer(0)]],          \
  device const uchar* w_absmax [[buffer(1)]],        \
  device const float* w_code [[buffer(2)]],          \
  device const float* w_nested_absmax [[buffer(3)]], \
  device const float* w_nested_code [[buffer(4)]],   \
  device const float* w_offset [[buffer(5)]],        \
  constant BlockShifts& w_shifts [[buffer(6)]]
#define BOUND_WEIGHTS                                                         \
  Weights{w_data, w_absmax, w_code, w_nested_absmax, w_nested_code, w_offset, \
          uint(w_shifts.block), uint(w_shifts.nested)}

// How many weights of a row of `length` the run at `start` holds.
inline int run_length(long start, long length) { return int(min(length - start, long(RUN))); }
