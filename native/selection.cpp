#include "selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "common.h"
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

// Each pass over the weights halves the range of bits in which the cut lies, as floats order as
// their bits do. Those below the range are soon left out, and only the last few in it are sorted.
size_t nucleus(std::span<const float> weights, double share, int64_t* indices, float* kept) {
  auto above = [](std::span<const float> some, uint32_t bits) {
    return kernels().sum_above(some.data(), static_cast<int>(some.size()),
                               std::bit_cast<float>(bits));
  };
  // A little short, so that 0.5 + 0.3 reaches 0.8 in spite of rounding.
  double wanted = share * (1 - 4e-7) * above(weights, 0), missing = wanted;
  uint32_t low = 0, high = std::bit_cast<uint32_t>(1.0f);
  auto narrow = [&](std::span<const float> some, uint32_t middle) {
    if (double mass = above(some, middle); mass >= wanted) {
      low = middle;
    } else {
      high = middle, missing = wanted - mass;
    }
  };
  constexpr uint32_t kOctave = 1 << 23;
  while (low == 0 && high > 4 * kOctave) narrow(weights, high - 4 * kOctave);

  // Those above it come in clusters, within which a branch on each would be mispredicted.
  size_t count = 0;
  int size = static_cast<int>(weights.size());
  float least = std::bit_cast<float>(low);
  for (int i = 0; (i = kernels().find_above(weights.data(), i, size, least)) < size;) {
    for (int end = std::min(size, i + kPanel); i < end; i++) {
      indices[count] = i, count += weights[i] > least;
    }
  }
  std::span left(kept, count);
  for (size_t i = 0; i < count; i++) left[i] = weights[indices[i]];
  while (high - low > kOctave / 64) narrow(left, high - (high - low) / 2);

  auto rank = [&](size_t i) {  // a weight's bits, then its index counted from the end
    return uint64_t{std::bit_cast<uint32_t>(left[i])} << 32 | (left.size() - i);
  };
  std::vector<uint64_t> edge;
  for (size_t i = 0; i < left.size(); i++) {
    if (std::bit_cast<uint32_t>(left[i]) - low - 1 < high - low) edge.push_back(rank(i));
  }
  std::ranges::sort(edge, std::greater());
  uint64_t worst = uint64_t{low + 1} << 32;
  for (size_t i = 0; i < edge.size() && (i == 0 || missing > 0); i++) {
    worst = edge[i], missing -= std::bit_cast<float>(static_cast<uint32_t>(worst >> 32));
  }
  count = 0;
  for (size_t i = 0; i < left.size(); i++) {
    indices[count] = indices[i], kept[count] = left[i], count += rank(i) >= worst;
  }
  return count;
}

void penalise(std::span<float> scores, std::span<const int64_t> ids, float penalty,
              std::span<const double> added, double largest) {
  require(added.size() == 1 || added.size() == ids.size(), "an array has the wrong shape");
  // Signs are too irregular to branch on.
  const float factors[2][2] = {{penalty, 1}, {1, penalty}};
  for (size_t i = 0, step = added.size() > 1; i < ids.size(); i++) {
    require(static_cast<size_t>(ids[i]) < scores.size(), "a token is outside the vocabulary");
    float score = scores[ids[i]];
    if (score == -INFINITY) continue;
    auto [times, over] = factors[score > 0];
    double after = score * times / over + added[i * step];
    scores[ids[i]] = static_cast<float>(std::clamp(after, -largest, largest));
  }
}

// Stretches are summed first, so that only the one that holds the draw is walked.
int64_t draw(std::span<const float> weights, double uniform) {
  constexpr size_t kStretch = 512;
  std::vector<double> ends{0};
  for (size_t first = 0; first < weights.size(); first += kStretch) {
    int count = static_cast<int>(std::min(kStretch, weights.size() - first));
    ends.push_back(ends.back() + kernels().sum_above(&weights[first], count, 0));
  }
  require(ends.back() > 0 && uniform >= 0 && uniform < 1, "there is nothing to draw");
  double target = uniform * ends.back();
  size_t stretch = std::upper_bound(ends.begin() + 1, ends.end() - 1, target) - ends.begin() - 1;
  size_t drawn = stretch * kStretch, end = std::min(weights.size(), drawn + kStretch);
  double sum = ends[stretch];
  for (size_t i = drawn; i < end && sum <= target; i++) {
    if (weights[i] > 0) drawn = i, sum += weights[i];
  }
  return static_cast<int64_t>(drawn);
}

}  // namespace nextok
