// The vector operations that the kernels are written in, as plain loops for any processor.
#pragma once

#include <bit>

#include "simd/common.h"

namespace nextok::portable {

// Rows in a tile of a job.
constexpr int kFloatRows = 2;
constexpr int kIntegerRows = 2;

struct Floats {
  float lane[kLanes];
};

template <class Function>
NEXTOK_INLINE Floats lanes(Function function) {
  Floats result;
  for (int i = 0; i < kLanes; i++) result.lane[i] = function(i);
  return result;
}

inline float widen(BFloat x) { return std::bit_cast<float>(static_cast<uint32_t>(x) << 16); }

// The exponents of float32 and float16 are biased by 127 and 15, which differ by 112.
inline float widen(Half x) {
  uint32_t bits = static_cast<uint32_t>(x), magnitude = (bits & 0x7fff) << 13;
  uint32_t scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112f);
  uint32_t not_finite = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return std::bit_cast<float>((bits & 0x8000) << 16 | scaled | not_finite);
}

// For NaN and values within the range of float16. Rounds to nearest, ties to even.
inline Half narrow(float x) {
  if (x != x) return Half{0x7e00};
  uint32_t bits = std::bit_cast<uint32_t>(x), sign = bits >> 16 & 0x8000;
  bits &= 0x7fffffff;
  if (float size = std::bit_cast<float>(bits); size < 0x1p-14f) {
    // Subnormal: floats from 0.5 to 1 have the same spacing, 2^-24, so the addition rounds.
    return static_cast<Half>(sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7ff));
  }
  bits += 0xfff + (bits >> 13 & 1);
  return static_cast<Half>(sign | ((bits >> 13) - (112 << 10)));
}

inline Floats splat(float x) {
  return lanes([&](int) { return x; });
}
inline Floats load(const float* p) {
  return lanes([&](int i) { return p[i]; });
}
inline Floats load(const Half* p) {
  return lanes([&](int i) { return widen(p[i]); });
}
// Eight pairs: the first of each pair, and the second.
inline void load_pairs(const BFloat* p, Floats& first, Floats& second) {
  first = lanes([&](int i) { return widen(p[2 * i]); });
  second = lanes([&](int i) { return widen(p[2 * i + 1]); });
}
inline void store(float* p, Floats a) { std::memcpy(p, a.lane, sizeof a); }
inline void store(Half* p, Floats a) {
  for (int i = 0; i < kLanes; i++) p[i] = narrow(a.lane[i]);
}
// Rounds values within the range of int16. After adding 1.5 * 2^23, the low bits are the integer.
inline void store(int16_t* p, Floats a) {
  for (int i = 0; i < kLanes; i++) {
    p[i] = static_cast<int16_t>(std::bit_cast<uint32_t>(a.lane[i] + 0x1.8p23f));
  }
}

inline Floats operator+(Floats a, Floats b) {
  return lanes([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline Floats operator-(Floats a, Floats b) {
  return lanes([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline Floats operator*(Floats a, Floats b) {
  return lanes([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline Floats operator/(Floats a, Floats b) {
  return lanes([&](int i) { return a.lane[i] / b.lane[i]; });
}
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// On every instruction set, min and max pass on a NaN in their second argument.
inline Floats min(Floats a, Floats b) {
  return lanes([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Floats max(Floats a, Floats b) {
  return lanes([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Floats abs(Floats a) { return max(splat(0) - a, a); }
inline Floats shift_into_exponent(Floats a) {
  return lanes(
      [&](int i) { return std::bit_cast<float>(std::bit_cast<uint32_t>(a.lane[i]) << 23); });
}
inline bool any_above(Floats a, Floats b) {
  bool any = false;
  for (int i = 0; i < kLanes; i++) any |= a.lane[i] > b.lane[i];
  return any;
}

// Eight pairs of int16, and eight exact sums of their products.
struct Pairs {
  int16_t lane[2 * kLanes];
};
struct Sums {
  int32_t lane[2 * kLanes];
};

inline Pairs load_pairs(const int8_t* p) {
  Pairs pairs;
  for (int i = 0; i < 2 * kLanes; i++) pairs.lane[i] = p[i];
  return pairs;
}
inline Pairs splat_pair(const int16_t* p) {
  Pairs pairs;
  for (int i = 0; i < kLanes; i++) std::memcpy(pairs.lane + 2 * i, p, 2 * sizeof *p);
  return pairs;
}
inline Sums dot(Pairs a, Pairs b, Sums sums) {
  for (int i = 0; i < 2 * kLanes; i++) sums.lane[i] += a.lane[i] * b.lane[i];
  return sums;
}
inline Floats to_floats(Sums sums) {
  return lanes([&](int i) { return static_cast<float>(sums.lane[2 * i] + sums.lane[2 * i + 1]); });
}

}  // namespace nextok::portable
