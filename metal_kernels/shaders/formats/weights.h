// The buffers that hold packed weights.
#pragma once
#include "common.h"

constant constexpr int SIDES = 5;

// The shape of a matrix, and the base-2 logarithms of an Absmax's block sizes. `nested_shift` is 0 for plain scales.
struct WeightSizes {
  long n, k, block_shift, nested_shift;
};

// `sides` is the tensor's other arrays, in their order.
struct Weights {
  device const uchar* data;
  device const uchar* sides[SIDES];
  long n, k;
  uint block_shift, nested_shift;
};

// A kernel's first seven buffers, as weights.py binds them, and the Weights that they make.
#define WEIGHT_BUFFERS                       \
  device const uchar* w_data [[buffer(0)]],  \
  device const uchar* w_side0 [[buffer(1)]], \
  device const uchar* w_side1 [[buffer(2)]], \
  device const uchar* w_side2 [[buffer(3)]], \
  device const uchar* w_side3 [[buffer(4)]], \
  device const uchar* w_side4 [[buffer(5)]], \
  constant WeightSizes& w_sizes [[buffer(6)]]
#define BOUND_WEIGHTS                                                                  \
  Weights{w_data, {w_side0, w_side1, w_side2, w_side3, w_side4}, w_sizes.n, w_sizes.k, \
          uint(w_sizes.block_shift), uint(w_sizes.nested_shift)}
