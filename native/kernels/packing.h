// Weights into panels and back.
#pragma once

#include "kernels/gguf.h"

namespace nextok::NEXTOK_ISA {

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
  for (int i = 0; i < kBlock; i += kPanel) store(values + i, load(halves + i));
}

// Where an output lies among a panel's bfloat16 values.
constexpr int paired(int output) { return output % 8 * 2 + output / 8; }

// With the outputs unrolled, compilers turn this into vector shuffles.
template <class T, int Size>
NEXTOK_INLINE void transpose(const T (&rows)[kPanel][Size], int count, void* target) {
  T* __restrict columns = static_cast<T*>(target);
  for (int i = 0; i < count; i++) {
    NEXTOK_UNROLL
    for (int output = 0; output < kPanel; output++) columns[i * kPanel + output] = rows[output][i];
  }
}

// The scale as bfloat16: for int8 rounded up, so that no weight exceeds 127 steps.
template <int Bits>
uint16_t stored_scale(const Block& block) {
  float exact = Bits == 8 ? block.magnitude() / 127 : block.int4_scale();
  uint32_t bits;
  std::memcpy(&bits, &exact, sizeof bits);
  return exact == exact ? (bits + (Bits == 8 ? 0xffff : 0x8000)) >> 16 : 0x7fc0;
}

template <int Bits>
void pack_block(const StoredRow* rows, int first, int count, const float* factors, void* target) {
  auto& packed = *static_cast<WeightBlock<Bits>*>(target);
  Block inverses, blocks[kPanel];
  for (int i = 0; i < Block::kVectors; i++) {
    inverses.v[i] = splat(1.0f / kBlock) / load(factors + i * kPanel);
  }
  for (int output = 0; output < kPanel; output++) {
    float values[kBlock];
    widen(rows[output], first, count, values);
    Block& block = blocks[output];
    for (int i = 0; i < Block::kVectors; i++)
      block.v[i] = load(values + i * kPanel) * inverses.v[i];
    block.rotate();
    packed.scales[paired(output)] = stored_scale<Bits>(block);
  }
  uint32_t fours[kPanel][kBlock / 4];
  for (int output = 0; output < kPanel; output++) {
    uint32_t* own = fours[output];
    blocks[output].round<Bits == 4>(from_bfloat(packed.scales[paired(output)]),
                                    reinterpret_cast<int8_t*>(own));
    for (int i = 0; Bits == 8 && i < kBlock / 4; i++) own[i] ^= simd::kByteOffset * 0x01010101u;
    for (int i = 0; Bits == 4 && i < kBlock / 8; i++) {
      own[i] = ((own[2 * i] & 0x0f0f0f0f) | (own[2 * i + 1] & 0x0f0f0f0f) << 4) ^ 0x88888888;
    }
  }
  transpose(fours, kBlock / 4 * Bits / 8, packed.values);
}

template <int Bits>
void unpack_block(const WeightBlock<Bits>& packed, int output, const float* factors,
                  float* values) {
  for (int i = 0; i < kBlock; i++) {
    int8_t byte = packed.values[(i / 4 * Bits / 8 * kPanel + output) * 4 + i % 4];
    values[i] =
        Bits == 8 ? static_cast<int8_t>(byte ^ simd::kByteOffset) : (byte >> (i & 4) & 15) - 8;
  }
  Block block;
  for (int i = 0; i < Block::kVectors; i++) block.v[i] = load(values + i * kPanel);
  block.rotate();
  Floats scale = splat(from_bfloat(packed.scales[paired(output)]));
  for (int i = 0; i < Block::kVectors; i++) {
    store(values + i * kPanel, block.v[i] * scale * load(factors + i * kPanel));
  }
}

inline void pack(const Panels& matrix, int panel, const StoredRow* rows, int first, int last) {
  std::byte* data = matrix.data + panel * matrix.panel_bytes;
  if (matrix.format >= Format::q4_0) return pack_gguf(data, rows, first, last);
  for (int input = first; input < last; input += kBlock) {
    int count = smaller(kBlock, last - input);
    if (matrix.format == Format::int8) {
      pack_block<8>(rows, input - first, count, matrix.factors + input,
                    data + input / kBlock * sizeof(WeightBlock<8>));
    } else if (matrix.format == Format::int4) {
      pack_block<4>(rows, input - first, count, matrix.factors + input,
                    data + input / kBlock * sizeof(WeightBlock<4>));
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
  if (format >= Format::q4_0) {
    return with_gguf_block(
        format, [&]<class Packed>() { unpack_gguf<Packed>(data, output, matrix.inputs, row); });
  }
  for (int first = 0; first < matrix.inputs; first += kBlock) {
    int count = smaller(kBlock, matrix.inputs - first);
    float values[kBlock];
    if (format == Format::int8) {
      unpack_block(reinterpret_cast<const WeightBlock<8>*>(data)[first / kBlock], output,
                   matrix.factors + first, values);
    } else if (format == Format::int4) {
      unpack_block(reinterpret_cast<const WeightBlock<4>*>(data)[first / kBlock], output,
                   matrix.factors + first, values);
    } else {
      int place = format == Format::bfloat16 ? paired(output) : output;
      widen({data + place * (format == Format::float32 ? 4 : 2), format, kPanel}, first, count,
            values);
    }
    std::memcpy(row + first, values, count * sizeof(float));
  }
}

}  // namespace nextok::NEXTOK_ISA
