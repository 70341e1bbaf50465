// The kernels' one vector type, 16 floats in as many registers as that takes, and its functions.
#pragma once

#include <math.h>

#include NEXTOK_SIMD

namespace nextok::NEXTOK_ISA {

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int groups_of(int size, int count) { return (count + size - 1) / size; }

using simd::kLanes;
constexpr int kRegisters = kPanel / kLanes;

struct Floats {
  simd::Float part[kRegisters];
};

// A vector whose register k is the expression.
#define NEXTOK_EACH(expression)                                     \
  Floats result;                                                    \
  for (int k = 0; k < kRegisters; k++) result.part[k] = expression; \
  return result

NEXTOK_INLINE Floats splat(float x) { NEXTOK_EACH(simd::splat(x)); }
NEXTOK_INLINE Floats load(const float* p) { NEXTOK_EACH(simd::load(p + k * kLanes)); }
NEXTOK_INLINE Floats load(const Half* p) { NEXTOK_EACH(simd::load(p + k * kLanes)); }
NEXTOK_INLINE Floats load(const BFloat* p) { NEXTOK_EACH(simd::load(p, k * kLanes)); }
NEXTOK_INLINE Floats load(const Narrow* p) { NEXTOK_EACH(simd::load(p + k * kLanes)); }
NEXTOK_INLINE Floats load(const int8_t* p) { NEXTOK_EACH(simd::load(p + k * kLanes)); }
NEXTOK_INLINE Floats operator+(Floats a, Floats b) { NEXTOK_EACH(simd::add(a.part[k], b.part[k])); }
NEXTOK_INLINE Floats operator-(Floats a, Floats b) { NEXTOK_EACH(simd::sub(a.part[k], b.part[k])); }
NEXTOK_INLINE Floats operator*(Floats a, Floats b) { NEXTOK_EACH(simd::mul(a.part[k], b.part[k])); }
NEXTOK_INLINE Floats operator/(Floats a, Floats b) { NEXTOK_EACH(simd::div(a.part[k], b.part[k])); }
NEXTOK_INLINE Floats min(Floats a, Floats b) { NEXTOK_EACH(simd::min(a.part[k], b.part[k])); }
NEXTOK_INLINE Floats max(Floats a, Floats b) { NEXTOK_EACH(simd::max(a.part[k], b.part[k])); }
NEXTOK_INLINE Floats abs(Floats a) { NEXTOK_EACH(simd::abs(a.part[k])); }
NEXTOK_INLINE Floats fma(Floats a, Floats b, Floats c) {
  NEXTOK_EACH(simd::fma(a.part[k], b.part[k], c.part[k]));
}
NEXTOK_INLINE Floats shift_into_exponent(Floats a) {
  NEXTOK_EACH(simd::shift_into_exponent(a.part[k]));
}
NEXTOK_INLINE Floats if_above(Floats a, float threshold) {
  NEXTOK_EACH(simd::if_above(a.part[k], simd::splat(threshold)));
}
// Lane i takes the value of lane i ^ Distance.
template <int Distance>
NEXTOK_INLINE Floats swap(Floats a) {
  if constexpr (Distance < kLanes) {
    NEXTOK_EACH(simd::swap<Distance>(a.part[k]));
  } else {
    NEXTOK_EACH(a.part[k ^ Distance / kLanes]);
  }
}

template <class Stored>
NEXTOK_INLINE void store(Stored* p, Floats a) {
  for (int k = 0; k < kRegisters; k++) simd::store(p + k * kLanes, a.part[k]);
}
NEXTOK_INLINE bool any_above(Floats a, float threshold) {
  simd::Float most = a.part[0];
  for (int k = 1; k < kRegisters; k++) most = simd::max(most, a.part[k]);
  return simd::any_above(most, simd::splat(threshold));
}
NEXTOK_INLINE float lane(Floats a, int index) {
  float lanes[kPanel];
  store(lanes, a);
  return lanes[index];
}

// The next vector of a row that has `left` values to go, completed with `fill`.
NEXTOK_INLINE Floats load_some(const float* p, int left, float fill = 0) {
  if (left >= kPanel) [[likely]]
    return load(p);
  float lanes[kPanel];
  store(lanes, splat(fill));
  if (left > 0) std::memcpy(lanes, p, left * sizeof(float));
  return load(lanes);
}

NEXTOK_INLINE void store_some(float* p, int left, Floats a) {
  if (left >= kPanel) [[likely]]
    return store(p, a);
  float lanes[kPanel];
  store(lanes, a);
  if (left > 0) std::memcpy(p, lanes, left * sizeof(float));
}

NEXTOK_INLINE float total(Floats a) {
  a = a + swap<8>(a), a = a + swap<4>(a), a = a + swap<2>(a);
  return lane(a + swap<1>(a), 0);
}

NEXTOK_INLINE float highest(Floats a) {
  a = max(a, swap<8>(a)), a = max(a, swap<4>(a)), a = max(a, swap<2>(a));
  return lane(max(a, swap<1>(a)), 0);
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
