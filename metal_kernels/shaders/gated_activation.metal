// The activation between the matmuls of a gated MLP. The result is contiguous.
#include "operands.h"

constant constexpr float GELU_GAIN = 1.5957691216057308f;  // 2 sqrt(2 / pi)

struct GateShape {
  long width, is_gelu;
  Operand gate, up;
};

// A thread to each element. Grid: (width, rows).
template <typename T>
kernel void gated_activation(device const T* gate [[buffer(0)]],
                             device const T* up [[buffer(1)]],
                             device T* out [[buffer(2)]],
                             constant GateShape& shape [[buffer(3)]],
                             uint2 position [[thread_position_in_grid]]) {
  const long row = position.y, column = position.x;
  const float g = float(gate[shape.gate.offset(row, column)]), u = float(up[shape.up.offset(row, column)]);
  const float logit = shape.is_gelu ? GELU_GAIN * (g + 0.044715f * g * g * g) : g;
  out[row * shape.width + column] = T(g / (1.0f + precise::exp(-logit)) * u);
}
