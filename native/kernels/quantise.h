// Blocks of 64 weights or inputs as small integers and a scale.
#pragma once

#include "kernels/vector.h"

namespace nextok::NEXTOK_ISA {

// Adding this rounds a float to an integer, and leaves that in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

// Stores values that lie within a byte's range, rounded, and returns them so.
NEXTOK_INLINE Floats store_rounded(Floats x, int8_t* bytes) {
  Floats biased = x + splat(kRounder);
  for (int k = 0; k < kRegisters; k++) simd::store_low_bytes(bytes + k * kLanes, biased.part[k]);
  return biased - splat(kRounder);
}

struct Block {
  static constexpr int kVectors = kBlock / kPanel;
  Floats v[kVectors];

  // The Hadamard transform, which spreads an outlier over the whole block. Twice multiplies by 64.
  NEXTOK_INLINE void rotate() {
    NEXTOK_UNROLL
    for (Floats& x : v) x = butterfly<1>(butterfly<2>(butterfly<4>(butterfly<8>(x))));
    Floats a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
    v[0] = a + c, v[1] = b + d, v[2] = a - c, v[3] = b - d;
  }

  // The largest magnitude, or NaN unless all values are finite, so that rounding hides no fault.
  // With `pairs`, the sums of neighbours count too.
  NEXTOK_INLINE float magnitude(bool pairs = false) const {
    Floats most = splat(0);
    NEXTOK_UNROLL
    for (Floats x : v) most = max(most, pairs ? max(abs(x + swap<1>(x)), abs(x)) : abs(x));
    // Rotation has spread a NaN to every value. This makes one of infinity too.
    float peak = highest(most);
    return peak + (peak - peak);
  }

  // Stores each value over `scale`, rounded and within the bounds. Returns their sums by lane.
  template <bool Clamps>
  NEXTOK_INLINE Floats round(float scale, int8_t* rounded) const {
    Floats inverse = splat(fabsf(scale) > 1e-37f ? 1 / scale : 0), sums = splat(0);
    NEXTOK_UNROLL
    for (int i = 0; i < kVectors; i++) {
      Floats steps = Clamps ? within_int4(v[i] * inverse) : v[i] * inverse;
      sums = sums + store_rounded(steps, rounded + i * kPanel);
    }
    return sums;
  }

  // The 4-bit scale of least squared error, among those that put the peak near either end.
  float int4_scale() const {
    float peak = magnitude(), best = 0, best_fit = 0;
    if (!(peak > 1e-30f)) return peak;
    Block unit;
    for (int i = 0; i < kVectors; i++) unit.v[i] = v[i] * splat(1 / peak);
    for (int trial = 0; trial < 24; trial++) {
      Floats inverse = splat((trial % 2 ? 1 : -1) * (6.75f + trial / 2 * 0.25f));
      Floats products = splat(0), squares = splat(0);
      NEXTOK_UNROLL
      for (Floats x : unit.v) {
        Floats steps = within_int4(x * inverse) + splat(kRounder) - splat(kRounder);
        products = fma(steps, x, products), squares = fma(steps, steps, squares);
      }
      float product = total(products), scale = product / total(squares), fit = scale * product;
      best = fit > best_fit ? scale : best, best_fit = fit > best_fit ? fit : best_fit;
    }
    return best * peak;
  }

 private:
  static NEXTOK_INLINE Floats within_int4(Floats x) { return min(splat(7), max(splat(-8), x)); }

  template <int Distance>
  static NEXTOK_INLINE Floats butterfly(Floats x) {
    float signs[kPanel];
    NEXTOK_UNROLL
    for (int i = 0; i < kPanel; i++) signs[i] = i & Distance ? -1 : 1;
    return fma(x, load(signs), swap<Distance>(x));
  }
};

NEXTOK_INLINE int32_t rounded_lane(Floats x, int index) {
  float biased = lane(x, index) + kRounder;
  uint32_t bits;
  std::memcpy(&bits, &biased, sizeof bits);
  return static_cast<int16_t>(bits);
}

// From the sums of some rounded inputs, by lane.
template <int Bits>
NEXTOK_INLINE int32_t first_sum(Floats sums) {
  sums = sums + swap<8>(sums), sums = sums + swap<4>(sums), sums = sums + swap<1>(sums);
  return simd::first_sum<Bits>(rounded_lane(sums, 0), rounded_lane(sums, 2));
}

inline void quantise_blocks(const Panels& matrix, const float* x, InputBlock* blocks) {
  for (int first = 0; first < matrix.inputs; first += kBlock, blocks++) {
    Block block;
    NEXTOK_UNROLL
    for (int i = 0; i < Block::kVectors; i++) {
      int at = first + i * kPanel;
      block.v[i] = load_some(x + at, matrix.inputs - at) * load(matrix.factors + at);
    }
    block.rotate();
    bool pairs = simd::kPairsSaturate && matrix.format == Format::int8;
    blocks->scale = block.magnitude(pairs) * (1.0f / 127);
    Floats sums = block.round<false>(blocks->scale, blocks->values);
    blocks->first_sum = matrix.format == Format::int8 ? first_sum<8>(sums) : first_sum<4>(sums);
  }
}

}  // namespace nextok::NEXTOK_ISA
