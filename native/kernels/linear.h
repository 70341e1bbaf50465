// Matrix products, with the bias, activation, gate and residual folded in.
#pragma once

#include "kernels/tile.h"

namespace nextok::NEXTOK_ISA {

// Covers the latency of memory at the rate that one core can read it.
constexpr int kPrefetchBytes = 2048;

NEXTOK_NOINLINE inline void finish(const Product& product, const float* sums, int first_row,
                                   int rows, int panel) {
  for (int row = first_row; row < first_row + rows; row++, sums += kPanel) {
    Floats left = load(sums), right = load(sums + kLanes);
    if (product.x_scales) {
      left = left * splat(product.x_scales[row]);
      right = right * splat(product.x_scales[row]);
    }
    if (product.bias) {
      left = left + load(product.bias + panel * kPanel);
      right = right + load(product.bias + panel * kPanel + kLanes);
    }
    float* y = product.y + row * product.y_stride;
    left = activate(product.activation, left);
    if (product.gated) {
      store(y + panel * kLanes, left * right);
      continue;
    }
    y += panel * kPanel;
    right = activate(product.activation, right);
    store(y, product.accumulate ? load(y) + left : left);
    store(y + kLanes, product.accumulate ? load(y + kLanes) + right : right);
  }
}

template <int Rows, class Input, class Weight>
NEXTOK_NOINLINE Prefetcher multiply_tile(const Product& product, int row, int panel,
                                         Prefetcher ahead) {
  const Panels& matrix = product.weights;
  auto* weights = reinterpret_cast<const Weight*>(matrix.data + panel * matrix.panel_bytes);
  const Input* x[Rows];
  NEXTOK_UNROLL
  for (int r = 0; r < Rows; r++) {
    x[r] = static_cast<const Input*>(product.x) + (row + r) * product.x_stride;
  }
  Tile<Rows> tile;
  if constexpr (sizeof(Weight) == 1) {
    for (int first = 0; first < matrix.inputs; first += kBlock, weights += kBlockBytes) {
      tile.add_block(x, first, weights, ahead);
    }
  } else {
    tile.add(x, 0, matrix.inputs, weights, ahead);
  }
  float sums[Rows * kPanel];
  NEXTOK_UNROLL
  for (int r = 0; r < Rows; r++) {
    store(sums + r * kPanel, tile.sums[r][0]);
    store(sums + r * kPanel + kLanes, tile.sums[r][1]);
  }
  finish(product, sums, row, Rows, panel);
  return ahead;
}

template <int MostRows, class Input, class Weight>
void multiply_panels(const Product& product, int first_row, int rows, int first, int last) {
  // One tile streams the weights just ahead of itself. Several tiles each fetch their share of the
  // next panel, so that memory and arithmetic overlap throughout.
  const Panels& matrix = product.weights;
  int tiles = groups_of(MostRows, rows);
  int turn_bytes = sizeof(Weight) == 1 ? kBlockBytes / (kBlock / 4) : kPanel * sizeof(Weight);
  size_t distance = tiles == 1 ? kPrefetchBytes : matrix.panel_bytes;
  for (int panel = first; panel < last; panel++) {
    Prefetcher ahead{
        reinterpret_cast<uintptr_t>(matrix.data) + panel * matrix.panel_bytes + distance,
        static_cast<uintptr_t>(groups_of(tiles, turn_bytes))};
    for_each_tile<MostRows>(rows, [&]<int Rows>(int row) {
      ahead = multiply_tile<Rows, Input, Weight>(product, first_row + row, panel, ahead);
    });
  }
}

inline void multiply(const Product& product, int first_row, int last_row, int first, int last) {
  int rows = last_row - first_row;
  switch (product.weights.format) {
    case Format::float32:
      return multiply_panels<kFloatRows, float, float>(product, first_row, rows, first, last);
    case Format::float16:
      return multiply_panels<kFloatRows, float, Half>(product, first_row, rows, first, last);
    case Format::bfloat16:
      return multiply_panels<kFloatRows, float, BFloat>(product, first_row, rows, first, last);
    case Format::int8:
      return multiply_panels<kIntegerRows, int16_t, int8_t>(product, first_row, rows, first, last);
  }
}

}  // namespace nextok::NEXTOK_ISA
