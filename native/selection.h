#pragma once

#include <span>
#include <vector>

namespace nextok {

// Fills `indices` with those of the highest values, best first and the lower index first among
// equals. Minus infinity is never chosen, so it may shrink. It allocates nothing.
void keep_highest(std::span<const float> values, std::vector<int>& indices);

}  // namespace nextok
