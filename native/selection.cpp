#include "selection.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "dispatch.h"

namespace nextok {

void keep_highest(std::span<const float> values, std::vector<int>& indices) {
  auto better = [&](int a, int b) {
    return values[a] != values[b] ? values[a] > values[b] : a < b;
  };
  int size = static_cast<int>(values.size());
  size_t count = indices.size();
  if (count == 0) return;
  std::vector<int>& heap = indices;  // with the worst at the front
  heap.clear();
  for (int i = 0;; i++) {
    float threshold = heap.size() < count ? -INFINITY : values[heap.front()];
    i = kernels().find_above(values.data(), i, size, threshold);
    if (i == size) break;
    if (heap.size() == count) {
      std::ranges::pop_heap(heap, better);
      heap.pop_back();
    }
    heap.push_back(i);
    std::ranges::push_heap(heap, better);
  }
  std::ranges::sort_heap(heap, better);
}

// Floats order as their bits do. Summing by the leading bits finds the one bucket to sort.
std::vector<int64_t> nucleus(std::span<const float> weights, double share) {
  constexpr int kShift = 20, kBuckets = 1 << (31 - kShift);
  auto bucket = [](float weight) {
    return std::bit_cast<uint32_t>(weight) >> kShift & (kBuckets - 1);
  };
  std::array<double, kBuckets> masses{};
  for (float weight : weights) masses[bucket(weight)] += weight;
  // A little short, so that 0.5 + 0.3 reaches 0.8 in spite of rounding.
  double missing = share * (1 - 2e-7) * std::accumulate(masses.begin(), masses.end(), 0.0);
  uint32_t last = kBuckets - 1;
  for (; last > 0 && (masses[last] == 0 || masses[last] < missing); last--) missing -= masses[last];

  std::vector<int64_t> kept, edge;
  int size = static_cast<int>(weights.size());
  float below = last ? std::bit_cast<float>((last << kShift) - 1) : 0;
  for (int i = 0; (i = kernels().find_above(weights.data(), i, size, below)) < size; i++) {
    kept.push_back(i);
    if (bucket(weights[i]) == last) edge.push_back(i);
  }
  auto better = [&](int64_t a, int64_t b) {
    return weights[a] != weights[b] ? weights[a] > weights[b] : a < b;
  };
  std::ranges::sort(edge, better);
  for (int64_t worst : edge) {
    if ((missing -= weights[worst]) > 0) continue;
    std::erase_if(kept, [&](int64_t index) { return better(worst, index); });
    break;
  }
  return kept;
}

}  // namespace nextok
