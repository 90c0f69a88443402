// The compiler built-ins that Apple's headers wrap, for shaders that call them, as MLX's do. Included only then.
#define __METAL_FAST_MATH__ 1
#define __METAL_PRECISE_MATH__ 0
#define __METAL_MAYBE_FAST_MATH__ 0

// The last argument chooses between fast and precise.
#define MTL_BUILTIN_UNARY(name) inline float __metal_##name(float x, int) { return metal::name(x); }
#define MTL_BUILTIN_BINARY(name) inline float __metal_##name(float x, float y, int = 0) { return metal::name(x, y); }
#define MTL_BUILTIN_SIMD(name) \
  template <class... A> auto __metal_simd_##name(A... a) { return metal::simd_##name(a...); }

MTL_BUILTIN_UNARY(acos) MTL_BUILTIN_UNARY(acosh) MTL_BUILTIN_UNARY(asin) MTL_BUILTIN_UNARY(asinh)
MTL_BUILTIN_UNARY(atan) MTL_BUILTIN_UNARY(atanh) MTL_BUILTIN_UNARY(ceil) MTL_BUILTIN_UNARY(cos) MTL_BUILTIN_UNARY(cosh)
MTL_BUILTIN_UNARY(cospi) MTL_BUILTIN_UNARY(exp) MTL_BUILTIN_UNARY(exp10) MTL_BUILTIN_UNARY(exp2) MTL_BUILTIN_UNARY(fabs)
MTL_BUILTIN_UNARY(floor) MTL_BUILTIN_UNARY(fract) MTL_BUILTIN_UNARY(log) MTL_BUILTIN_UNARY(log10)
MTL_BUILTIN_UNARY(log2) MTL_BUILTIN_UNARY(rint) MTL_BUILTIN_UNARY(round) MTL_BUILTIN_UNARY(rsqrt) MTL_BUILTIN_UNARY(sin)
MTL_BUILTIN_UNARY(sinh) MTL_BUILTIN_UNARY(sinpi) MTL_BUILTIN_UNARY(sqrt) MTL_BUILTIN_UNARY(tan) MTL_BUILTIN_UNARY(tanh)
MTL_BUILTIN_UNARY(tanpi) MTL_BUILTIN_UNARY(trunc)
MTL_BUILTIN_BINARY(atan2) MTL_BUILTIN_BINARY(divide) MTL_BUILTIN_BINARY(fmax) MTL_BUILTIN_BINARY(fmin)
MTL_BUILTIN_BINARY(fmod) MTL_BUILTIN_BINARY(nextafter) MTL_BUILTIN_BINARY(pow) MTL_BUILTIN_BINARY(powr)
MTL_BUILTIN_SIMD(broadcast) MTL_BUILTIN_SIMD(shuffle) MTL_BUILTIN_SIMD(shuffle_up) MTL_BUILTIN_SIMD(shuffle_down)
MTL_BUILTIN_SIMD(shuffle_xor) MTL_BUILTIN_SIMD(shuffle_rotate_up) MTL_BUILTIN_SIMD(shuffle_rotate_down)
MTL_BUILTIN_SIMD(shuffle_and_fill_up) MTL_BUILTIN_SIMD(shuffle_and_fill_down) MTL_BUILTIN_SIMD(min)
MTL_BUILTIN_SIMD(max) MTL_BUILTIN_SIMD(sum) MTL_BUILTIN_SIMD(product) MTL_BUILTIN_SIMD(prefix_exclusive_sum)
MTL_BUILTIN_SIMD(prefix_inclusive_sum) MTL_BUILTIN_SIMD(prefix_exclusive_product)
MTL_BUILTIN_SIMD(prefix_inclusive_product)

inline float __metal_fma(float x, float y, float z) { return metal::fma(x, y, z); }
inline float __metal_fmax3(float x, float y, float z, int) { return metal::fmax(metal::fmax(x, y), z); }
inline float __metal_fmin3(float x, float y, float z, int) { return metal::fmin(metal::fmin(x, y), z); }
inline float __metal_fmedian3(float x, float y, float z, int) {
  return metal::clamp(z, metal::fmin(x, y), metal::fmax(x, y));
}
inline float __metal_frexp(float x, thread int* exponent) { return metal::frexp(x, *exponent); }
inline float __metal_ldexp(float x, int exponent, int) { return metal::ldexp(x, exponent); }
inline float __metal_simd_xor(float x) { return as_type<float>(metal::simd_xor(as_type<uint>(x))); }
inline ushort __metal_get_simdgroup_size(ushort) { return 32; }
inline ushort __metal_get_thread_index_in_simdgroup(ushort) { return mtl_lane(); }
