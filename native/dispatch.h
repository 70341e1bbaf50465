#pragma once

#include <vector>

#include "kernels.h"

namespace nextok {

// The instruction sets that this processor runs, fastest first.
std::vector<Kernels> available_kernels();

// The fastest of them, or the one that the environment variable NEXTOK_ISA names.
const Kernels& kernels();

}  // namespace nextok
