// The innermost loops: a few rows times one panel, with the sums held in registers.
#pragma once

#include "kernels/functions.h"

namespace nextok::NEXTOK_ISA {

// Asks for memory that will be needed soon, a little at each turn of a loop.
struct Prefetcher {
  uintptr_t address;
  uintptr_t step;

  template <int Streams>
  NEXTOK_INLINE void advance(ptrdiff_t gap_bytes) {
    NEXTOK_UNROLL
    for (int s = 0; s < Streams; s++) NEXTOK_PREFETCH(address + s * gap_bytes);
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

// Rows times `Streams` panels, each of which lies `gap` elements after the last.
template <int Rows, int Streams = 1>
struct Tile {
  Floats sums[Streams * Rows][2];  // by panel, then by row

  NEXTOK_INLINE Tile() {
    NEXTOK_UNROLL
    for (auto& pair : sums) pair[0] = pair[1] = splat(0);
  }

  // Adds x[r][first + i] * panel[i] for `count` inputs, prefetching once an input.
  template <class Weight>
  NEXTOK_INLINE void add(const float* const (&x)[Rows], ptrdiff_t first, int count,
                         const Weight* panel, Prefetcher& ahead, ptrdiff_t gap = 0) {
    for (ptrdiff_t i = first; i < first + count; i++, panel += kPanel) {
      ahead.advance<Streams>(gap * sizeof(Weight));
      NEXTOK_UNROLL
      for (int s = 0; s < Streams; s++) {
        Floats left, right;
        load_outputs(panel + s * gap, left, right);
        NEXTOK_UNROLL
        for (int r = 0; r < Rows; r++) {
          Floats input = splat(x[r][i]), *pair = sums[s * Rows + r];
          pair[0] = fma(left, input, pair[0]);
          pair[1] = fma(right, input, pair[1]);
        }
      }
    }
  }

  // Adds one block of int8 weights, prefetching once in four inputs. The integer sums are exact:
  // 64 products of 16 by 8 bits need 29.
  NEXTOK_INLINE void add_block(const int16_t* const (&x)[Rows], ptrdiff_t first,
                               const int8_t* block, Prefetcher& ahead, ptrdiff_t gap) {
    Sums exact[Streams * Rows][2] = {};
    for (ptrdiff_t i = first; i < first + kBlock; i += 8) {
      NEXTOK_UNROLL
      for (int step = 0; step < 8; step += 2, block += 2 * kPanel) {
        if (step % 4 == 0) ahead.advance<Streams>(gap);
        add_pair(exact, x, i + step, block, gap);
      }
    }
    add_scaled(exact, block, gap);
  }

  // The same, from only the listed inputs and the one after each. Returns the rest of the list.
  NEXTOK_INLINE const int32_t* add_listed(const int16_t* const (&x)[Rows], ptrdiff_t first,
                                          const int32_t* listed, const int8_t* block,
                                          Prefetcher& ahead, ptrdiff_t gap) {
    Sums exact[Streams * Rows][2] = {};
    ahead.advance<Streams>(gap);
    for (; *listed < first + kBlock; listed++) {
      add_pair(exact, x, *listed, block + (*listed - first) * kPanel, gap);
    }
    add_scaled(exact, block + kBlock * kPanel, gap);
    return listed;
  }

 private:
  static NEXTOK_INLINE void add_pair(Sums (&exact)[Streams * Rows][2],
                                     const int16_t* const (&x)[Rows], ptrdiff_t i,
                                     const int8_t* weights, ptrdiff_t gap) {
    NEXTOK_UNROLL
    for (int s = 0; s < Streams; s++) {
      Pairs left = load_pairs(weights + s * gap), right = load_pairs(weights + s * gap + kPanel);
      NEXTOK_UNROLL
      for (int r = 0; r < Rows; r++) {
        Pairs input = splat_pair(x[r] + i);
        Sums* pair = exact[s * Rows + r];
        pair[0] = dot(left, input, pair[0]);
        pair[1] = dot(right, input, pair[1]);
      }
    }
  }

  NEXTOK_INLINE void add_scaled(const Sums (&exact)[Streams * Rows][2], const int8_t* scales,
                                ptrdiff_t gap) {
    NEXTOK_UNROLL
    for (int j = 0; j < Streams * Rows; j++) {
      Floats left, right;
      load_pairs(reinterpret_cast<const BFloat*>(scales + j / Rows * gap), left, right);
      sums[j][0] = fma(to_floats(exact[j][0]), left, sums[j][0]);
      sums[j][1] = fma(to_floats(exact[j][1]), right, sums[j][1]);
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

// Covers `count` rows or panels in groups of nearly equal size: function<size>(first).
template <int Most, class Function>
NEXTOK_INLINE void for_each_group(int count, Function function) {
  for (int first = 0, groups = groups_of(Most, count); groups > 0; groups--) {
    int size = groups_of(groups, count - first);
    call_with_size<Most>(size, first, function);
    first += size;
  }
}

}  // namespace nextok::NEXTOK_ISA
