// Reductions, ragged ends and elementary functions, on vectors.
#pragma once

#include <math.h>

#include NEXTOK_SIMD

namespace nextok::NEXTOK_ISA {

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int groups_of(int size, int count) { return (count + size - 1) / size; }

// The next vector of a row that has `left` values to go, completed with `fill`.
NEXTOK_INLINE Floats load_some(const float* p, int left, float fill = 0) {
  if (left >= kLanes) [[likely]]
    return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < left ? p[i] : fill;
  return load(lanes);
}

NEXTOK_INLINE void store_some(float* p, int left, Floats a) {
  if (left >= kLanes) [[likely]]
    return store(p, a);
  float lanes[kLanes];
  store(lanes, a);
  for (int i = 0; i < left; i++) p[i] = lanes[i];
}

inline float total(Floats a) {
  float x[kLanes];
  store(x, a);
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

inline float highest(Floats a) {
  float x[kLanes];
  store(x, a);
  auto top = [](float p, float q) { return p > q ? p : q; };
  return top(top(top(x[0], x[4]), top(x[2], x[6])), top(top(x[1], x[5]), top(x[3], x[7])));
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, good to 3e-7. Exactly 0 below -87.7; saturates at e^88.
NEXTOK_INLINE Floats exp(Floats x) {
  x = min(splat(88.0f), max(splat(-88.0f), x));
  Floats magic = splat(0x1.8p23f + 127);  // adding it leaves n + 127 in the lowest bits
  Floats biased = fma(x, splat(1.44269504f), magic), n = biased - magic;
  // ln(2) in two parts, the first so short that its product with n is exact.
  Floats r = fma(n, splat(-0x1.62e4p-1f), x);
  r = fma(n, splat(-1.42860677e-6f), r);
  Floats series = fma(splat(1.0f / 720), r, splat(1.0f / 120));
  series = fma(series, r, splat(1.0f / 24));
  series = fma(series, r, splat(1.0f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1));
  return fma(series, r, splat(1)) * shift_into_exponent(biased);
}

// x * Phi(x), with the normal tail from Abramowitz and Stegun 7.1.26 (error below 1.5e-7).
NEXTOK_INLINE Floats gelu(Floats x) {
  Floats t = splat(1) / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  Floats series = fma(splat(1.061405429f), t, splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  Floats tail = splat(0.5f) * series * t * exp(x * x * splat(-0.5f));
  return max(splat(0), x) - abs(x) * tail;
}

NEXTOK_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return max(splat(0), x);
    case Activation::relu_squared:
      return max(splat(0), x) * max(splat(0), x);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh: {  // (1 + tanh(u)) / 2 = 1 / (1 + e^-2u)
      Floats u = splat(0.79788456f) * fma(x * x * x, splat(0.044715f), x);
      return x / (splat(1) + exp(splat(-2) * u));
    }
    case Activation::silu:
      return x / (splat(1) + exp(splat(0) - x));
  }
  return x;
}

}  // namespace nextok::NEXTOK_ISA
