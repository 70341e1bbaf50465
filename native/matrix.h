#pragma once

#include <span>
#include <vector>

#include "kernels.h"
#include "memory.h"

namespace nextok {

constexpr bool is_quantised(Format format) { return format >= Format::int8; }
constexpr bool is_gguf(Format format) { return format >= Format::q4_0; }
constexpr StoredUnit stored_unit(Format format) { return kStoredUnits[static_cast<int>(format)]; }

// Packed weights, outputs x inputs, and a bias. Copies share the weights.
class Matrix {
 public:
  // `bias` is empty, or has a value for each output. `balance` likewise has one for each input, by
  // which an int8 or int4 matrix multiplies that input and divides its weights.
  Matrix(Arena& arena, int outputs, int inputs, Format format, std::vector<float> bias,
         std::vector<float> balance = {});

  int outputs() const { return outputs_; }
  int inputs() const { return panels_.inputs; }
  int panel_count() const { return (outputs_ + kPanel - 1) / kPanel; }
  std::span<std::byte> bytes() const { return {panels_.data, panel_count() * panels_.panel_bytes}; }
  const Panels& panels() const { return panels_; }
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }

  // For calibration: after `watch`, `input_squares` sums the square of each input over all rows
  // that the matrix is multiplied by. `weight_squares` sums each input's weights likewise.
  void watch() { shared_->input_squares.assign(inputs(), 0); }
  void observe(Rows<float> x, int count) const;
  const std::vector<double>& input_squares() const { return shared_->input_squares; }
  std::vector<double> weight_squares() const;
  std::vector<float> row(int output) const;

 private:
  struct Shared {
    Memory memory;
    std::vector<float> factors;
    std::vector<double> input_squares;
  };

  int outputs_;
  Panels panels_;
  std::vector<float> bias_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace nextok
