// The innermost loops: a few rows times a few panels, with the sums held in registers.
#pragma once

#include "kernels/vector.h"

namespace nextok::NEXTOK_ISA {

// Few rows leave registers free to read several panels side by side.
constexpr int streams_for(TileLimits limits, int rows) {
  int streams = kStreams;
  while (streams * rows > limits.sums) streams /= 2;
  return streams;
}

template <int Bits>
NEXTOK_INLINE Floats to_floats(const simd::Int* exact) {
  NEXTOK_EACH(simd::to_float<Bits>(exact[k]));
}

// Each `add` calls `prefetch` once for every input, or for every cache line of a block.
template <int Rows, int Streams>
struct Tile {
  Floats sums[Streams * Rows];  // by panel, then by row

  NEXTOK_INLINE Tile() {
    NEXTOK_UNROLL
    for (Floats& sum : sums) sum = splat(0);
  }

  // Adds x[r][first + i] * panels[s][i] for `count` inputs.
  template <class Weight, class Prefetch>
  NEXTOK_INLINE void add(const float* const (&x)[Rows], ptrdiff_t first,
                         const Weight* const (&panels)[Streams], int count, Prefetch& prefetch) {
    for (ptrdiff_t i = 0; i < count; i++) {
      prefetch(i);
      Floats weights[Streams];
      NEXTOK_UNROLL
      for (int s = 0; s < Streams; s++) weights[s] = load(panels[s] + i * kPanel);
      NEXTOK_UNROLL
      for (int r = 0; r < Rows; r++) {
        Floats input = splat(x[r][first + i]);
        NEXTOK_UNROLL
        for (int s = 0; s < Streams; s++)
          sums[s * Rows + r] = fma(weights[s], input, sums[s * Rows + r]);
      }
    }
  }

  // The same for `count` blocks. Within a block the sums are integers, and exact.
  template <int Bits, class Prefetch>
  NEXTOK_INLINE void add(const InputBlock* const (&x)[Rows], ptrdiff_t first,
                         const WeightBlock<Bits>* const (&panels)[Streams], int count,
                         Prefetch& prefetch) {
    for (ptrdiff_t b = first; b < first + count; b++) {
      simd::Int exact[Rows][kWide];
      NEXTOK_UNROLL
      for (int j = 0; j < Rows * kWide; j++) {
        exact[j / kWide][j % kWide] = simd::splat_int(&x[j / kWide][b].first_sum);
      }
      add_block<Bits>(exact, x, panels, b, prefetch);
      prefetch(b);
      NEXTOK_UNROLL
      for (int j = 0; j < Streams * Rows; j++) {
        int s = j / Rows, r = j % Rows;
        Floats scales = load(reinterpret_cast<const BFloat*>(panels[s][b].scales));
        sums[j] =
            fma(to_floats<Bits>(&exact[r][s * kRegisters]), scales * splat(x[r][b].scale), sums[j]);
      }
    }
  }

 private:
  static constexpr int kWide = Streams * kRegisters;
#ifdef NEXTOK_PAIRS_ROWS
  static constexpr int kPaired = Rows / 2 * 2;
#else
  static constexpr int kPaired = 0;
#endif

  template <int Bits, class Prefetch>
  static NEXTOK_INLINE void add_block(simd::Int (&exact)[Rows][kWide],
                                      const InputBlock* const (&x)[Rows],
                                      const WeightBlock<Bits>* const (&panels)[Streams],
                                      ptrdiff_t b, Prefetch& prefetch) {
    // Register k of the weights for inputs i + 4 * back onwards.
    auto weights_at = [&](ptrdiff_t i, int back, int k) {
      const int8_t* p =
          panels[k / kRegisters][b].values + i * kPanel * Bits / 8 + k % kRegisters * 4 * kLanes;
      if constexpr (Bits == 8) return simd::load_int(p + back * 4 * kPanel);
      return back ? simd::high_nibbles(simd::load_int(p)) : simd::low_nibbles(simd::load_int(p));
    };
    for (ptrdiff_t i = 0; i < kBlock; i += 8) {
      NEXTOK_UNROLL
      for (int back = 0; back < 2; back++) {
        if (Bits == 8 || !back) prefetch(b);
        simd::Int weights[kWide];
        NEXTOK_UNROLL
        for (int k = 0; k < kWide; k++) weights[k] = weights_at(i, back, k);
        NEXTOK_UNROLL
        for (int r = kPaired; r < Rows; r++) {
          simd::Int inputs = simd::load_inputs(x[r][b].values + i + 4 * back);
          NEXTOK_UNROLL
          for (int k = 0; k < kWide; k++)
            exact[r][k] = simd::dot<Bits>(exact[r][k], weights[k], inputs);
        }
      }
#ifdef NEXTOK_PAIRS_ROWS
      NEXTOK_UNROLL
      for (int j = 0; j < kPaired / 2 * kWide; j++) {
        int k = j % kWide, r = j / kWide * 2;
        if (i == 0) simd::transpose_pairs(exact[r][k], exact[r + 1][k]);
        simd::dot_pairs(exact[r][k], exact[r + 1][k], weights_at(i, 0, k), weights_at(i, 1, k),
                        x[r][b].values + i, x[r + 1][b].values + i);
        if (i == kBlock - 8) simd::transpose_pairs(exact[r][k], exact[r + 1][k]);
      }
#endif
    }
  }
};

template <int Size, class Function>
NEXTOK_INLINE void call_with_size(int size, int first, Function& function) {
  if constexpr (Size > 1) {
    if (size < Size) return call_with_size<Size - 1>(size, first, function);
  }
  function.template operator()<Size>(first);
}

// Covers `count` rows in groups of nearly equal size: function<size>(first).
template <int Most, class Function>
NEXTOK_INLINE void for_each_group(int count, Function function) {
  for (int first = 0, groups = groups_of(Most, count); groups > 0; groups--) {
    int size = groups_of(groups, count - first);
    call_with_size<Most>(size, first, function);
    first += size;
  }
}

}  // namespace nextok::NEXTOK_ISA
