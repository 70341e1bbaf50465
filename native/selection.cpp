#include "selection.h"

#include <algorithm>
#include <cmath>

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

}  // namespace nextok
