// What all instruction sets share. No functions here: the linker keeps one copy of an inline
// function, and that could be the one compiled for instructions that this processor lacks.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels.h"

#ifdef __GNUC__
#define NEXTOK_INLINE inline __attribute__((always_inline))
#define NEXTOK_NOINLINE __attribute__((noinline))
#define NEXTOK_UNROLL _Pragma("GCC unroll 16")
#define NEXTOK_PREFETCH(address) __builtin_prefetch(reinterpret_cast<const void*>(address))
#else
#define NEXTOK_INLINE __forceinline
#define NEXTOK_NOINLINE __declspec(noinline)
#define NEXTOK_UNROLL
#define NEXTOK_PREFETCH(address) static_cast<void>(address)
#endif

namespace nextok {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

}  // namespace nextok
