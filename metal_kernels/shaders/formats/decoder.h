// Decodes any format. A kernel takes `Run<Format>` or `RaggedRun<Format>` as a template argument, where `Format` is a
// struct that formats.py writes:
//
//   SIZE, BYTES      a block's weights and bytes. Blocks of 16 are taken in pairs, so that a span lies in one block
//   IN_PLACE         whether `values` come from `bytes_in_place`
//   ZERO             what to subtract from a value
//   HAS_MINIMUM
//   EXACT            whether scale * value needs no rounding
//   FOLDS            whether IN_PLACE and ZERO can be applied to the factors instead, with the same result
//   CODEBOOK         the entries of `codebook(w)` that are worth a copy in threadgroup memory, or 0
//   values           the values of four weights from weight `j` of a span on; in a ragged format, of one
//   scale, minimum   the factors of weight `j` of a span
#pragma once
#include "formats/readers.h"

// A run's weights share their factors. A span is two runs, which often share bytes.
constant constexpr int RUN = 16;
constant constexpr int SPAN = 32;
constant constexpr int QUADS = RUN / 4;

// `start` is the span's first weight within its block, and `column` within its row.
struct Span {
  device const uchar* block;
  uint start;
  ulong row, column;
};

// For rows that are whole spans.
template <typename F>
struct Run {
  using Format = F;
  enum { RAGGED = 0 };

  Span span;
  uint first;
  float scale, minimum;

  static Span span_at(Weights w, ulong row, ulong column) {
    const ulong block = row * (ulong(w.k) / F::SIZE) + column / F::SIZE;
    return {w.data + block * F::BYTES, uint(column) & (F::SIZE - SPAN), row, column};
  }

  // Moves on by whole blocks.
  static void advance(thread Span& span, uint columns) {
    span.block += columns / F::SIZE * F::BYTES;
    span.column += columns;
  }

  // The run from weight `first`, 0 or RUN, of a span.
  static Run of(Weights w, Span span, uint first) {
    return {span, first, F::scale(w, span, first), F::minimum(w, span, first)};
  }

  static float4 units() { return F::IN_PLACE ? float4(1.0f, 1.0f / 256, 1.0f, 1.0f / 256) : float4(1.0f); }

  // Four weights with the reference's bits.
  template <typename Codebook>
  float4 exact_quad(Codebook codebook, uint quad) const thread {
    const float4 values = F::values(codebook, span, first + 4 * quad) * units() - float(F::ZERO);
    return F::EXACT ? fma(values, float4(scale), float4(-minimum)) : values * scale - minimum;
  }

  // The same numbers in fewer instructions. A zero may have the other sign, and an Inf be a NaN.
  template <typename Codebook>
  float4 quad(Codebook codebook, uint quad) const thread {
    if (!F::FOLDS) return exact_quad(codebook, quad);
    const float offset = F::ZERO != 0 ? float(F::ZERO) * scale : minimum;
    return fma(F::values(codebook, span, first + 4 * quad), scale * units(), float4(-offset));
  }

  // `sum` plus the run's product with `inputs`. The factors are applied once, and not to each weight.
  template <typename Codebook>
  float add_product(Codebook codebook, thread const float4* inputs, float sum) const thread {
    float2 products = -0.0f;  // of the even and the odd weights
    float total = -0.0f;
    UNROLL for (uint quad = 0; quad < QUADS; ++quad) {
      const float4 values = F::values(codebook, span, first + 4 * quad);
      UNROLL for (uint i = 0; i < 4; ++i) {
        products[i & F::IN_PLACE] = fma(values[i], inputs[quad][i], products[i & F::IN_PLACE]);
        total += inputs[quad][i];
      }
    }
    float product = fma(products.y, units().y, products.x);
    if (F::ZERO != 0) product = fma(-float(F::ZERO), total, product);
    return fma(scale, product, F::HAS_MINIMUM ? fma(-minimum, total, sum) : sum);
  }
};

// For rows of any length, which may start within a block. It finds each weight by itself, and gives 0 past the row.
template <typename F>
struct RaggedRun {
  using Format = F;
  enum { RAGGED = 1 };

  Weights w;
  ulong row, column;

  static Span span_at(Weights w, ulong row, ulong column) { return {w.data, 0, row, column}; }
  static void advance(thread Span& span, uint columns) { span.column += columns; }
  static RaggedRun of(Weights w, Span span, uint first) { return {w, span.row, span.column + first}; }

  template <typename Codebook>
  float weight(Codebook codebook, ulong i) const thread {
    if (column + i >= ulong(w.k)) return 0.0f;
    const ulong element = row * w.k + column + i;
    const uint j = uint(element % SPAN);
    const Span span = {w.data + element / SPAN * F::BYTES, 0, row, column + i};
    return (F::values(codebook, span, j) - float(F::ZERO)) * F::scale(w, span, j) - F::minimum(w, span, j);
  }

  template <typename Codebook>
  float4 exact_quad(Codebook codebook, uint quad) const thread {
    float4 weights;
    for (uint i = 0; i < 4; ++i) weights[i] = weight(codebook, 4 * quad + i);
    return weights;
  }

  template <typename Codebook>
  float4 quad(Codebook codebook, uint quad) const thread { return exact_quad(codebook, quad); }

  template <typename Codebook>
  float add_product(Codebook codebook, thread const float4* inputs, float sum) const thread {
    for (uint i = 0; i < RUN; ++i) sum = fma(weight(codebook, i), inputs[i / 4][i % 4], sum);
    return sum;
  }
};
