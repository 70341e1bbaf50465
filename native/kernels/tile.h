// The innermost loops: a few rows times one panel, with the sums held in registers.
#pragma once

#include "kernels/functions.h"

namespace nextok::NEXTOK_ISA {

// Asks for memory that will be needed soon, a little at each turn of a loop.
struct Prefetcher {
  uintptr_t address;
  uintptr_t step;

  NEXTOK_INLINE void advance() {
    NEXTOK_PREFETCH(address);
    address += step;
  }
};

template <class Weight>
NEXTOK_INLINE void load_outputs(const Weight* p, Floats& first, Floats& second) {
  first = load(p);
  second = load(p + kLanes);
}

NEXTOK_INLINE void load_outputs(const BFloat* p, Floats& first, Floats& second) {
  load_pairs(p, first, second);
}

template <int Rows>
struct Tile {
  Floats sums[Rows][2];

  NEXTOK_INLINE Tile() {
    NEXTOK_UNROLL
    for (int r = 0; r < Rows; r++) sums[r][0] = sums[r][1] = splat(0);
  }

  // Adds x[r][first + i] * panel[i] for `count` inputs, prefetching once an input.
  template <class Weight>
  NEXTOK_INLINE void add(const float* const (&x)[Rows], ptrdiff_t first, int count,
                         const Weight* panel, Prefetcher& ahead) {
    for (ptrdiff_t i = first; i < first + count; i++, panel += kPanel) {
      ahead.advance();
      Floats left, right;
      load_outputs(panel, left, right);
      NEXTOK_UNROLL
      for (int r = 0; r < Rows; r++) {
        Floats input = splat(x[r][i]);
        sums[r][0] = fma(left, input, sums[r][0]);
        sums[r][1] = fma(right, input, sums[r][1]);
      }
    }
  }

  // Adds one block of int8 weights, prefetching once in four inputs. The integer sums are exact:
  // 64 products of 16 by 8 bits need 29.
  NEXTOK_INLINE void add_block(const int16_t* const (&x)[Rows], ptrdiff_t first,
                               const int8_t* block, Prefetcher& ahead) {
    Sums exact[Rows][2] = {};
    for (ptrdiff_t i = first; i < first + kBlock; i += 8) {
      NEXTOK_UNROLL
      for (int pair = 0; pair < 4; pair++, block += 2 * kPanel) {
        if (pair % 2 == 0) ahead.advance();
        Pairs left = load_pairs(block), right = load_pairs(block + kPanel);
        NEXTOK_UNROLL
        for (int r = 0; r < Rows; r++) {
          Pairs input = splat_pair(x[r] + i + 2 * pair);
          exact[r][0] = dot(left, input, exact[r][0]);
          exact[r][1] = dot(right, input, exact[r][1]);
        }
      }
    }
    Floats left, right;
    load_pairs(reinterpret_cast<const BFloat*>(block), left, right);
    NEXTOK_UNROLL
    for (int r = 0; r < Rows; r++) {
      sums[r][0] = fma(to_floats(exact[r][0]), left, sums[r][0]);
      sums[r][1] = fma(to_floats(exact[r][1]), right, sums[r][1]);
    }
  }
};

// Covers `count` rows with tiles of nearly equal size: function<rows>(first row).
template <int Rows, class Function>
NEXTOK_INLINE void call_with_rows(int rows, int first, Function& function) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return call_with_rows<Rows - 1>(rows, first, function);
  }
  function.template operator()<Rows>(first);
}

template <int MostRows, class Function>
NEXTOK_INLINE void for_each_tile(int count, Function function) {
  for (int first = 0, tiles = groups_of(MostRows, count); tiles > 0; tiles--) {
    int rows = groups_of(tiles, count - first);
    call_with_rows<MostRows>(rows, first, function);
    first += rows;
  }
}

}  // namespace nextok::NEXTOK_ISA
