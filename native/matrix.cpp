#include "matrix.h"

#include <cstring>

#include "common.h"
#include "dispatch.h"

namespace nextok {

Matrix::Matrix(Arena& arena, int outputs, int inputs, Format format, std::vector<float> bias)
    : outputs_(outputs), bias_(std::move(bias)) {
  require(outputs > 0 && outputs <= 1 << 24 && inputs > 0 && inputs <= 1 << 20,
          "a matrix has a size out of range");
  require(bias_.empty() || std::ssize(bias_) == outputs, "a bias does not fit its matrix");
  size_t panel_bytes = format == Format::int8
                           ? divide_up(inputs, kBlock) * kBlockBytes
                           : inputs * kPanel * (format == Format::float32 ? 4 : 2);
  memory_ = arena.take(panel_count() * panel_bytes);
  panels_ = {memory_.get(), panel_bytes, format, inputs};
  // Outputs that only pad the last panel must come out as zero.
  std::memset(panels_.data + bytes() - panel_bytes, 0, panel_bytes);
  if (!bias_.empty()) bias_.resize(panel_count() * kPanel);
}

void Matrix::pack(int output, const void* row, Format row_format, ptrdiff_t stride) {
  require(output >= 0 && output < outputs_, "a row lies outside its matrix");
  bool converts = panels_.format == Format::float32 || panels_.format == Format::int8;
  require(row_format != Format::int8 && (converts || row_format == panels_.format),
          "a row has the wrong format for its matrix");
  kernels().pack(panels_, output, row, row_format, stride);
}

}  // namespace nextok
