#pragma once

#include <span>
#include <vector>

namespace nextok {

// The indices of the `count` highest values, best first and the lower index first among equals.
// Minus infinity is never chosen, so there may be fewer.
std::vector<int> highest_indices(std::span<const float> values, size_t count);

}  // namespace nextok
