// The operations of portable.h, in 64-bit Arm NEON, and perhaps dotprod and i8mm.
#pragma once

#include <arm_neon.h>

#include "simd/common.h"

namespace nextok::NEXTOK_ISA::simd {

constexpr int kLanes = 4;
// Of 32 registers, the sums take four a row.
constexpr TileLimits kFloatTile{6, 6}, kIntegerTile{4, 4};
constexpr size_t kCacheBytes = 192 << 10;

using Float = float32x4_t;
using Int = int32x4_t;

inline int8x16_t bytes(Int a) { return vreinterpretq_s8_s32(a); }

inline Float splat(float x) { return vdupq_n_f32(x); }
inline Int load_int(const void* p) {
  return vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(p)));
}
inline Float load(const float* p) { return vld1q_f32(p); }
inline Float load(const Half* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t*>(p))));
}
inline Float load(const BFloat* panel, int first) {
  Int pairs = load_int(panel + first % 8 * 2);
  return vreinterpretq_f32_s32(first < 8 ? vshlq_n_s32(pairs, 16)
                                         : vandq_s32(pairs, vdupq_n_s32(~0xffff)));
}
inline Float load(const int8_t* p) {
  int32_t four;
  std::memcpy(&four, p, sizeof four);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}
inline Float load(const Narrow* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(reinterpret_cast<const uint16_t*>(p)), 16));
}
inline void store(Narrow* p, Float a) {
  vst1_u16(reinterpret_cast<uint16_t*>(p), vrshrn_n_u32(vreinterpretq_u32_f32(a), 16));
}
inline void store(float* p, Float a) { vst1q_f32(p, a); }
inline void store(Half* p, Float a) {
  vst1_u8(reinterpret_cast<uint8_t*>(p), vreinterpret_u8_f16(vcvt_f16_f32(a)));
}
inline void store_low_bytes(int8_t* p, Float a) {
  int8x8_t low = vqtbl1_s8(vreinterpretq_s8_f32(a), vcreate_u8(0x0c080400));
  std::memcpy(p, &low, kLanes);
}

inline Float add(Float a, Float b) { return vaddq_f32(a, b); }
inline Float sub(Float a, Float b) { return vsubq_f32(a, b); }
inline Float mul(Float a, Float b) { return vmulq_f32(a, b); }
inline Float div(Float a, Float b) { return vdivq_f32(a, b); }
inline Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
inline Float min(Float a, Float b) { return vminq_f32(a, b); }
inline Float max(Float a, Float b) { return vmaxq_f32(a, b); }
inline Float abs(Float a) { return vabsq_f32(a); }
inline Float shift_into_exponent(Float a) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
}
inline Float if_above(Float a, Float b) { return vbslq_f32(vcgtq_f32(a, b), a, splat(0)); }
inline bool any_above(Float a, Float b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
template <int Distance>
NEXTOK_INLINE Float swap(Float a) {
  return Distance == 1 ? vrev64q_f32(a) : vextq_f32(a, a, 2);
}

inline Int splat_int(const void* p) {
  int32_t bits;
  std::memcpy(&bits, p, sizeof bits);
  return vdupq_n_s32(bits);
}
inline Int load_inputs(const int8_t* p) {
#ifdef __ARM_FEATURE_DOTPROD  // it reads one lane, which saves a broadcast
  return vreinterpretq_s32_s8(vcombine_s8(vld1_s8(p), vdup_n_s8(0)));  // a scale follows the last
#else
  return splat_int(p);
#endif
}
inline Int low_nibbles(Int a) { return vandq_s32(a, vdupq_n_s32(0x0f0f0f0f)); }
inline Int high_nibbles(Int a) {
  return vreinterpretq_s32_u8(vshrq_n_u8(vreinterpretq_u8_s32(a), 4));
}
template <int First, int Count>
NEXTOK_INLINE Int with_high_bits(Int nibbles, Int planes) {
  Int moved = vshlq_s32(planes, vdupq_n_s32(4 - First));
  return vbslq_s32(vdupq_n_u32(((1 << Count) - 1) * 0x10101010), moved, nibbles);
}

constexpr int kByteOffset = 0;
constexpr bool kPairsSaturate = false;

template <int Bits>
int32_t first_sum(int32_t front, int32_t back) {
  return Bits < 8 ? -(1 << (Bits - 1)) * (front + back) : 0;
}
template <int Bits>
NEXTOK_INLINE Int dot(Int sums, Int weights, Int inputs) {
  int8x16_t a = bytes(weights), b = bytes(inputs);
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_laneq_s32(sums, a, b, 0);
#else
  return vpadalq_s16(sums,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
template <int Bits>
NEXTOK_INLINE Float to_float(Int sums) {
  return vcvtq_f32_s32(sums);
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define NEXTOK_PAIRS_ROWS

// From a register for each of two rows to one for each two outputs, or back.
inline void transpose_pairs(Int& a, Int& b) {
  int64x2_t first = vreinterpretq_s64_s32(a), second = vreinterpretq_s64_s32(b);
  a = vreinterpretq_s32_s64(vzip1q_s64(first, second));
  b = vreinterpretq_s32_s64(vzip2q_s64(first, second));
}
// Eight inputs of two rows, times two registers of weights, into transposed sums.
inline void dot_pairs(Int& a, Int& b, Int front, Int back, const int8_t* x, const int8_t* y) {
  int8x16_t inputs = vcombine_s8(vld1_s8(x), vld1_s8(y));
  a = vmmlaq_s32(a, inputs, bytes(vzip1q_s32(front, back)));
  b = vmmlaq_s32(b, inputs, bytes(vzip2q_s32(front, back)));
}
#endif

}  // namespace nextok::NEXTOK_ISA::simd
