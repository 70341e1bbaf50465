// AVX-512 and VNNI on any processor with AVX2, through SIMDe. It comes before the kernels.
#pragma once

#include <immintrin.h>

#include <type_traits>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// What SIMDe 0.7 lacks, by Intel's definitions.
namespace emulated {

template <class Result, class Vector, class Function>
Result by_halves(const Vector& a, Function function) {
  using In = std::conditional_t<sizeof a == 32, __m128i, __m256i>;
  const In* halves = reinterpret_cast<const In*>(&a);
  decltype(function(*halves)) results[] = {function(halves[0]), function(halves[1])};
  return __builtin_bit_cast(Result, results);
}

inline __m256i low_halves(const __m512i& a) {
  short halves[16];
  for (int i = 0; i < 16; i++)
    __builtin_memcpy(halves + i, reinterpret_cast<const char*>(&a) + 4 * i, 2);
  return __builtin_bit_cast(__m256i, halves);
}

inline __m512i widened_bytes(__m128i a) {
  __m256i halves[] = {_mm256_cvtepi8_epi32(a), _mm256_cvtepi8_epi32(_mm_srli_si128(a, 8))};
  return __builtin_bit_cast(__m512i, halves);
}

inline __m128i low_bytes(const __m512i& a) {
  char bytes[16];
  for (int i = 0; i < 16; i++) bytes[i] = reinterpret_cast<const char*>(&a)[4 * i];
  return __builtin_bit_cast(__m128i, bytes);
}

// Within each four units of `size` lanes, two bits of `order` say where a unit comes from.
inline __m512 shuffled(const __m512& a, int order, int size) {
  __m512 result;
  for (int i = 0; i < 16; i++) {
    int unit = i / size;
    result[i] = a[(unit / 4 * 4 + (order >> unit % 4 * 2 & 3)) * size + i % size];
  }
  return result;
}

}  // namespace emulated

#define _mm256_dpbusd_avx_epi32 _mm256_dpbusd_epi32
#define _mm512_cvtepi32_epi8 emulated::low_bytes
#define _mm512_cvtepi8_epi32 emulated::widened_bytes
#define _mm512_cvtepi32_epi16 emulated::low_halves
#define _mm512_cvtepu16_epi32(a) \
  emulated::by_halves<__m512i>(a, [](__m128i x) { return _mm256_cvtepu16_epi32(x); })
#define _mm512_cvtepi32_ps(a) \
  emulated::by_halves<__m512>(a, [](__m256i x) { return _mm256_cvtepi32_ps(x); })
#define _mm512_cvtph_ps(a) \
  emulated::by_halves<__m512>(a, [](__m128i x) { return _mm256_cvtph_ps(x); })
#define _mm512_cvtps_ph(a, rounding) \
  emulated::by_halves<__m256i>(a, [](__m256i x) { return _mm256_cvtps_ph(__m256(x), rounding); })
#define _mm512_permute_ps(a, order) emulated::shuffled(a, order, 1)
#define _mm512_shuffle_f32x4(a, same, order) emulated::shuffled(a, order, 4)
