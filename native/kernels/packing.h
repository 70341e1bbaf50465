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

// Up to a block of a row's weights, as they are stored, completed with zeros.
template <class T>
NEXTOK_INLINE void gather(const StoredRow& row, int first, int count, T (&values)[kBlock]) {
  if (!row.data) count = 0;
  const T* source = static_cast<const T*>(row.data);
  if (row.stride == 1 && count == kBlock) {
    std::memcpy(values, source + first, sizeof values);
    return;
  }
  for (int i = 0; i < count; i++) values[i] = source[(first + i) * row.stride];
  for (int i = count; i < kBlock; i++) values[i] = T{};
}

NEXTOK_INLINE void widen(const StoredRow& row, int first, int count, float (&values)[kBlock]) {
  if (row.format == Format::float32) return gather(row, first, count, values);
  if (row.format == Format::bfloat16) {
    uint16_t bits[kBlock];
    gather(row, first, count, bits);
    for (int i = 0; i < kBlock; i++) values[i] = from_bfloat(bits[i]);
    return;
  }
  Half halves[kBlock];
  gather(row, first, count, halves);
  for (int i = 0; i < kBlock; i += kLanes) store(values + i, load(halves + i));
}

// Where an output lies among a panel's bfloat16 values.
constexpr int paired(int output) { return output % kLanes * 2 + output / kLanes; }

// With the outputs unrolled, compilers turn this into vector shuffles.
template <class T, int Size>
NEXTOK_INLINE void transpose(const T (&rows)[kPanel][Size], int count, void* target) {
  T* __restrict columns = static_cast<T*>(target);
  for (int i = 0; i < count; i++) {
    NEXTOK_UNROLL
    for (int output = 0; output < kPanel; output++) columns[i * kPanel + output] = rows[output][i];
  }
}

inline void pack_int8(const StoredRow* rows, int first, int count, const float* balance,
                      std::byte* block) {
  uint16_t pairs[kPanel][kBlock / 2], scales[kPanel];
  float values[kPanel][kBlock];
  for (int output = 0; output < kPanel; output++) widen(rows[output], first, count, values[output]);
  for (int i = 0; balance && i < kBlock; i += kLanes) {
    Floats inverse = splat(1) / load(balance + i);
    for (float* row : values) store(row + i, load(row + i) * inverse);
  }
  for (int output = 0; output < kPanel; output++) {
    float exact = magnitude(values[output], kBlock) / 127;
    uint32_t bits;
    std::memcpy(&bits, &exact, sizeof bits);
    // Rounded up, so that no weight exceeds 127 steps.
    scales[paired(output)] = exact == exact ? (bits + 0xffff) >> 16 : 0x7fc0;
  }
  for (int output = 0; output < kPanel; output++) {
    int16_t rounded[kBlock];
    round_blocks(values[output], kBlock, from_bfloat(scales[paired(output)]), rounded);
    int8_t steps[kBlock];
    for (int i = 0; i < kBlock; i++) steps[i] = static_cast<int8_t>(rounded[i]);
    std::memcpy(pairs[output], steps, sizeof steps);
  }
  transpose(pairs, kBlock / 2, block);
  std::memcpy(block + sizeof pairs, scales, sizeof scales);
}

inline void pack(const Panels& matrix, int panel, const StoredRow* rows, int first, int last) {
  std::byte* data = matrix.data + panel * matrix.panel_bytes;
  for (int input = first; input < last; input += kBlock) {
    int count = smaller(kBlock, last - input);
    if (matrix.format == Format::int8) {
      pack_int8(rows, input - first, count, matrix.balance ? matrix.balance + input : nullptr,
                data + input / kBlock * kBlockBytes);
    } else if (matrix.format == Format::float32) {
      float values[kPanel][kBlock];
      for (int i = 0; i < kPanel; i++) widen(rows[i], input - first, count, values[i]);
      transpose(values, count, data + input * kPanel * sizeof(float));
    } else {
      uint16_t bits[kPanel][kBlock];
      for (int i = 0; i < kPanel; i++) {
        gather(rows[i], input - first, count,
               bits[matrix.format == Format::bfloat16 ? paired(i) : i]);
      }
      transpose(bits, count, data + input * kPanel * sizeof(uint16_t));
    }
  }
}

inline void unpack(const Panels& matrix, int output, float* row) {
  const std::byte* data = matrix.data + output / kPanel * matrix.panel_bytes;
  Format format = matrix.format;
  output %= kPanel;
  for (int first = 0; first < matrix.inputs; first += kBlock) {
    int count = smaller(kBlock, matrix.inputs - first);
    float values[kBlock];
    if (format == Format::int8) {
      auto* block = reinterpret_cast<const int8_t*>(data) + first / kBlock * kBlockBytes;
      auto* scales = reinterpret_cast<const uint16_t*>(block + kBlock * kPanel);
      float scale = from_bfloat(scales[paired(output)]);
      for (int i = 0; i < count; i++)
        values[i] = scale * block[(i / 2 * kPanel + output) * 2 + i % 2];
      for (int i = 0; matrix.balance && i < count; i++) values[i] *= matrix.balance[first + i];
    } else {
      int place = format == Format::bfloat16 ? paired(output) : output;
      widen({data + place * (format == Format::float32 ? 4 : 2), format, kPanel}, first, count,
            values);
    }
    std::memcpy(row + first, values, count * sizeof(float));
  }
}

}  // namespace nextok::NEXTOK_ISA
