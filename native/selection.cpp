#include "selection.h"

#include <algorithm>
#include <cmath>

#include "dispatch.h"

namespace nextok {

std::vector<int> highest_indices(std::span<const float> values, size_t count) {
  auto better = [&](int a, int b) {
    return values[a] != values[b] ? values[a] > values[b] : a < b;
  };
  int size = static_cast<int>(values.size());
  std::vector<int> heap;  // with the worst at the front
  if (count == 0) return heap;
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
  return heap;
}

}  // namespace nextok
