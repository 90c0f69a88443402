// The GGML formats. Each is a block's layout, with `codes` for four weights and `scaling` for a run.
// Every product is exact in float, so only the final sum rounds. Scales are widened first: half arithmetic may flush.
#pragma once
#include "formats/weights.h"

// weight = scale * code + offset
struct Scaling {
  float scale, offset;
};

// GGML packs the lowest `Width` bits of `Span` bytes, then their next bits, and so on; then the next `Span` bytes.
template <uint Width, uint Span>
struct Packing {
  static uint byte(uint i) { return i / (Span * 8 / Width) * Span + (i & (Span - 1)); }
  static uint shift(uint i) { return i / Span * Width & 7; }
};

template <uint Width, uint Span>
inline int field(device const uchar* bytes, uint i) {
  using P = Packing<Width, Span>;
  return int(bytes[P::byte(i)] >> P::shift(i)) & ((1 << Width) - 1);
}

// Fields i to i + 3, where i is a multiple of four. The bytes may have any alignment.
template <uint Width, uint Span>
inline int4 fields(device const uchar* bytes, uint i) {
  using P = Packing<Width, Span>;
  const uint word = as_type<uint>(uchar4(*reinterpret_cast<device const packed_uchar4*>(bytes + P::byte(i))));
  return int4(as_type<uchar4>(word >> P::shift(i) & 0x01010101u * ((1u << Width) - 1)));
}

// Bits i to i + 3 of a plain bit string.
inline int4 single_bits(device const uchar* bytes, uint i) {
  return int4(field<4, 1>(bytes, i / 4)) >> int4(0, 1, 2, 3) & 1;
}

inline int4 look_up(constant const char* table, int4 q) { return int4(table[q.x], table[q.y], table[q.z], table[q.w]); }

constant constexpr char IQ4_VALUES[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constant constexpr char MXFP4_VALUES[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct q4_0 {
  enum { SIZE = 32 };
  half d;
  uchar qs[16];

  int4 codes(uint i) const device { return fields<4, 16>(qs, i) - 8; }
  Scaling scaling(uint) const device { return {float(d), 0.0f}; }
};

struct q4_1 {
  enum { SIZE = 32 };
  half d, m;
  uchar qs[16];

  int4 codes(uint i) const device { return fields<4, 16>(qs, i); }
  Scaling scaling(uint) const device { return {float(d), float(m)}; }
};

struct q5_0 {
  enum { SIZE = 32 };
  half d;
  uchar qh[4], qs[16];

  int4 codes(uint i) const device { return fields<4, 16>(qs, i) + 16 * single_bits(qh, i) - 16; }
  Scaling scaling(uint) const device { return {float(d), 0.0f}; }
};

struct q5_1 {
  enum { SIZE = 32 };
  half d, m;
  uchar qh[4], qs[16];

  int4 codes(uint i) const device { return fields<4, 16>(qs, i) + 16 * single_bits(qh, i); }
  Scaling scaling(uint) const device { return {float(d), float(m)}; }
};

struct q8_0 {
  enum { SIZE = 32 };
  half d;
  char qs[32];

  int4 codes(uint i) const device { return int4(char4(*reinterpret_cast<device const packed_char4*>(qs + i))); }
  Scaling scaling(uint) const device { return {float(d), 0.0f}; }
};

struct q2_k {
  enum { SIZE = 256 };
  uchar s[16], qs[64];
  half d, m;

  int4 codes(uint i) const device { return fields<2, 32>(qs, i); }
  Scaling scaling(uint i) const device { return {float(d) * (s[i / 16] & 15), -float(m) * (s[i / 16] >> 4)}; }
};

struct q3_k {
  enum { SIZE = 256 };
  uchar qh[32], qs[64], sl[8], sh[4];
  half d;

  int4 codes(uint i) const device { return fields<2, 32>(qs, i) + 4 * fields<1, 32>(qh, i) - 4; }
  Scaling scaling(uint i) const device {
    return {float(d) * (field<4, 8>(sl, i / 16) + 16 * field<2, 4>(sh, i / 16) - 32), 0.0f};
  }
};

// Eight 6-bit scales and minima in 12 bytes. The last four of each keep their top bits above the first four.
inline Scaling six_bit_scaling(float d, float m, device const uchar* s, uint sub_block) {
  const int scale = s[sub_block & 3], minimum = s[(sub_block & 3) + 4], rest = s[(sub_block & 3) + 8];
  if (sub_block < 4) return {d * (scale & 63), -m * (minimum & 63)};
  return {d * ((rest & 15) + 16 * (scale >> 6)), -m * ((rest >> 4) + 16 * (minimum >> 6))};
}

struct q4_k {
  enum { SIZE = 256 };
  half d, m;
  uchar s[12], qs[128];

  int4 codes(uint i) const device { return fields<4, 32>(qs, i); }
  Scaling scaling(uint i) const device { return six_bit_scaling(d, m, s, i / 32); }
};

struct q5_k {
  enum { SIZE = 256 };
  half d, m;
  uchar s[12], qh[32], qs[128];

  int4 codes(uint i) const device { return fields<4, 32>(qs, i) + 16 * fields<1, 32>(qh, i); }
  Scaling scaling(uint i) const device { return six_bit_scaling(d, m, s, i / 32); }
};

struct q6_k {
  enum { SIZE = 256 };
  uchar qs[128], qh[64];
  char s[16];
  half d;

  int4 codes(uint i) const device { return fields<4, 64>(qs, i) + 16 * fields<2, 32>(qh, i) - 32; }
  Scaling scaling(uint i) const device { return {float(d) * s[i / 16], 0.0f}; }
};

struct iq4_nl {
  enum { SIZE = 32 };
  half d;
  uchar qs[16];

  int4 codes(uint i) const device { return look_up(IQ4_VALUES, fields<4, 16>(qs, i)); }
  Scaling scaling(uint) const device { return {float(d), 0.0f}; }
};

struct iq4_xs {
  enum { SIZE = 256 };
  half d;
  uchar sh[2], sl[4], qs[128];

  int4 codes(uint i) const device { return look_up(IQ4_VALUES, fields<4, 16>(qs, i)); }
  Scaling scaling(uint i) const device {
    return {float(d) * (field<4, 1>(sl, i / 32) + 16 * field<2, 1>(sh, i / 32) - 32), 0.0f};
  }
};

struct mxfp4 {
  enum { SIZE = 32 };
  uchar e, qs[16];

  int4 codes(uint i) const device { return look_up(MXFP4_VALUES, fields<4, 16>(qs, i)); }
  // 2^(e - 128), of which the two smallest are subnormal.
  Scaling scaling(uint) const device { return {as_type<float>(e < 2 ? (e + 1u) << 21 : (e - 1u) << 23), 0.0f}; }
};

// Rows are whole blocks, so a run is always full and lies in one sub-block.
template <typename Block>
struct Ggml {
  static Run decode(Weights w, ulong first, int) {
    device const Block& block = reinterpret_cast<device const Block*>(w.data)[first / Block::SIZE];
    const uint start = uint(first) & (Block::SIZE - RUN);
    const Scaling scaling = block.scaling(start);
    Run run;
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      run.quads[quad] = fma(float4(block.codes(start + 4 * quad)), float4(scaling.scale), float4(scaling.offset));
    }
    return run;
  }
};
