#pragma once

#include <vector>

#include "kernels.h"
#include "memory.h"

namespace nextok {

// Packed weights, outputs x inputs, and a bias. Copies share the weights.
class Matrix {
 public:
  // `bias` is empty, or has a value for each output, and `balance` likewise for each input.
  Matrix(Arena& arena, int outputs, int inputs, Format format, std::vector<float> bias,
         std::vector<float> balance = {});

  int outputs() const { return outputs_; }
  int inputs() const { return panels_.inputs; }
  int panel_count() const { return (outputs_ + kPanel - 1) / kPanel; }
  size_t bytes() const { return panel_count() * panels_.panel_bytes; }
  const Panels& panels() const { return panels_; }
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }

 private:
  int outputs_;
  Panels panels_;
  Memory memory_;
  std::vector<float> bias_;
  std::shared_ptr<const std::vector<float>> balance_;  // shared, because `panels_` points into it
};

}  // namespace nextok
