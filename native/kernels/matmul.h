// Matmuls, with the bias, activation, gate and residual folded in.
#pragma once

#include "kernels/tile.h"

namespace nextok::NEXTOK_ISA {

// Covers the latency of memory at the rate that one core can read it.
constexpr int kPrefetchBytes = 2048;

NEXTOK_INLINE float* result(const Matmul& job, int row, int panel) {
  return job.y + row * job.y_stride + panel * (job.gated ? kLanes : kPanel);
}

NEXTOK_NOINLINE inline void finish(const Matmul& shared, const float* sums, int first_row, int rows,
                                   int panel) {
  const Matmul job = shared;  // or each vector store would force its fields to be read again
  Floats left_bias = splat(0), right_bias = splat(0);
  if (job.bias) load_outputs(job.bias + panel * kPanel, left_bias, right_bias);
  float* y = result(job, first_row, panel);
  for (int row = first_row; row < first_row + rows; row++, sums += kPanel, y += job.y_stride) {
    Floats scale = splat(job.x_scales ? job.x_scales[row] : 1);
    Floats left = fma(load(sums), scale, left_bias);
    Floats right = fma(load(sums + kLanes), scale, right_bias);
    if (job.gated) {
      store(y, activate(job.activation, left) * right);
      continue;
    }
    if (job.activation != Activation::none) {
      left = activate(job.activation, left), right = activate(job.activation, right);
    }
    store(y, job.accumulate ? load(y) + left : left);
    store(y + kLanes, job.accumulate ? load(y + kLanes) + right : right);
  }
}

// Rows from `row`, times `Streams` panels that lie `step` apart.
template <int Rows, int Streams, class Input, class Weight, bool Sparse = false>
NEXTOK_NOINLINE Prefetcher matmul_tile(const Matmul& job, int row, int panel, int step,
                                       Prefetcher ahead) {
  const Panels& matrix = job.weights;
  auto* weights = reinterpret_cast<const Weight*>(matrix.data + panel * matrix.panel_bytes);
  ptrdiff_t gap = step * matrix.panel_bytes / sizeof(Weight);
  const Input* x[Rows];
  NEXTOK_UNROLL
  for (int r = 0; r < Rows; r++) {
    x[r] = static_cast<const Input*>(job.x) + (row + r) * job.x_stride;
    // Many rows of results are more streams than a processor follows by itself.
    NEXTOK_PREFETCH(result(job, row + r, panel));
  }
  Tile<Rows, Streams> tile;
  if constexpr (Sparse) {
    const int32_t* listed = job.nonzero + row * job.nonzero_stride;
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
    finish(job, sums + s * Rows * kPanel, row, Rows, panel + s * step);
  }
  return ahead;
}

inline Prefetcher prefetcher(const Panels& matrix, int panel, size_t distance, int step) {
  return {reinterpret_cast<uintptr_t>(matrix.data) + panel * matrix.panel_bytes + distance,
          static_cast<uintptr_t>(step)};
}

template <int MostRows, class Input, class Weight>
void matmul_as(const Matmul& job, const Part& part) {
  constexpr int kTurnBytes =
      sizeof(Weight) == 1 ? kBlockBytes / (kBlock / 4) : kPanel * sizeof(Weight);
  const Panels& matrix = job.weights;

  // Few rows wait for memory. Their spare registers read several panels side by side.
  auto in_streams = [&]<int Rows>(int) {
    for_each_group<smaller(kStreams, MostRows / Rows)>(part.panels, [&]<int Streams>(int index) {
      int panel = part.first_panel + index * part.step;
      matmul_tile<Rows, Streams, Input, Weight>(
          job, part.first_row, panel, part.step,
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
      ahead = matmul_tile<Rows, 1, Input, Weight>(job, part.first_row + row, panel, 0, ahead);
    });
  }
}

// A row at a time, since each skips other inputs. Meanwhile the rows fetch the next panels.
inline void matmul_sparse(const Matmul& job, const Part& part) {
  for_each_group<smaller(kStreams, kIntegerRows)>(part.panels, [&]<int Streams>(int index) {
    int panel = part.first_panel + index * part.step;
    Prefetcher ahead =
        prefetcher(job.weights, panel + Streams * part.step, 0, groups_of(part.rows, kBlockBytes));
    for (int row = part.first_row; row < part.first_row + part.rows; row++) {
      ahead = matmul_tile<1, Streams, int16_t, int8_t, true>(job, row, panel, part.step, ahead);
    }
  });
}

inline void matmul(const Matmul& job, const Part& part) {
  if (job.nonzero) return matmul_sparse(job, part);
  switch (job.weights.format) {
    case Format::float32:
      return matmul_as<kFloatRows, float, float>(job, part);
    case Format::float16:
      return matmul_as<kFloatRows, float, Half>(job, part);
    case Format::bfloat16:
      return matmul_as<kFloatRows, float, BFloat>(job, part);
    case Format::int8:
      return matmul_as<kIntegerRows, int16_t, int8_t>(job, part);
  }
}

}  // namespace nextok::NEXTOK_ISA
