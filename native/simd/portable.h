// What the kernels need of an instruction set, here for any processor: a register is one number.
#pragma once

#include "simd/common.h"

namespace nextok::NEXTOK_ISA::simd {

constexpr int kLanes = 1;
constexpr TileLimits kFloatTile{2, 2}, kIntegerTile{1, 1};
constexpr size_t kCacheBytes = 192 << 10;  // of inputs, that stay in a core's second-level cache

using Float = float;
using Int = int32_t;

template <class To, class From>
NEXTOK_INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline Float splat(float x) { return x; }
inline Float load(const float* p) { return *p; }
// The exponents of float32 and float16 are biased by 127 and 15, which differ by 112.
inline Float load(const Half* p) {
  uint32_t bits = static_cast<uint32_t>(*p), magnitude = (bits & 0x7fff) << 13;
  uint32_t scaled = bits_as<uint32_t>(bits_as<float>(magnitude) * 0x1p112f);
  uint32_t not_finite = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return bits_as<float>((bits & 0x8000) << 16 | scaled | not_finite);
}
// The register that begins at output `first`, of a panel's 16 values in their order: 0, 8, 1, 9...
inline Float load(const BFloat* panel, int first) {
  return bits_as<float>(static_cast<uint32_t>(panel[first % 8 * 2 + first / 8]) << 16);
}
inline Float load(const int8_t* p) { return *p; }
inline Float load(const Narrow* p) { return bits_as<float>(static_cast<uint32_t>(*p) << 16); }
inline void store(Narrow* p, Float a) {
  *p = static_cast<Narrow>((bits_as<uint32_t>(a) + 0x8000) >> 16);
}
inline void store(float* p, Float a) { *p = a; }
// For NaN and values within the range of float16. Rounds to nearest, ties to even.
inline void store(Half* p, Float a) {
  uint32_t bits = bits_as<uint32_t>(a) & 0x7fffffff, sign = bits_as<uint32_t>(a) >> 16 & 0x8000;
  uint32_t normal = ((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10);
  // Floats from 0.5 to 1 have the spacing of subnormal halves, 2^-24, so the addition rounds.
  float size = bits_as<float>(bits);
  uint32_t subnormal = bits_as<uint32_t>(size + 0.5f) & 0x7ff;
  *p = static_cast<Half>(a != a ? 0x7e00 : sign | (size < 0x1p-14f ? subnormal : normal));
}
// The lowest byte of each value's bits.
inline void store_low_bytes(int8_t* p, Float a) { *p = static_cast<int8_t>(bits_as<uint32_t>(a)); }

inline Float add(Float a, Float b) { return a + b; }
inline Float sub(Float a, Float b) { return a - b; }
inline Float mul(Float a, Float b) { return a * b; }
inline Float div(Float a, Float b) { return a / b; }
inline Float fma(Float a, Float b, Float c) { return a * b + c; }
// On every instruction set, min and max pass on a NaN in their second argument.
inline Float min(Float a, Float b) { return a < b ? a : b; }
inline Float max(Float a, Float b) { return a > b ? a : b; }
inline Float abs(Float a) { return max(0 - a, a); }
inline Float shift_into_exponent(Float a) { return bits_as<float>(bits_as<uint32_t>(a) << 23); }
inline Float if_above(Float a, Float b) { return a > b ? a : 0; }
inline bool any_above(Float a, Float b) { return a > b; }
// Lane i takes the value of lane i ^ Distance.
template <int Distance>
Float swap(Float a);

// A lane of Int holds four bytes, of weights or of inputs, or one exact sum of their products.
inline Int load_int(const void* p) {
  Int a;
  std::memcpy(&a, p, sizeof a);
  return a;
}
inline Int splat_int(const void* p) { return load_int(p); }
inline Int load_inputs(const int8_t* p) { return splat_int(p); }  // four, as `dot` takes them
inline Int low_nibbles(Int a) { return a & 0x0f0f0f0f; }
inline Int high_nibbles(Int a) { return low_nibbles(a >> 4); }
// Puts `Count` bits of each byte of `planes`, from bit `First` on, above each nibble.
template <int First, int Count>
NEXTOK_INLINE Int with_high_bits(Int nibbles, Int planes) {
  return nibbles | (planes >> First & ((1 << Count) - 1) * 0x01010101) << 4;
}

// Fewer bits than 8 hold a weight plus half their range, and a byte its weight plus this.
constexpr int kByteOffset = 0;
// Whether `dot` saturates on int8 weights unless two neighbouring inputs sum to a byte's range.
constexpr bool kPairsSaturate = false;

// Where a block's sums start, so as to cancel those offsets. It is given the sum of the first two
// inputs in every four, and that of the rest.
template <int Bits>
int32_t first_sum(int32_t front, int32_t back) {
  return Bits < 8 ? -(1 << (Bits - 1)) * (front + back) : 0;
}
template <int Bits>
NEXTOK_INLINE Int dot(Int sums, Int weights, Int inputs) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += static_cast<int8_t>(weights >> shift) * static_cast<int8_t>(inputs >> shift);
  }
  return sums;
}
template <int Bits>
NEXTOK_INLINE Float to_float(Int sums) {
  return static_cast<float>(sums);
}

}  // namespace nextok::NEXTOK_ISA::simd
