// 8 x 8 matrix products on fragments, for threadgroups of four SIMD groups.
//
// A fragment is the two neighbours in one row of a matrix that a lane holds. Apple's specification leaves open which
// those are. `fragment_place` is the layout that MLX's kernels rely on, on every Apple GPU.
#pragma once
#include "common.h"

constant constexpr int TILE = 32;  // rows of x, or of queries
constant constexpr int TILE_THREADS = 128;

struct FragmentPlace {
  uint row, column;
};

inline FragmentPlace fragment_place(uint lane) {
  return {(lane >> 2 & 4) + (lane >> 1 & 3), (lane >> 1 & 4) + (lane & 1) * 2};
}

inline simdgroup_float8x8 matrix_of(float2 elements) {
  simdgroup_float8x8 whole;
  whole.thread_elements()[0] = elements.x;
  whole.thread_elements()[1] = elements.y;
  return whole;
}

// a * b + c. Every lane of the SIMD group must call it.
inline float2 multiply_add(float2 a, float2 b, float2 c) {
  simdgroup_float8x8 left = matrix_of(a), right = matrix_of(b), sum = matrix_of(c);
  simdgroup_multiply_accumulate(sum, left, right, sum);
  return float2(sum.thread_elements()[0], sum.thread_elements()[1]);
}

// Over the four lanes that hold one row.
inline float row_max(float x) {
  x = precise::fmax(x, simd_shuffle_xor(x, 1));
  return precise::fmax(x, simd_shuffle_xor(x, 8));
}

inline float row_sum(float x) {
  x += simd_shuffle_xor(x, 1);
  return x + simd_shuffle_xor(x, 8);
}
