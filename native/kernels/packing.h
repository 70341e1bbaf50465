// Weights into panels and back, and activations into int16.
#pragma once

#include "kernels/functions.h"

namespace nextok::NEXTOK_ISA {

// The largest magnitude, or NaN unless all values are finite, so that rounding hides no fault.
NEXTOK_INLINE float magnitude(const float* x, int count) {
  Floats largest = splat(0), faults = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    Floats values = load_some(x + i, count - i);
    largest = max(largest, abs(values));
    faults = faults + (values - values);
  }
  return highest(largest) + total(faults);
}

NEXTOK_INLINE void round_blocks(const float* x, int count, float scale, int16_t* rounded) {
  Floats inverse = splat(scale > 1e-37f ? 1 / scale : 0);
  int i = 0;
  for (; i < count; i += kLanes) store(rounded + i, load_some(x + i, count - i) * inverse);
  for (; i % kBlock; i += kLanes) store(rounded + i, splat(0));
}

inline float quantise(const float* x, int count, int16_t* rounded) {
  float scale = magnitude(x, count) / 32767;
  round_blocks(x, count, scale, rounded);
  return scale;
}

inline float from_bfloat(uint16_t bits) {
  uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

// Up to a block of stored weights, as float32.
NEXTOK_INLINE void widen(const void* row, Format format, ptrdiff_t stride, int first, int count,
                         float* values) {
  if (format == Format::float32) {
    const float* source = static_cast<const float*>(row) + first * stride;
    for (int i = 0; i < count; i++) values[i] = source[i * stride];
    return;
  }
  const uint16_t* source = static_cast<const uint16_t*>(row) + first * stride;
  if (format == Format::bfloat16) {
    for (int i = 0; i < count; i++) values[i] = from_bfloat(source[i * stride]);
    return;
  }
  Half halves[kBlock] = {};
  for (int i = 0; i < count; i++) halves[i] = Half{source[i * stride]};
  for (int i = 0; i < count; i += kLanes) store_some(values + i, count - i, load(halves + i));
}

// Where one output's weights begin within its panel, in elements; the next is a panel row on.
struct Column {
  std::byte* panel;
  int plain;
  int paired;  // for bfloat16

  Column(const Panels& matrix, int output)
      : panel(matrix.data + output / kPanel * matrix.panel_bytes),
        plain(output % kPanel),
        paired(plain % kLanes * 2 + plain / kLanes) {}

  float* floats() const { return reinterpret_cast<float*>(panel) + plain; }
  uint16_t* shorts(Format format) const {
    return reinterpret_cast<uint16_t*>(panel) + (format == Format::bfloat16 ? paired : plain);
  }
  int8_t* bytes(int first) const {
    return reinterpret_cast<int8_t*>(panel) + first / kBlock * kBlockBytes + 2 * plain;
  }
  uint16_t& scale(int first) const {
    std::byte* scales = panel + first / kBlock * kBlockBytes + kBlock * kPanel;
    return reinterpret_cast<uint16_t*>(scales)[paired];
  }
};

NEXTOK_INLINE void pack_block(const Column& column, int first, const float* values, int count) {
  float exact = magnitude(values, count) / 127;
  uint32_t bits;
  std::memcpy(&bits, &exact, sizeof bits);
  // Rounded up, so that no weight exceeds 127 steps.
  uint16_t scale = column.scale(first) = exact == exact ? (bits + 0xffff) >> 16 : 0x7fc0;
  int16_t rounded[kBlock];
  round_blocks(values, count, from_bfloat(scale), rounded);
  int8_t steps[kBlock], *pairs = column.bytes(first);
  for (int i = 0; i < kBlock; i++) steps[i] = static_cast<int8_t>(rounded[i]);
  NEXTOK_UNROLL
  for (int i = 0; i < kBlock; i += 2) std::memcpy(pairs + i * kPanel, steps + i, 2);
}

inline void pack(const Panels& matrix, int output, const void* row, Format format,
                 ptrdiff_t stride) {
  Column column(matrix, output);
  int inputs = matrix.inputs;
  if (matrix.format == Format::float16 || matrix.format == Format::bfloat16) {
    uint16_t* target = column.shorts(format);
    NEXTOK_UNROLL
    for (int i = 0; i < inputs; i++) {
      target[i * kPanel] = static_cast<const uint16_t*>(row)[i * stride];
    }
    return;
  }
  for (int first = 0; first < inputs; first += kBlock) {
    float values[kBlock];
    int count = smaller(kBlock, inputs - first);
    if (stride == 1 && count == kBlock) {  // constants let the compiler use vectors
      widen(row, format, 1, first, kBlock, values);
    } else {
      widen(row, format, stride, first, count, values);
    }
    if (matrix.format == Format::int8) {
      pack_block(column, first, values, count);
    } else {
      for (int i = 0; i < count; i++) column.floats()[(first + i) * kPanel] = values[i];
    }
  }
}

inline void unpack(const Panels& matrix, int output, float* row) {
  Column column(matrix, output);
  for (int first = 0; first < matrix.inputs; first += kBlock, row += kBlock) {
    int count = smaller(kBlock, matrix.inputs - first);
    if (matrix.format == Format::int8) {
      const int8_t* pairs = column.bytes(first);
      float scale = from_bfloat(column.scale(first));
      for (int i = 0; i < count; i++) row[i] = scale * pairs[i / 2 * 2 * kPanel + i % 2];
    } else if (matrix.format == Format::float32) {
      widen(column.floats(), matrix.format, kPanel, first, count, row);
    } else {
      widen(column.shorts(matrix.format), matrix.format, kPanel, first, count, row);
    }
  }
}

}  // namespace nextok::NEXTOK_ISA
