// One head of attention and its gradients, with the norms and the rotation of queries and keys.
//
// Queries go in blocks, so the scores never leave the cache. Nothing is kept for the backward pass,
// which computes the weights again.
#pragma once

#include "training/rows.h"

namespace nextok::NEXTOK_ISA {

// In scratch, where there is room for whole tiles and whole vectors.
struct Grid {
  float* data;
  size_t stride, step = 1;  // from row to row, and from column to column

  float* operator[](size_t row) const { return data + row * stride; }
  Grid from(size_t row) const { return {(*this)[row], stride}; }
  Grid transposed() const { return {data, 1, stride}; }
};

template <int Vectors>
void multiply_strip(Grid a, Grid b, Grid c, int rows, int depth, bool adds) {
  constexpr int kRows = simd::kFloatTile.rows;
  for (int first = 0; first < rows; first += kRows) {
    Floats sums[kRows][Vectors];
    NEXTOK_UNROLL
    for (int n = 0; n < kRows * Vectors; n++) {
      int r = n / Vectors, v = n % Vectors;
      sums[r][v] = adds ? load(c[first + r] + v * kPanel) : splat(0);
    }
    for (int k = 0; k < depth; k++) {
      NEXTOK_UNROLL
      for (int n = 0; n < kRows * Vectors; n++) {
        int r = n / Vectors, v = n % Vectors;
        sums[r][v] = fma(splat(a[first + r][k * a.step]), load(b[k] + v * kPanel), sums[r][v]);
      }
    }
    NEXTOK_UNROLL
    for (int n = 0; n < kRows * Vectors; n++)
      store(c[first + n / Vectors] + n % Vectors * kPanel, sums[n / Vectors][n % Vectors]);
  }
}

// c = a b, or c += a b
template <int Vectors = simd::kFloatTile.sums / simd::kFloatTile.rows>
void multiply(Grid a, Grid b, Grid c, int rows, int columns, int depth, bool adds = false) {
  for (; columns > (Vectors - 1) * kPanel; columns -= Vectors * kPanel) {
    multiply_strip<Vectors>(a, b, c, rows, depth, adds);
    b.data += Vectors * kPanel, c.data += Vectors * kPanel;
  }
  if constexpr (Vectors > 1) multiply<Vectors - 1>(a, b, c, rows, columns, depth, adds);
}

class HeadPass {
 public:
  HeadPass(const TrainedHead& head, float* scratch) : head_(head), free_(scratch) {}

  void run() {
    const int keys = head_.keys, width = head_.width;
    const bool backward = head_.of_output.data;
    Grid key = take(keys, width), value = take(keys, width), query = take(kQueryBlock, width);
    Grid result = take(kQueryBlock, width), weights = take(kQueryBlock, keys);
    for (int row = 0; row < keys; row++) {
      prepare(head_.key_norm, head_.key, row, key[row]);
      copy_row({head_.value, row, width}, {value[row], padded(width)});
    }
    Grid keys_across = across(key), values_across = backward ? across(value) : value;
    Grid of_key = take(keys, width), of_value = take(keys, width);
    Grid of_output = take(kQueryBlock, width), of_scores = take(kQueryBlock, keys);
    if (backward) std::memset(of_key.data, 0, (of_output.data - of_key.data) * sizeof(float));

    for (int first = 0; first < head_.queries; first += kQueryBlock) {
      int rows = smaller(kQueryBlock, head_.queries - first);
      int seen = head_.causal ? smaller(keys, first + rows) : keys;
      for (int r = 0; r < rows; r++) prepare(head_.query_norm, head_.query, first + r, query[r]);
      multiply(query, keys_across, weights, rows, seen, width);
      for (int r = 0; r < rows; r++) softmax(weights[r], first + r, seen);
      if (!backward) {
        multiply(weights, value, result, rows, width, seen);
        for (int r = 0; r < rows; r++)
          copy_row({result[r], width}, {head_.output, first + r, width});
        continue;
      }
      for (int r = 0; r < rows; r++)
        copy_row({head_.of_output, first + r, width}, {of_output[r], padded(width)});
      multiply(weights.transposed(), of_output, of_value, seen, width, rows, true);
      multiply(of_output, values_across, of_scores, rows, seen, width);
      for (int r = 0; r < rows; r++) softmax_gradient(weights[r], of_scores[r], first + r, seen);
      multiply(of_scores.transposed(), query, of_key, seen, width, rows, true);
      multiply(of_scores, key, result, rows, width, seen);
      for (int r = 0; r < rows; r++)
        unprepare(head_.query_norm, head_.query, head_.of_query, first + r, result[r]);
    }
    for (int row = 0; backward && row < keys; row++) {
      unprepare(head_.key_norm, head_.key, head_.of_key, row, of_key[row]);
      copy_row({of_value[row], width}, {head_.of_value, row, width});
    }
  }

