// Products of float tiles in threadgroup memory, for threadgroups of four SIMD groups.
#pragma once
#include "common.h"

constant constexpr int TILE = 32;
constant constexpr int TILE_THREADS = 128;
// In a square tile, four neighbouring threads share a row, and each looks after a strip of it.
constant constexpr int STRIP = TILE * TILE / TILE_THREADS;

// The part of a product that one SIMD group accumulates: Down x Across matrices of 8 x 8.
template <int Down, int Across>
struct Product {
  simdgroup_float8x8 sums[Down][Across];

  Product() thread {
    UNROLL for (int i = 0; i < Down; ++i) {
      UNROLL for (int j = 0; j < Across; ++j) sums[i][j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  }

  // Adds a * b, or a * transpose(b). Rows of both are TILE long.
  void accumulate(threadgroup const float* a, threadgroup const float* b, bool transpose_b) thread {
    for (int k = 0; k < TILE; k += 8) {
      simdgroup_float8x8 left[Down], right;
      UNROLL for (int i = 0; i < Down; ++i) simdgroup_load(left[i], a + 8 * i * TILE + k, TILE);
      UNROLL for (int j = 0; j < Across; ++j) {
        simdgroup_load(right, b + (transpose_b ? 8 * j * TILE + k : k * TILE + 8 * j), TILE, ulong2(0), transpose_b);
        UNROLL for (int i = 0; i < Down; ++i) simdgroup_multiply_accumulate(sums[i][j], left[i], right, sums[i][j]);
      }
    }
  }

  void store(threadgroup float* to, int row_length) thread {
    UNROLL for (int i = 0; i < Down; ++i) {
      UNROLL for (int j = 0; j < Across; ++j) simdgroup_store(sums[i][j], to + 8 * (i * row_length + j), row_length);
    }
  }
};

// Fills a strip with `count` elements, if that is positive, and then zeros.
template <typename T>
inline void load_strip(threadgroup float* strip, device const T* from, long offset, long stride, long count) {
  for (int i = 0; i < STRIP; ++i) strip[i] = i < count ? float(from[offset + i * stride]) : 0.0f;
}
