#include "matrix.h"

#include "common.h"

namespace nextok {

Matrix::Matrix(Arena& arena, int outputs, int inputs, Format format, std::vector<float> bias,
               std::vector<float> balance)
    : outputs_(outputs), bias_(std::move(bias)) {
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 20,
          "a matrix has a size out of range");
  require(bias_.empty() || std::ssize(bias_) == outputs, "a bias does not fit its matrix");
  size_t panel_bytes = format == Format::int8
                           ? divide_up(inputs, kBlock) * kBlockBytes
                           : inputs * kPanel * (format == Format::float32 ? 4 : 2);
  memory_ = arena.take(panel_count() * panel_bytes);
  panels_ = {memory_.get(), panel_bytes, format, inputs, nullptr};
  if (!balance.empty()) {
    require(format == Format::int8 && std::ssize(balance) == inputs,
            "a balance does not fit its matrix");
    balance.resize(round_up(inputs, kBlock), 1);
    balance_ = std::make_shared<const std::vector<float>>(std::move(balance));
    panels_.balance = balance_->data();
  }
  if (!bias_.empty()) bias_.resize(panel_count() * kPanel);
}

}  // namespace nextok
