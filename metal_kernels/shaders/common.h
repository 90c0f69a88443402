// What every shader starts from.
#pragma once

// The contracts on NaN and Inf need IEEE arithmetic. torch compiles with it, but Apple's own default is fast math.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
// Decoding and quantising are exact to the bit, so nothing is fused unless it says fma.
#pragma METAL fp contract(off)

#include <metal_stdlib>
using namespace metal;

constant constexpr int LANES = 32;

#define UNROLL _Pragma("clang loop unroll(full)")

// These test the bits, which no math mode can fold away.
inline uint magnitude_bits(float x) { return as_type<uint>(x) & 0x7fffffff; }
inline bool is_finite(float x) { return magnitude_bits(x) < 0x7f800000; }
inline bool is_nan(float x) { return magnitude_bits(x) > 0x7f800000; }

// Strides count elements. Parameters are structs of longs, because torch binds a list of Python ints as such.
struct Strides4 {
  long batch, position, head, channel;

  long of(long b, long p, long h) const constant { return b * batch + p * position + h * head; }
};
