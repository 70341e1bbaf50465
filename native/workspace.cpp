#include "workspace.h"

#include <algorithm>
#include <atomic>

#include "dispatch.h"

namespace nextok {
namespace {

// Inputs that stay in a core's second-level cache while the panels pass over them.
constexpr size_t kInputBytes = 192 << 10;
// With no more rows than this, a matmul waits for memory rather than for arithmetic.
constexpr int kStreamingRows = 3;
// Skipping zeros pays once there are this many rows, if under a quarter of the pairs are left. In
// T5 about a tenth are.
constexpr int kSparseRows = 16;

// Each thread's share of the panels is read as several streams, and a task advances each by one.
void stream(ThreadPool& pool, const Matmul& job, int rows, int panels) {
  int share = divide_up(panels, pool.threads()), step = divide_up(share, kStreams);
  pool.for_each(divide_up(panels, share) * step, [&](int task, int) {
    int start = task / step * share, first = start + task % step;
    int left = std::min(panels, start + share) - first;
    if (left > 0) kernels().matmul(job, {0, rows, first, divide_up(left, step), step});
  });
}

// A task is a band of rows times a few panels. Bands are a multiple of every tile's height.
void sweep(ThreadPool& pool, const Matmul& job, int rows, int panels) {
  size_t row_bytes = job.weights.inputs * (job.x_scales ? sizeof(int16_t) : sizeof(float));
  int most_rows = std::max<int>(24, kInputBytes / row_bytes);
  int band = round_up(divide_up(rows, divide_up(rows, most_rows)), 12);
  int run = job.nonzero ? kStreams : 1, runs = divide_up(panels, run);
  pool.for_each(divide_up(rows, band) * runs, [&](int task, int) {
    int row = task / runs * band, panel = task % runs * run;
    kernels().matmul(job,
                     {row, std::min(band, rows - row), panel, std::min(run, panels - panel), 1});
  });
}

// Fills in a row of Matmul::nonzero, and returns how many pairs it lists.
int list_nonzero(const int16_t* x, int inputs, int32_t* listed) {
  int count = 0;
  for (int i = 0; i < inputs; i += 2) {
    listed[count] = i;
    count += (x[i] | x[i + 1]) != 0;
  }
  listed[count] = INT32_MAX;
  return count;
}

}  // namespace

void apply(const Norm& norm, const float* x, float* y) {
  kernels().normalise(x, y, static_cast<int>(norm.weight.size()), norm.weight.data(),
                      norm.bias.empty() ? nullptr : norm.bias.data(), norm.epsilon);
}

void Workspace::normalise(const Norm& norm, Rows<float> x, int count) {
  for_each_row(count, [&](int row) { apply(norm, x[row], x[row]); });
}

void Workspace::matmul(const Matrix& matrix, const Norm* norm, Rows<float> x, int count,
                       Rows<float> y, Epilogue epilogue) {
  if (count == 0) return;
  int inputs = matrix.inputs();
  bool quantised = matrix.panels().format == Format::int8;
  const float* balance = matrix.panels().balance;
  Rows<float> normalised = norm || balance ? normalised_.rows(count, inputs) : x;
  Rows<int16_t> rounded = rounded_.rows(quantised ? count : 0, inputs);
  float* scales = quantised ? scales_.rows(1, count).data : nullptr;
  bool may_skip = quantised && epilogue.after_relu && count >= kSparseRows;
  Rows<int32_t> nonzero = nonzero_.rows(may_skip ? count : 0, inputs / 2 + 2);
  std::atomic<int64_t> pairs_left = 0;
  if (norm || quantised) {
    for_each_row(count, [&](int row) {
      if (norm) apply(*norm, x[row], normalised[row]);
      const float* input = norm ? normalised[row] : x[row];
      for (int i = 0; balance && i < inputs; i++) normalised[row][i] = input[i] * balance[i];
      if (quantised) scales[row] = kernels().quantise(normalised[row], inputs, rounded[row]);
      if (may_skip) pairs_left += list_nonzero(rounded[row], inputs, nonzero[row]);
    });
  }
  Matmul job{.weights = matrix.panels(),
             .bias = matrix.bias(),
             .activation = epilogue.activation,
             .gated = epilogue.gated,
             .accumulate = epilogue.accumulate,
             .x = quantised ? static_cast<void*>(rounded.data) : normalised.data,
             .x_stride = quantised ? rounded.stride : normalised.stride,
             .x_scales = scales,
             .y = y.data,
             .y_stride = y.stride};
  if (may_skip && pairs_left * 4 < int64_t{count} * inputs / 2) {
    job.nonzero = nonzero.data, job.nonzero_stride = nonzero.stride;
  }
  (count <= kStreamingRows ? stream : sweep)(pool_, job, count, matrix.panel_count());
}

}  // namespace nextok
