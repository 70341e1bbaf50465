// One block of the quantised matmul's innermost loop, for llvm-mca to read.
#include "kernels/tile.h"

using namespace nextok;
using namespace nextok::NEXTOK_ISA;

constexpr int kRows = simd::kIntegerTile.rows, kWide = streams_for(simd::kIntegerTile, kRows);

void block(Tile<kRows, kWide>& tile, const InputBlock* const (&x)[kRows],
           const WeightBlock<BITS>* const (&panels)[kWide]) {
  auto prefetch = [](ptrdiff_t) {};
  tile.add(x, 0, panels, 1, prefetch);
}

extern const int products = kRows * kWide * kPanel * kBlock;
