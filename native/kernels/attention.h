// Attention over a paged cache. Scores and the mixing of values both use the tile of a job.
#pragma once

#include "kernels/tile.h"

namespace nextok::NEXTOK_ISA {

inline void rotate(float* x, int pairs, const float* cosines, const float* sines) {
  for (int i = 0; i < pairs; i += kPanel) {
    int left = pairs - i;
    Floats a = load_some(x + i, left), b = load_some(x + pairs + i, left);
    Floats cosine = load_some(cosines + i, left), sine = load_some(sines + i, left);
    store_some(x + i, left, a * cosine - b * sine);
    store_some(x + pairs + i, left, b * cosine + a * sine);
  }
}

template <class Stored>
struct Pages {
  const HeadCache& cache;

  Stored* keys(int page) const {
    return reinterpret_cast<Stored*>(cache.pages[page] + cache.offset);
  }
  // The panel of values that starts at dimension `first`.
  Stored* values(int page, int first) const { return keys(page) + (cache.width + first) * kPanel; }
};

inline void prefetch(const HeadCache& cache, int page) {
  int bytes = 2 * cache.width * kPanel * (cache.half ? sizeof(Half) : sizeof(float));
  for (int i = 0; i < bytes; i += 64) NEXTOK_PREFETCH(cache.pages[page] + cache.offset + i);
}

NEXTOK_INLINE void store_in_range(float* p, Floats x) { store(p, x); }
NEXTOK_INLINE void store_in_range(Half* p, Floats x) {
  store(p, min(splat(65504), max(splat(-65504), x)));
}

template <class Stored>
void store_kv_in(Pages<Stored> pages, int position, const float* key, const float* value) {
  int page = position / kPanel, slot = position % kPanel, width = pages.cache.width;
  Stored* keys = pages.keys(page) + slot;
  for (int i = 0; i < width; i += kPanel) {
    Stored lanes[kPanel];
    store_in_range(lanes, load_some(key + i, width - i));
    for (int j = 0; j < smaller(kPanel, width - i); j++) keys[(i + j) * kPanel] = lanes[j];
  }
  for (int first = 0; first < width; first += kPanel) {
    store_in_range(pages.values(page, first) + slot * kPanel,
                   load_some(value + first, width - first));
  }
}

inline void store_kv(const HeadCache& cache, int position, const float* key, const float* value) {
  if (cache.half) return store_kv_in(Pages<Half>{cache}, position, key, value);
  store_kv_in(Pages<float>{cache}, position, key, value);
}

// Turns a row of scores into e^(score - highest), zero for hidden keys, and returns their sum.
inline float exponentiate(const Query& query, float* scores, int padded) {
  if (query.bias) {
    for (int key = 0; key < query.visible; key++) {
      int distance = smaller(query.reach, larger(-query.reach, key - query.position));
      scores[key] += query.bias[distance];
    }
  }
  for (int key = 0; key < query.hidden; key++) scores[key] = -INFINITY;
  for (int key = query.visible; key < padded; key++) scores[key] = -INFINITY;
  Floats most = splat(-INFINITY), sum = splat(0);
  for (int i = 0; i < padded; i += kPanel) most = max(most, load(scores + i));
  Floats peak = splat(highest(most));
  for (int i = 0; i < padded; i += kPanel) {
    Floats weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    sum = sum + weights;
  }
  return total(sum);
}

// A query gives the keys that only its neighbours see a weight of exactly 0, which changes no sum.
template <int Rows, class Stored>
NEXTOK_NOINLINE void attend_tile(Pages<Stored> pages, const Query* queries, float scale,
                                 float* scratch) {
  int width = pages.cache.width, visible = 0;
  for (int r = 0; r < Rows; r++) visible = larger(visible, queries[r].visible);
  int page_count = groups_of(kPanel, visible), padded = page_count * kPanel,
      last_page = page_count - 1;
  const float *vectors[Rows], *weights[Rows];
  for (int r = 0; r < Rows; r++) vectors[r] = queries[r].vector, weights[r] = scratch + r * padded;

  // At the end of the pages, or of the head's width, a tile's spare streams repeat the last.
  constexpr int kWide = streams_for(simd::kFloatTile, Rows);
  const Stored *panels[kWide], *next[kWide];
  auto prefetch = [&](ptrdiff_t i) {
    NEXTOK_UNROLL
    for (const Stored* panel : next) NEXTOK_PREFETCH(panel + i * kPanel);
  };
  for (int start = 0; start < page_count; start += kWide) {
    for (int s = 0; s < kWide; s++) {
      int later = start + kWide + s;
      panels[s] = pages.keys(smaller(start + s, last_page));
      next[s] = later < page_count ? pages.keys(later)
                                   : pages.values(smaller(later - page_count, last_page), 0);
    }
    Tile<Rows, kWide> tile;
    tile.add(vectors, 0, panels, width, prefetch);
    NEXTOK_UNROLL
    for (int j = 0; j < kWide * Rows; j++) {
      int page = smaller(start + j / Rows, last_page);
      store(scratch + j % Rows * padded + page * kPanel, tile.sums[j] * splat(scale));
    }
  }

  float inverses[Rows];
  for (int r = 0; r < Rows; r++) {
    const Query& query = queries[r];
    inverses[r] = 1 / exponentiate(query, scratch + r * padded, padded);
    if (!query.weights) continue;
    for (int key = 0; key < query.visible; key++)
      query.weights[key] = weights[r][key] * inverses[r];
  }

  // A few pages at a time, so that each is fetched once however many panels wide the head is.
  constexpr int kPagesAtOnce = 4;
  for (int start = 0; start < page_count; start += kPagesAtOnce) {
    int end = smaller(page_count, start + kPagesAtOnce);
    for (int first = 0; first < width; first += kWide * kPanel) {
      auto dimension = [&](int s) {
        return smaller(first + s * kPanel, (width - 1) / kPanel * kPanel);
      };
      Tile<Rows, kWide> tile;
      NEXTOK_UNROLL
      for (int j = 0; j < kWide * Rows; j++) {
        int at = dimension(j / Rows);
        if (start > 0) tile.sums[j] = load_some(queries[j % Rows].output + at, width - at);
      }
      for (int page = start; page < end; page++) {
        for (int s = 0; s < kWide; s++) {
          panels[s] = pages.values(page, dimension(s));
          next[s] = pages.values(smaller(page + kPagesAtOnce, last_page), dimension(s));
        }
        int position = page * kPanel;
        tile.add(weights, position, panels, smaller(kPanel, visible - position), prefetch);
      }
      NEXTOK_UNROLL
      for (int j = 0; j < kWide * Rows; j++) {
        int at = dimension(j / Rows);
        Floats factor = splat(end == page_count ? inverses[j % Rows] : 1);
        store_some(queries[j % Rows].output + at, width - at, tile.sums[j] * factor);
      }
    }
  }
}

inline void attend(const HeadCache& cache, const Query* queries, int count, float scale,
                   float* scratch) {
  for_each_group<simd::kFloatTile.rows>(count, [&]<int Rows>(int first) {
    // Pages behind every query's window may have been freed, so the tile counts from the next.
    Query own[Rows];
    int skipped = queries[first].hidden;
    for (int r = 0; r < Rows; r++) skipped = smaller(skipped, (own[r] = queries[first + r]).hidden);
    skipped -= skipped % kPanel;
    for (Query& query : own) {
      query.position -= skipped, query.visible -= skipped, query.hidden -= skipped;
      if (query.weights) query.weights += skipped;
    }
    HeadCache rest{cache.pages + skipped / kPanel, cache.offset, cache.width, cache.half};
    if (cache.half) return attend_tile<Rows>(Pages<Half>{rest}, own, scale, scratch);
    attend_tile<Rows>(Pages<float>{rest}, own, scale, scratch);
  });
}

}  // namespace nextok::NEXTOK_ISA