 private:
  static constexpr int padded(int count) { return groups_of(kPanel, count) * kPanel; }

  // An odd number of vectors in a row spreads a column over the cache's sets.
  Grid take(int rows, int columns) {
    size_t vectors = groups_of(kPanel, columns);
    Grid block{free_, (vectors > 4 ? vectors | 1 : vectors) * kPanel};
    free_ += (rows + kMostTileRows) * block.stride;
    return block;
  }

  Grid across(Grid rows) {
    Grid columns = take(head_.width, head_.keys);
    for (int i = 0; i < head_.width; i++) {
      store(columns[i] + padded(head_.keys) - kPanel, splat(0));
      for (int row = 0; row < head_.keys; row++) columns[i][row] = rows[row][i];
    }
    return columns;
  }

  void turn(float* x, int position, float direction) const {
    int pairs = head_.pairs;
    for (int i = 0; i < pairs; i += kPanel) {
      size_t at = static_cast<size_t>(position) * pairs + i;
      int left = pairs - i;
      Floats cosine = load_some(head_.cosines + at, left);
      Floats sine = load_some(head_.sines + at, left) * splat(direction);
      Floats a = load_some(x + i, left), b = load_some(x + pairs + i, left);
      store_some(x + i, left, a * cosine - b * sine);
      store_some(x + pairs + i, left, fma(a, sine, b * cosine));
    }
  }

  void prepare(const RmsNorm& norm, Strided rows, int position, float* ready) const {
    norm_row(norm, {rows, position, head_.width}, {ready, padded(head_.width)});
    turn(ready, position, 1);
  }

  void unprepare(const RmsNorm& norm, Strided rows, Strided of_rows, int position,
                 float* of_ready) const {
    int width = head_.width;
    turn(of_ready, position, -1);
    norm_row_gradient(norm, {rows, position, width}, {of_ready, width}, {of_rows, position, width});
  }

  void softmax(float* scores, int position, int seen) const {
    constexpr float kOut = -INFINITY;
    static constexpr float kEdge[2 * kPanel] = {0,    0,    0,    0,    0,    0,    0,    0,
                                                0,    0,    0,    0,    0,    0,    0,    0,
                                                kOut, kOut, kOut, kOut, kOut, kOut, kOut, kOut,
                                                kOut, kOut, kOut, kOut, kOut, kOut, kOut, kOut};
    int visible = head_.causal ? smaller(seen, position + 1) : seen;
    Floats most = splat(kOut), mass = splat(0);
    for (int i = 0; i < visible; i += kPanel) {
      Floats edge = load(kEdge + larger(0, kPanel - (visible - i)));
      Floats score = fma(load(scores + i), splat(head_.scale), edge);
      if (head_.mask.data) score = score + Row(head_.mask, position, head_.keys).at(i);
      store(scores + i, score), most = max(most, score);
    }
    Floats peak = splat(highest(most));
    for (int i = 0; i < visible; i += kPanel) {
      // A smaller weight would lead to denormal numbers, which some processors are slow with.
      Floats weight = if_above(exp(load(scores + i) - peak), 1e-18f);
      store(scores + i, weight), mass = mass + weight;
    }
    Floats share = splat(1 / total(mass));
    for (int i = 0; i < seen; i += kPanel)
      store(scores + i, i < visible ? load(scores + i) * share : splat(0));
  }

  // From the gradient of the weights to that of the dot products, in place.
  void softmax_gradient(const float* weights, float* outer, int position, int seen) const {
    Floats sum = splat(0);
    for (int i = 0; i < seen; i += kPanel) sum = fma(load(weights + i), load(outer + i), sum);
    Floats mean = splat(total(sum));
    for (int i = 0; i < seen; i += kPanel) {
      Floats of_score = load(weights + i) * (load(outer + i) - mean);
      if (head_.of_mask.data) Row(head_.of_mask, position, head_.keys).set(i, of_score);
      store(outer + i, of_score * splat(head_.scale));
    }
  }

  const TrainedHead& head_;
  float* free_;
};

inline void trained_attention(const TrainedHead& head, float* scratch) {
  HeadPass(head, scratch).run();
}

}  // namespace nextok::NEXTOK_ISA
