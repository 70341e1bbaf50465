// The threads and working space of a model, and the operations on whole rows that they share out.
#pragma once

#include <algorithm>

#include "common.h"
#include "layers.h"
#include "thread_pool.h"

namespace nextok {

// What a matmul does to its sums; see Matmul.
struct Epilogue {
  Activation activation = Activation::none;
  bool gated = false, accumulate = false;
};

void apply(const Norm& norm, const float* x, float* y);

class Workspace {
 public:
  explicit Workspace(int threads) : pool_(threads) {}

  // y = matrix * norm(x), for `count` rows.
  void matmul(const Matrix& matrix, const Norm* norm, Rows<float> x, int count, Rows<float> y,
              Epilogue epilogue = {});
  void matmul(const Projection& parts, const Norm* norm, Rows<float> x, int count, Rows<float> y);
  void normalise(const Norm& norm, Rows<float> x, int count);

  // Calls function(row), on one thread if there are too few rows to repay waking another.
  template <class Function>
  void for_each_row(int count, const Function& function) {
    constexpr int kRowsPerTask = 8;
    pool_.for_each(divide_up(count, kRowsPerTask), [&](int task, int) {
      int last = std::min(count, (task + 1) * kRowsPerTask);
      for (int row = task * kRowsPerTask; row < last; row++) function(row);
    });
  }

  ThreadPool& pool() { return pool_; }

 private:
  ThreadPool pool_;
  Scratch<float> normalised_;
  Scratch<std::byte> quantised_;
};

}  // namespace nextok
