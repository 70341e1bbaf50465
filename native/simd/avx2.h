// The vector operations of portable.h, in AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "simd/common.h"

namespace nextok::avx2 {

// Of 16 registers, the sums take two a row; weights and a broadcast input need the rest.
constexpr int kFloatRows = 6;
constexpr int kIntegerRows = 4;

struct Floats {
  __m256 v;
};

inline Floats splat(float x) { return {_mm256_set1_ps(x)}; }
inline Floats load(const float* p) { return {_mm256_loadu_ps(p)}; }
inline Floats load(const Half* p) {
  return {_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}
inline void load_pairs(const BFloat* p, Floats& first, Floats& second) {
  __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
  first = {_mm256_castsi256_ps(_mm256_slli_epi32(bits, 16))};
  second = {_mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(~0xffff)))};
}
inline void store(float* p, Floats a) { _mm256_storeu_ps(p, a.v); }
inline void store(Half* p, Floats a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}
inline void store(int16_t* p, Floats a) {
  __m256i ints = _mm256_cvtps_epi32(a.v);
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), shorts);
}

inline Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.v, b.v)}; }
inline Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.v, b.v)}; }
inline Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.v, b.v)}; }
inline Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.v, b.v)}; }
inline Floats fma(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
inline Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.v, b.v)}; }
inline Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.v, b.v)}; }
inline Floats abs(Floats a) { return {_mm256_andnot_ps(_mm256_set1_ps(-0.0f), a.v)}; }
inline Floats shift_into_exponent(Floats a) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.v), 23))};
}
inline bool any_above(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a.v, b.v, _CMP_GT_OQ));
}

struct Pairs {
  __m256i v;
};
struct Sums {
  __m256i v;
};

inline Pairs load_pairs(const int8_t* p) {
  return {_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}
inline Pairs splat_pair(const int16_t* p) {
  float bits;  // a float broadcast is a plain load; the integer one also takes a shuffle port
  std::memcpy(&bits, p, sizeof bits);
  return {_mm256_castps_si256(_mm256_set1_ps(bits))};
}
inline Sums dot(Pairs a, Pairs b, Sums sums) {
  __m256i result = _mm256_add_epi32(sums.v, _mm256_madd_epi16(a.v, b.v));
#ifdef __GNUC__
  asm("" : "+x"(result));  // or gcc reorders the unrolled sums and runs out of registers
#endif
  return {result};
}
inline Floats to_floats(Sums sums) { return {_mm256_cvtepi32_ps(sums.v)}; }

}  // namespace nextok::avx2
