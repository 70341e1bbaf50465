#pragma once

#include "kernels/vector.h"

namespace nextok::NEXTOK_ISA {

inline void normalise(const float* x, float* y, int count, const float* weight, const float* bias,
                      float epsilon) {
  float mean = 0;
  if (bias) {
    Floats sum = splat(0);
    for (int i = 0; i < count; i += kPanel) sum = sum + load_some(x + i, count - i);
    mean = total(sum) / count;
  }
  Floats squares = splat(0);
  for (int i = 0; i < count; i += kPanel) {
    Floats centred = load_some(x + i, count - i, mean) - splat(mean);
    squares = fma(centred, centred, squares);
  }
  Floats scale = splat(1 / sqrtf(total(squares) / count + epsilon));
  for (int i = 0; i < count; i += kPanel) {
    int left = count - i;
    Floats scaled = (load_some(x + i, left) - splat(mean)) * scale * load_some(weight + i, left);
    store_some(y + i, left, bias ? scaled + load_some(bias + i, left) : scaled);
  }
}

}  // namespace nextok::NEXTOK_ISA
