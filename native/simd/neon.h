// The vector operations of portable.h, in 64-bit Arm NEON. A vector is two registers.
#pragma once

#include <arm_neon.h>

#include "simd/common.h"

namespace nextok::neon {

// Of 32 registers, float sums take four a row and integer sums eight.
constexpr int kFloatRows = 6;
constexpr int kIntegerRows = 3;

struct Floats {
  float32x4_t low, high;
};

inline Floats splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
inline Floats load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }
inline Floats load(const Half* p) {
  float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8(reinterpret_cast<const uint8_t*>(p)));
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
inline void load_pairs(const BFloat* p, Floats& first, Floats& second) {
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(p);
  uint32x4_t low = vreinterpretq_u32_u8(vld1q_u8(bytes));
  uint32x4_t high = vreinterpretq_u32_u8(vld1q_u8(bytes + 16));
  uint32x4_t mask = vdupq_n_u32(0xffff0000);
  first = {vreinterpretq_f32_u32(vshlq_n_u32(low, 16)),
           vreinterpretq_f32_u32(vshlq_n_u32(high, 16))};
  second = {vreinterpretq_f32_u32(vandq_u32(low, mask)),
            vreinterpretq_f32_u32(vandq_u32(high, mask))};
}
inline void store(float* p, Floats a) {
  vst1q_f32(p, a.low);
  vst1q_f32(p + 4, a.high);
}
inline void store(Half* p, Floats a) {
  float16x8_t halves = vcvt_high_f16_f32(vcvt_f16_f32(a.low), a.high);
  vst1q_u8(reinterpret_cast<uint8_t*>(p), vreinterpretq_u8_f16(halves));
}
inline void store(int16_t* p, Floats a) {
  vst1q_s16(p, vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a.low)), vcvtnq_s32_f32(a.high)));
}

inline Floats operator+(Floats a, Floats b) {
  return {vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)};
}
inline Floats operator-(Floats a, Floats b) {
  return {vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high)};
}
inline Floats operator*(Floats a, Floats b) {
  return {vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)};
}
inline Floats operator/(Floats a, Floats b) {
  return {vdivq_f32(a.low, b.low), vdivq_f32(a.high, b.high)};
}
inline Floats fma(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
inline Floats min(Floats a, Floats b) {
  return {vminq_f32(a.low, b.low), vminq_f32(a.high, b.high)};
}
inline Floats max(Floats a, Floats b) {
  return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)};
}
inline Floats abs(Floats a) { return {vabsq_f32(a.low), vabsq_f32(a.high)}; }
inline Floats shift_into_exponent(Floats a) {
  return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.low), 23)),
          vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.high), 23))};
}
inline bool any_above(Floats a, Floats b) {
  return vmaxvq_u32(vorrq_u32(vcgtq_f32(a.low, b.low), vcgtq_f32(a.high, b.high)));
}

struct Pairs {
  int16x8_t low, high;
};
// The two products of a pair stay apart until to_floats, so that a product is one instruction.
struct Sums {
  int32x4_t a, b, c, d;
};

inline Pairs load_pairs(const int8_t* p) {
  int8x16_t bytes = vld1q_s8(p);
  return {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
}
inline Pairs splat_pair(const int16_t* p) {
  int32_t bits;
  std::memcpy(&bits, p, sizeof bits);
  int16x8_t pair = vreinterpretq_s16_s32(vdupq_n_s32(bits));
  return {pair, pair};
}
inline Sums dot(Pairs a, Pairs b, Sums sums) {
  return {vmlal_s16(sums.a, vget_low_s16(a.low), vget_low_s16(b.low)),
          vmlal_high_s16(sums.b, a.low, b.low),
          vmlal_s16(sums.c, vget_low_s16(a.high), vget_low_s16(b.high)),
          vmlal_high_s16(sums.d, a.high, b.high)};
}
inline Floats to_floats(Sums sums) {
  return {vcvtq_f32_s32(vpaddq_s32(sums.a, sums.b)), vcvtq_f32_s32(vpaddq_s32(sums.c, sums.d))};
}

}  // namespace nextok::neon
