#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace nextok {

// Fills `indices` with those of the highest values, best first and the lower index first among
// equals. Minus infinity is never chosen, so it may shrink. It allocates nothing.
void keep_highest(std::span<const float> values, std::vector<int>& indices);

// The ascending indices of the fewest weights that hold `share` of the total, taking lower indices
// first among equals. The weights are not negative.
std::vector<int64_t> nucleus(std::span<const float> weights, double share);

}  // namespace nextok
