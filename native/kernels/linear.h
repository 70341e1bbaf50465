// Matrix products, with the bias, activation, gate and residual folded in.
#pragma once

#include "kernels/tile.h"

namespace nextok::NEXTOK_ISA {

// Covers the latency of memory at the rate that one core can read it.
constexpr int kPrefetchBytes = 2048;

NEXTOK_INLINE float* result(const Product& product, int row, int panel) {
  return product.y + row * product.y_stride + panel * (product.gated ? kLanes : kPanel);
}

NEXTOK_NOINLINE inline void finish(const Product& shared, const float* sums, int first_row,
                                   int rows, int panel) {
  const Product product = shared;  // or each vector store would force its fields to be read again
  Floats left_bias = splat(0), right_bias = splat(0);
  if (product.bias) load_outputs(product.bias + panel * kPanel, left_bias, right_bias);
  float* y = result(product, first_row, panel);
  for (int row = first_row; row < first_row + rows; row++, sums += kPanel, y += product.y_stride) {
    Floats scale = splat(product.x_scales ? product.x_scales[row] : 1);
    Floats left = fma(load(sums), scale, left_bias);
    Floats right = fma(load(sums + kLanes), scale, right_bias);
    if (product.gated) {
      store(y, activate(product.activation, left) * right);
      continue;
    }
    if (product.activation != Activation::none) {
      left = activate(product.activation, left), right = activate(product.activation, right);
    }
    store(y, product.accumulate ? load(y) + left : left);
    store(y + kLanes, product.accumulate ? load(y + kLanes) + right : right);
  }
}

// Rows from `row`, times `Streams` panels that lie `step` apart.
template <int Rows, int Streams, class Input, class Weight, bool Sparse = false>
NEXTOK_NOINLINE Prefetcher multiply_tile(const Product& product, int row, int panel, int step,
                                         Prefetcher ahead) {
  const Panels& matrix = product.weights;
  auto* weights = reinterpret_cast<const Weight*>(matrix.data + panel * matrix.panel_bytes);
  ptrdiff_t gap = step * matrix.panel_bytes / sizeof(Weight);
  const Input* x[Rows];
  NEXTOK_UNROLL
  for (int r = 0; r < Rows; r++) {
    x[r] = static_cast<const Input*>(product.x) + (row + r) * product.x_stride;
    // Many rows of results are more streams than a processor follows by itself.
    NEXTOK_PREFETCH(result(product, row + r, panel));
  }
  Tile<Rows, Streams> tile;
  if constexpr (Sparse) {
    const int32_t* listed = product.nonzero + row * product.nonzero_stride;
    for (int first = 0; first < matrix.inputs; first += kBlock, weights += kBlockBytes) {
      listed = tile.add_listed(x, first, listed, weights, ahead, gap);
    }
  } else if constexpr (sizeof(Weight) == 1) {
    for (int first = 0; first < matrix.inputs; first += kBlock, weights += kBlockBytes) {
      tile.add_block(x, first, weights, ahead, gap);
    }
  } else {
    tile.add(x, 0, matrix.inputs, weights, ahead, gap);
  }
  float sums[Streams * Rows * kPanel];
  NEXTOK_UNROLL
  for (int j = 0; j < Streams * Rows; j++) {
    store(sums + j * kPanel, tile.sums[j][0]);
    store(sums + j * kPanel + kLanes, tile.sums[j][1]);
  }
  for (int s = 0; s < Streams; s++) {
    finish(product, sums + s * Rows * kPanel, row, Rows, panel + s * step);
  }
  return ahead;
}

inline Prefetcher prefetcher(const Panels& matrix, int panel, size_t distance, int step) {
  return {reinterpret_cast<uintptr_t>(matrix.data) + panel * matrix.panel_bytes + distance,
          static_cast<uintptr_t>(step)};
}

template <int MostRows, class Input, class Weight>
void multiply_as(const Product& product, const Part& part) {
  constexpr int kTurnBytes =
      sizeof(Weight) == 1 ? kBlockBytes / (kBlock / 4) : kPanel * sizeof(Weight);
  const Panels& matrix = product.weights;

  // Few rows wait for memory. Their spare registers read several panels side by side.
  auto in_streams = [&]<int Rows>(int) {
    for_each_group<smaller(kStreams, MostRows / Rows)>(part.panels, [&]<int Streams>(int index) {
      int panel = part.first_panel + index * part.step;
      multiply_tile<Rows, Streams, Input, Weight>(
          product, part.first_row, panel, part.step,
          prefetcher(matrix, panel, kPrefetchBytes / Streams, kTurnBytes));
    });
  };
  if (part.rows <= MostRows) return call_with_size<MostRows>(part.rows, 0, in_streams);

  // Each tile fetches its share of the next panel, so that memory and arithmetic always overlap.
  for (int index = 0; index < part.panels; index++) {
    int panel = part.first_panel + index * part.step;
    Prefetcher ahead = prefetcher(matrix, panel + part.step, 0,
                                  groups_of(groups_of(MostRows, part.rows), kTurnBytes));
    for_each_group<MostRows>(part.rows, [&]<int Rows>(int row) {
      ahead = multiply_tile<Rows, 1, Input, Weight>(product, part.first_row + row, panel, 0, ahead);
    });
  }
}

// A row at a time, since each skips other inputs. Meanwhile the rows fetch the next panels.
inline void multiply_sparse(const Product& product, const Part& part) {
  for_each_group<smaller(kStreams, kIntegerRows)>(part.panels, [&]<int Streams>(int index) {
    int panel = part.first_panel + index * part.step;
    Prefetcher ahead = prefetcher(product.weights, panel + Streams * part.step, 0,
                                  groups_of(part.rows, kBlockBytes));
    for (int row = part.first_row; row < part.first_row + part.rows; row++) {
      ahead =
          multiply_tile<1, Streams, int16_t, int8_t, true>(product, row, panel, part.step, ahead);
    }
  });
}

inline void multiply(const Product& product, const Part& part) {
  if (product.nonzero) return multiply_sparse(product, part);
  switch (product.weights.format) {
    case Format::float32:
      return multiply_as<kFloatRows, float, float>(product, part);
    case Format::float16:
      return multiply_as<kFloatRows, float, Half>(product, part);
    case Format::bfloat16:
      return multiply_as<kFloatRows, float, BFloat>(product, part);
    case Format::int8:
      return multiply_as<kIntegerRows, int16_t, int8_t>(product, part);
  }
}

}  // namespace nextok::NEXTOK_ISA
