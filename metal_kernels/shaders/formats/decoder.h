// Decodes any format. formats.py turns a declaration into a struct of calls to the readers here, for `Decoder`.
#pragma once
#include "formats/weights.h"

// `Width` bits from bit `position` of a block. They touch at most `Bytes` bytes, and no other byte is read.
template <uint Width, uint Bytes>
inline uint bits(device const uchar* block, int position) {
  block += position >> 3;
  const uint shift = position & 7;
  uint word = uint(block[0]) >> shift;
  UNROLL for (uint later = 1; later < Bytes; ++later) {
    if (Width > 8 * later || shift + Width > 8 * later) word |= uint(block[later]) << (8 * later - shift);
  }
  return word & (~0u >> (32 - Width));
}

// Four numbers at the same place in four consecutive bytes, which may have any alignment.
template <uint Width>
inline uint4 four_in_bytes(device const uchar* block, int position) {
  const uint word = as_type<uint>(uchar4(*reinterpret_cast<device const packed_uchar4*>(block + (position >> 3))));
  return uint4(as_type<uchar4>(word >> (position & 7) & 0x01010101u * ((1u << Width) - 1)));
}

// Each is widened before any arithmetic, which in half may flush.
inline float from_float32(uint code) { return as_type<float>(code); }
inline float from_bfloat16(uint code) { return as_type<float>(code << 16); }
inline float from_float16(uint code) { return float(as_type<half>(ushort(code))); }
inline float from_float8_e5m2(uint code) { return from_float16(code << 8); }
inline float from_float8_e4m3fn(uint code) {
  return (code & 127) == 127 ? NAN : 256.0f * from_float16((code & 128) << 8 | (code & 127) << 7);
}

// The entry of a SideArray for an element of the flattened tensor. A tile's size of 0 stands for the whole axis.
template <typename Word, long Rows, long Columns>
inline uint array_entry(Weights w, device const uchar* array, ulong element) {
  const long row = long(element) / w.k, rows = Rows ? Rows : w.n, columns = Columns ? Columns : w.k;
  const long tile_row = row / w.n * ((w.n + rows - 1) / rows) + row % w.n / rows;
  const long index = tile_row * ((w.k + columns - 1) / columns) + long(element) % w.k / columns;
  return reinterpret_cast<device const Word*>(array)[index];
}

// bitsandbytes' arrays are bound in the order absmax, code, nested_absmax, nested_code, offset.
inline float float_at(device const uchar* array, ulong index) {
  return reinterpret_cast<device const float*>(array)[index];
}

inline float absmax(Weights w, ulong element) {
  const ulong block = element >> w.block_shift;
  if (!w.nested_shift) return float_at(w.sides[0], block);
  // Two roundings, as in bitsandbytes: common.h turns fusing off.
  return float_at(w.sides[3], w.sides[0][block]) * float_at(w.sides[2], block >> w.nested_shift) + float_at(w.sides[4], 0);
}

template <typename Format>
struct Decoder {
  static Run decode(Weights w, ulong first, int count) {
    Run run = {};
    // A flat format's rows need not be whole blocks, so a run may be short, or lie in two blocks.
    if (Format::FLAT && (first % RUN || count < RUN)) {
      for (int i = 0; i < count; ++i) {
        const ulong element = first + i;
        device const uchar* block = w.data + element / Format::SIZE * Format::BYTES;
        const int index = int(element % Format::SIZE);
        run.quads[i / 4][i % 4] = Format::value(w, block, index) * Format::scale(w, block, index, element);
      }
      return run;
    }
    device const uchar* block = w.data + first / Format::SIZE * Format::BYTES;
    const int start = int(uint(first) & (Format::SIZE - RUN));
    const float4 scale = Format::scale(w, block, start, first), minimum = Format::minimum(w, block, start, first);
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const float4 values = Format::values(w, block, start + 4 * quad);
      run.quads[quad] = Format::EXACT ? fma(values, scale, -minimum) : values * scale - minimum;
    }
    return run;
  }
};
