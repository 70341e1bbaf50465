#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace nextok {

// Fills `indices` with those of the highest values, best first and the lower index first among
// equals. Minus infinity is never chosen, so it may shrink. It allocates nothing.
void keep_highest(std::span<const float> values, std::vector<int>& indices);

// Divides the positive scores at `ids` by `penalty` and multiplies the others, adds `added`, which
// has one value for all or one for each, and keeps the results within `largest` of zero. Minus
// infinity stays so.
void penalise(std::span<float> scores, std::span<const int64_t> ids, float penalty,
              std::span<const double> added, double largest);

// Counts the fewest weights that hold `share` of the total, taking lower indices first among
// equals. They are from 0 to 1. `indices` and `kept` have room for all, and get those in order.
size_t nucleus(std::span<const float> weights, double share, int64_t* indices, float* kept);

// The index at which the running sum of the weights passes the share `uniform` of their total.
int64_t draw(std::span<const float> weights, double uniform);

}  // namespace nextok
