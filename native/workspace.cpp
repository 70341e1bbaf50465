#include "workspace.h"

#include "dispatch.h"

namespace nextok {
namespace {

// A task is a band of rows times a panel from each of several streams. Each thread's share of the
// panels is that many stretches of memory, which its tasks advance side by side.
void share_out(ThreadPool& pool, const Matmul& job, int rows, size_t row_bytes, int panels) {
  auto kernel = is_quantised(job.weights.format) ? kernels().quantised_matmul : kernels().matmul;
  int most_rows = std::max<int>(24, kernels().cache_bytes / row_bytes);
  int band = round_up(divide_up(rows, divide_up(rows, most_rows)), 24);  // in whole tiles
  int groups = divide_up(panels, kStreams), share = divide_up(groups, pool.threads());
  pool.for_each(divide_up(rows, band) * groups, [&](int task, int) {
    int row = task / groups * band, group = task % groups, start = group / share * share;
    int step = std::min(share, groups - start), first = start * kStreams + group - start;
    int count = std::min(kStreams, divide_up(panels - first, step));
    kernel(job, {row, std::min(band, rows - row), first, count, step});
  });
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
  const Panels& panels = matrix.panels();
  bool gguf = is_gguf(panels.format);
  size_t blocks = is_quantised(panels.format) ? divide_up(panels.inputs, gguf ? kRun : kBlock) : 0;
  size_t row_bytes = blocks * (gguf ? sizeof(InputRun) : sizeof(InputBlock));
  Rows<float> inputs = norm ? normalised_.rows(count, panels.inputs) : x;
  Rows<std::byte> quantised{quantised_.rows(1, count * row_bytes).data, row_bytes};
  if (norm || blocks) {
    for_each_row(count, [&](int row) {
      if (norm) apply(*norm, x[row], inputs[row]);
      if (blocks) kernels().quantise(panels, inputs[row], quantised[row]);
    });
  }
  matrix.observe(inputs, count);
  Matmul job{.weights = panels,
             .bias = matrix.bias(),
             .activation = epilogue.activation,
             .gated = epilogue.gated,
             .accumulate = epilogue.accumulate,
             .x = blocks ? static_cast<void*>(quantised.data) : inputs.data,
             .x_stride = blocks ? blocks : inputs.stride,
             .y = y.data,
             .y_stride = y.stride};
  if (!blocks) row_bytes = panels.inputs * sizeof(float);
  share_out(pool_, job, count, row_bytes, matrix.panel_count());
}

void Workspace::matmul(const Projection& parts, const Norm* norm, Rows<float> x, int count,
                       Rows<float> y) {
  for (const Matrix& part : parts) {  // each overwrites the padding of the one before
    matmul(part, norm, x, count, y);
    y.data += part.outputs();
  }
}

}  // namespace nextok
