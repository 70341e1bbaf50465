#include "dispatch.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(NEXTOK_HAS_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#endif

namespace nextok {

namespace avx2 {
extern const Kernels table;
}
namespace neon {
extern const Kernels table;
}
namespace portable {
extern const Kernels table;
}

namespace {

#ifdef NEXTOK_HAS_AVX2
bool runs_avx2() {
#ifdef _MSC_VER
  int basic[4], extended[4];
  __cpuid(basic, 1);
  __cpuidex(extended, 7, 0);
  constexpr int fma_and_xsave = 1 << 12 | 1 << 27;
  return (basic[2] & fma_and_xsave) == fma_and_xsave && (extended[1] & 1 << 5) &&
         (_xgetbv(0) & 6) == 6;
#else
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C predates both
#endif
}
#endif

const Kernels& choose() {
  const char* wanted = std::getenv("NEXTOK_ISA");
  std::string names;
  for (const Kernels* candidate : available_kernels()) {
    if (!wanted || !*wanted || std::string(wanted) == candidate->name) return *candidate;
    names += (names.empty() ? "" : " or ") + std::string(candidate->name);
  }
  throw std::invalid_argument(
      "NEXTOK_ISA names an instruction set that this processor lacks; use " + names + ".");
}

}  // namespace

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> available;
#ifdef NEXTOK_HAS_AVX2
  if (runs_avx2()) available.push_back(&avx2::table);
#endif
#ifdef NEXTOK_HAS_NEON
  available.push_back(&neon::table);
#endif
  available.push_back(&portable::table);
  return available;
}

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace nextok
