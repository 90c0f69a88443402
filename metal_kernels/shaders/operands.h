// Arrays whose type is chosen at run time, since a template argument for each would multiply the pipelines.
#pragma once
#include "common.h"

// In the order of ELEMENT_TYPES in operands.py.
enum ElementType { ABSENT, FLOAT32, FLOAT16, BFLOAT16, INT64, INT32, UINT32, INT16, UINT16, INT8, UINT8 };

// Element (row, column) lies at start + row * row_stride + column * column_stride.
struct Operand {
  long type, start, row_stride, column_stride;

  long offset(long row, long column) const constant { return start + row * row_stride + column * column_stride; }
};

template <typename T>
inline T element_at(device const uchar* data, long offset) {
  return reinterpret_cast<device const T*>(data)[offset];
}

// An absent array is all zeros.
inline float load_float(device const uchar* data, long type, long offset) {
  switch (type) {
    case FLOAT32: return element_at<float>(data, offset);
    case FLOAT16: return float(element_at<half>(data, offset));
    case BFLOAT16: return float(element_at<bfloat>(data, offset));
    default: return 0.0f;
  }
}

inline float load_float(device const uchar* data, constant Operand& operand, long row, long column) {
  return load_float(data, operand.type, operand.offset(row, column));
}

inline void store_float(device uchar* data, long type, long offset, float value) {
  switch (type) {
    case FLOAT16: reinterpret_cast<device half*>(data)[offset] = half(value); break;
    case BFLOAT16: reinterpret_cast<device bfloat*>(data)[offset] = bfloat(value); break;
    default: reinterpret_cast<device float*>(data)[offset] = value;
  }
}

// `offset` counts vectors.
inline void store_float4(device uchar* data, long type, long offset, float4 values) {
  switch (type) {
    case FLOAT16: reinterpret_cast<device half4*>(data)[offset] = half4(values); break;
    case BFLOAT16: reinterpret_cast<device bfloat4*>(data)[offset] = bfloat4(values); break;
    default: reinterpret_cast<device float4*>(data)[offset] = values;
  }
}

// An absent array holds its own offsets, which expresses a constant or a range with no memory.
inline long load_integer(device const uchar* data, constant Operand& operand, long row, long column) {
  const long offset = operand.offset(row, column);
  switch (operand.type) {
    case INT64: return element_at<long>(data, offset);
    case INT32: return element_at<int>(data, offset);
    case UINT32: return element_at<uint>(data, offset);
    case INT16: return element_at<short>(data, offset);
    case UINT16: return element_at<ushort>(data, offset);
    case INT8: return element_at<char>(data, offset);
    case UINT8: return element_at<uchar>(data, offset);
    default: return offset;
  }
}
