// Small inputs whose type is chosen at run time, since a template argument for each would multiply the pipelines.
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
