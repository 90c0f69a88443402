// The bitsandbytes formats: weight i is code[q[i]] * absmax[i / block_size], over the flattened tensor.
#pragma once
#include "formats/weights.h"

template <int Bits>
struct Table {
  static float scale(Weights w, ulong element) {
    const ulong block = element >> w.block_shift;
    if (!w.nested_shift) return reinterpret_cast<device const float*>(w.absmax)[block];
    // Two roundings, as in bitsandbytes: common.h turns fusing off.
    return w.nested_code[w.absmax[block]] * w.nested_absmax[block >> w.nested_shift] + *w.offset;
  }

  // The high nibble comes first.
  static float entry(Weights w, ulong element) {
    return w.code[Bits == 8 ? w.data[element] : w.data[element / 2] >> (element & 1 ? 0 : 4) & 15];
  }

  static Run decode(Weights w, ulong first, int count) {
    Run run = {};
    // Rows need not be whole blocks, so a run may be short, start at an odd nibble, or span two blocks.
    if (first % RUN || count < RUN) {
      for (int i = 0; i < count; ++i) run.quads[i / 4][i % 4] = entry(w, first + i) * scale(w, first + i);
      return run;
    }
    const float shared_scale = scale(w, first);
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const ulong at = first + 4 * quad;
      run.quads[quad] = float4(entry(w, at), entry(w, at + 1), entry(w, at + 2), entry(w, at + 3)) * shared_scale;
    }
    return run;
  }
};
