// One pass of a flat batch of tokens through a stack.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "cache.h"
#include "common.h"
#include "layers.h"
#include "thread_pool.h"

namespace nextok {

// The rows of a batch that continue one sequence.
struct Segment {
  std::span<const int> tokens;
  History* history;
  const History* source;  // for cross-attention
};

// What the embedding, a sublayer or the final norm computed for the observed rows.
struct Observation {
  // Named tables of vectors, a row each, in the order computed. The last is the output.
  std::vector<std::pair<const char*, std::vector<float>>> parts;
  int keys;
  std::vector<float> weights;  // heads x rows x keys, for attention
};

// What a pass over one segment shows an observer.
struct Trace {
  std::vector<int> rows;  // to observe, ascending
  std::vector<Observation> observations;
};

// What a product does beyond multiplying; see Product.
struct Extras {
  Activation activation = Activation::none;
  bool gated = false, accumulate = false;
  bool after_relu = false;  // so most inputs may be zero
};

void apply(const Norm& norm, const float* x, float* y);

// The threads and working space that passes run on.
class Workspace {
 public:
  explicit Workspace(int threads) : pool_(threads) {}

  // Returns the final vectors of the `wanted` rows, which ascend, valid until the next pass.
  // A causal stack extends each history. Any other overwrites it in every layer.
  Rows<float> run(const Stack& stack, const Matrix& tokens, bool causal,
                  std::span<const Segment> segments, std::span<const int> wanted, Trace* trace);

  // Fills the cross-attention keys and values of `sources` from their encoder's output.
  void remember_sources(const Stack& decoder, Rows<float> encoded,
                        std::span<const Segment> sources);

  // y = matrix * norm(x), for `count` rows.
  void multiply(const Matrix& matrix, const Norm* norm, Rows<float> x, int count, Rows<float> y,
                Extras extras = {});
  void normalise(const Norm& norm, Rows<float> x, int count);

  ThreadPool& pool() { return pool_; }

 private:
  class Pass;

  // Calls function(row), on one thread if there are too few rows to repay waking another.
  template <class Function>
  void for_each_row(int count, const Function& function) {
    constexpr int kRowsPerTask = 8;
    pool_.for_each(divide_up(count, kRowsPerTask), [&](int task, int) {
      int last = std::min(count, (task + 1) * kRowsPerTask);
      for (int row = task * kRowsPerTask; row < last; row++) function(row);
    });
  }

  ThreadPool pool_;
  Scratch<float> residual_, normalised_, projected_, mixed_, scales_, rotations_, scores_;
  Scratch<int16_t> rounded_;
  Scratch<int32_t> nonzero_;
};

}  // namespace nextok
