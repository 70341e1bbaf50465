#include "matrix.h"

#include "common.h"
#include "dispatch.h"

namespace nextok {
namespace {

// A sign for each input of a block, or a rotation would gather inputs that share a mean into one.
constexpr uint64_t kSigns = 0x9e3779b97f4a7c15;

size_t panel_bytes(Format format, size_t inputs) {
  if (format == Format::q4_0) return inputs / BlockQ4::kInputs * sizeof(BlockQ4);
  if (format == Format::q4_k) return inputs / BlockQ4K::kInputs * sizeof(BlockQ4K);
  if (format == Format::q5_k) return inputs / BlockQ5K::kInputs * sizeof(BlockQ5K);
  if (format == Format::q6_k) return inputs / BlockQ6K::kInputs * sizeof(BlockQ6K);
  if (is_gguf(format)) return inputs / BlockQ8::kInputs * sizeof(BlockQ8);
  size_t blocks = divide_up<size_t>(inputs, kBlock);
  if (format == Format::int8) return blocks * sizeof(WeightBlock<8>);
  if (format == Format::int4) return blocks * sizeof(WeightBlock<4>);
  return inputs * kPanel * (format == Format::float32 ? 4 : 2);
}

void add_squares(const float* x, std::vector<double>& squares) {
  for (size_t i = 0; i < squares.size(); i++) squares[i] += double{x[i]} * x[i];
}

}  // namespace

Matrix::Matrix(Arena& arena, int outputs, int inputs, Format format, std::vector<float> bias,
               std::vector<float> balance)
    : outputs_(outputs), bias_(std::move(bias)) {
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 20,
          "a matrix has a size out of range");
  require(bias_.empty() || std::ssize(bias_) == outputs, "a bias does not fit its matrix");
  require(!is_gguf(format) || inputs % stored_unit(format).weights == 0, "a block is not whole");
  bool rotated = is_quantised(format) && !is_gguf(format);
  require(balance.empty() || (rotated && std::ssize(balance) == inputs),
          "a balance does not fit its matrix");
  if (!bias_.empty()) bias_.resize(panel_count() * kPanel);
  shared_->memory = arena.take(panel_count() * panel_bytes(format, inputs));
  panels_ = {shared_->memory.get(), panel_bytes(format, inputs), format, inputs, nullptr};
  if (!rotated) return;
  balance.resize(round_up(inputs, kBlock), 1);
  for (size_t i = 0; i < balance.size(); i++) balance[i] *= kSigns >> i % kBlock & 1 ? -1 : 1;
  shared_->factors = std::move(balance);
  panels_.factors = shared_->factors.data();
}

void Matrix::observe(Rows<float> x, int count) const {
  for (int row = 0; row < count && !shared_->input_squares.empty(); row++) {
    add_squares(x[row], shared_->input_squares);
  }
}

std::vector<double> Matrix::weight_squares() const {
  std::vector<double> squares(inputs());
  for (int output = 0; output < outputs_; output++) add_squares(row(output).data(), squares);
  return squares;
}

std::vector<float> Matrix::row(int output) const {
  require(output >= 0 && output < outputs_, "a matrix has no such row");
  std::vector<float> weights(inputs());
  kernels().unpack(panels_, output, weights.data());
  return weights;
}

}  // namespace nextok
