// Compiled once for each instruction set. The kernels call no templates of the standard library,
// whose copies the linker would share between instruction sets.
#include "kernels/attention.h"
#include "kernels/cell.h"
#include "kernels/matmul.h"
#include "kernels/norm.h"
#include "kernels/packing.h"
#include "kernels/selection.h"

#define NEXTOK_QUOTE(name) #name
#define NEXTOK_NAME(name) NEXTOK_QUOTE(name)

namespace nextok::NEXTOK_ISA {

extern const Kernels table = {
    .name = NEXTOK_NAME(NEXTOK_ISA),
    .pack = pack,
    .unpack = unpack,
    .quantise = quantise,
    .matmul = matmul,
    .normalise = normalise,
    .rotate = rotate,
    .prefetch = prefetch,
    .store_kv = store_kv,
    .attend = attend,
    .recur = recur,
    .log_sum_exp = log_sum_exp,
    .expectation = expectation,
    .find_above = find_above,
};

}  // namespace nextok::NEXTOK_ISA
