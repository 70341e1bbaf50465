// What a recurrent cell does with its sums.
#pragma once

#include "kernels/vector.h"

namespace nextok::NEXTOK_ISA {

// Far below the floor, the result would be denormal, which slows every matmul that reads it.
NEXTOK_INLINE Floats sigmoid(Floats x) {
  return splat(1) / (splat(1) + exp(splat(0) - max(splat(-30), x)));
}

NEXTOK_INLINE Floats tanh(Floats x) { return fma(splat(2), sigmoid(x + x), splat(-1)); }

inline void recur(const float* sums, int width, float* output, float* memory) {
  for (int i = 0; i < width; i += kPanel) {
    int left = width - i;
    auto sum = [&](int part) { return load_some(sums + part * width + i, left); };
    if (!memory) {
      store_some(output + i, left, tanh(sum(0)));
      continue;
    }
    Floats kept = fma(sigmoid(sum(1)), load_some(memory + i, left), sigmoid(sum(0)) * tanh(sum(2)));
    store_some(memory + i, left, kept);
    store_some(output + i, left, sigmoid(sum(3)) * tanh(kept));
  }
}

}  // namespace nextok::NEXTOK_ISA
