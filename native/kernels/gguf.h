// GGUF's blocks: into panels and back, and their products with inputs. kernels.h has the layout.
#pragma once

#include "kernels/quantise.h"
#include "kernels/tile.h"

namespace nextok::NEXTOK_ISA {

// Calls function<Block>() for the block that holds a format.
template <class Function>
NEXTOK_INLINE void with_gguf_block(Format format, Function function) {
  if (format == Format::q4_0) return function.template operator()<BlockQ4>();
  if (format == Format::q4_k) return function.template operator()<BlockQ4K>();
  if (format == Format::q5_k) return function.template operator()<BlockQ5K>();
  if (format == Format::q6_k) return function.template operator()<BlockQ6K>();
  function.template operator()<BlockQ8>();
}

constexpr int kQuads = kRun / 4;        // a quad is four inputs' values, a byte each
constexpr int kQuadBytes = 4 * kPanel;  // for a whole panel

template <class Block>
constexpr int run_offset(int run) {
  return Block::kMultiples + run * Block::kBits * kQuadBytes;
}
template <class Block>
constexpr int multiples_offset(int group, bool of_minimum) {
  return (group * (1 + Block::kMins) + of_minimum) * kPanel;
}

NEXTOK_INLINE uint32_t word_at(const void* p) {
  uint32_t word;
  std::memcpy(&word, p, sizeof word);
  return word;
}

// `count` bits of each of four bytes, from bit `first` on.
NEXTOK_INLINE uint32_t bits_at(const void* p, int first, int count) {
  return word_at(p) >> first & ((1 << count) - 1) * 0x01010101u;
}

// A quad of one of the file's blocks. Those of q5_0 become signed bytes, like those of q8_0.
template <Format From>
NEXTOK_INLINE uint32_t stored_quad(const uint8_t* block, int run, int quad) {
  int at = 4 * quad;
  if constexpr (From == Format::q4_0) return bits_at(block + 2 + at % 16, at / 16 * 4, 4);
  if constexpr (From == Format::q5_0) {
    uint32_t fifths = (word_at(block + 2) >> at & 15) * 0x00204081 & 0x01010101;
    return bits_at(block + 6 + at % 16, at / 16 * 4, 4) | (fifths ^ 0x01010101) * 0xf0;
  }
  if constexpr (From == Format::q8_0) return word_at(block + 2 + at);
  if constexpr (From == Format::q4_k)
    return bits_at(block + 16 + run / 2 * 32 + at, run % 2 * 4, 4);
  if constexpr (From == Format::q5_k) {
    return bits_at(block + 48 + run / 2 * 32 + at, run % 2 * 4, 4) |
           bits_at(block + 16 + at, run, 1) << 4;
  }
  return bits_at(block + run / 4 * 64 + run % 2 * 32 + at, run % 4 / 2 * 4, 4) |
         bits_at(block + 128 + run / 4 * 32 + at, run % 4 * 2, 2) << 4;
}

template <Format From, class Block>
void pack_gguf_output(const uint8_t* stored, int output, Block& packed) {
  for (int which = 0; which <= Block::kMins; which++) {
    std::memcpy(&packed.scales[which][output], stored + (From == Format::q6_k ? 208 : 2 * which),
                2);
    for (int group = 0; Block::kMultiples && group < Block::kInputs / Block::kGroup; group++) {
      int multiple;
      if constexpr (Block::kMins) {  // 6 bits each, those of the last four groups in two pieces
        const uint8_t* at = stored + 4 + group % 4;
        multiple =
            group < 4 ? at[4 * which] & 63 : (at[8] >> 4 * which & 15) | at[4 * which] >> 6 << 4;
      } else {
        multiple = stored[192 + group];
      }
      packed.bytes[multiples_offset<Block>(group, which) + output] = which ? -multiple : multiple;
    }
  }
  constexpr int kBits = Block::kBits, kHigh = kBits - 4;
  for (int run = 0; run < Block::kInputs / kRun; run++) {
    uint32_t words[kBits] = {};
    NEXTOK_UNROLL
    for (int quad = 0; quad < kQuads; quad++) {
      uint32_t values = stored_quad<From>(stored, run, quad);
      if constexpr (kBits == 8) {
        words[quad] = values ^ simd::kByteOffset * 0x01010101u;
        continue;
      }
      words[quad / 2] |= (values & 0x0f0f0f0f) << quad % 2 * 4;
      if constexpr (kHigh)
        words[4 + quad * kHigh / 8] |= (values >> 4 & 0x0f0f0f0f) << quad * kHigh % 8;
    }
    int8_t* target = packed.bytes + run_offset<Block>(run) + 4 * output;
    for (int i = 0; i < kBits; i++) std::memcpy(target + i * kQuadBytes, &words[i], 4);
  }
}

template <Format From, class Block>
void pack_gguf_as(std::byte* panel, const StoredRow* rows, int first, int last) {
  static constexpr uint8_t kZeros[kStoredUnits[int(From)].bytes] = {};
  Block* blocks = reinterpret_cast<Block*>(panel) + first / Block::kInputs;
  for (int b = 0; b < (last - first) / Block::kInputs; b++) {
    for (int output = 0; output < kPanel; output++) {
      const auto* row = static_cast<const uint8_t*>(rows[output].data);
      pack_gguf_output<From>(row ? row + b * sizeof kZeros : kZeros, output, blocks[b]);
    }
  }
}

inline void pack_gguf(std::byte* panel, const StoredRow* rows, int first, int last) {
  switch (rows[0].format) {
    case Format::q4_0:
      return pack_gguf_as<Format::q4_0, BlockQ4>(panel, rows, first, last);
    case Format::q5_0:
      return pack_gguf_as<Format::q5_0, BlockQ8>(panel, rows, first, last);
    case Format::q8_0:
      return pack_gguf_as<Format::q8_0, BlockQ8>(panel, rows, first, last);
    case Format::q4_k:
      return pack_gguf_as<Format::q4_k, BlockQ4K>(panel, rows, first, last);
    case Format::q5_k:
      return pack_gguf_as<Format::q5_k, BlockQ5K>(panel, rows, first, last);
    default:
      return pack_gguf_as<Format::q6_k, BlockQ6K>(panel, rows, first, last);
  }
}

// Each output's scale for a group, or its minimum.
template <class Block>
NEXTOK_INLINE Floats group_scales(const Block& block, int group, bool minimum) {
  Floats scales = load(reinterpret_cast<const Half*>(block.scales[minimum]));
  if constexpr (!Block::kMultiples) return scales;
  return scales * load(block.bytes + multiples_offset<Block>(group, minimum));
}

template <class Block>
void unpack_gguf(const std::byte* panel, int output, int inputs, float* row) {
  constexpr int kBits = Block::kBits, kHigh = kBits - 4;
  for (int first = 0; first < inputs; first += Block::kGroup) {
    const Block& block = reinterpret_cast<const Block*>(panel)[first / Block::kInputs];
    int start = first % Block::kInputs, group = start / Block::kGroup;
    float scale = lane(group_scales(block, group, false), output), minimum = 0;
    if constexpr (Block::kMins) minimum = lane(group_scales(block, group, true), output);
    const int8_t* run = block.bytes + run_offset<Block>(start / kRun) + 4 * output;
    for (int i = 0; i < Block::kGroup; i++) {
      int quad = (start + i) % kRun / 4;
      auto byte = [&](int word) { return run[word * kQuadBytes + i % 4]; };
      int value = byte(quad / 2) >> quad % 2 * 4 & 15;
      if constexpr (kBits == 8) {
        value = static_cast<int8_t>(byte(quad) ^ simd::kByteOffset);
      } else {
        if (kHigh)
          value |= (byte(4 + quad * kHigh / 8) >> quad * kHigh % 8 & ((1 << kHigh) - 1)) << 4;
        if (!Block::kMins) value -= 1 << (kBits - 1);
      }
      row[first + i] = scale * value + minimum;
    }
  }
}

template <class Block>
void quantise_runs(const float* x, int inputs, InputRun* runs) {
  for (InputRun* run = runs; run < runs + inputs / kRun; run++, x += kRun) {
    Floats halves[] = {load(x), load(x + kPanel)}, most = splat(0), faults = splat(0);
    for (Floats half : halves) {
      most = max(most, abs(half)), faults = faults + (half - half);
      if (simd::kPairsSaturate && Block::kBits == 8) most = max(most, abs(half + swap<1>(half)));
    }
    run->scale = (highest(most) + total(faults)) * (1.0f / 127);
    Floats inverse = splat(run->scale > 1e-37f ? 1 / run->scale : 0), sums[2];
    for (int i = 0; i < 2; i++)
      sums[i] = store_rounded(halves[i] * inverse, run->values + i * kPanel);
    if (Block::kGroup == kRun) sums[0] = sums[0] + sums[1];
    if constexpr (Block::kMins) run->sum = total(sums[0]) * run->scale;
    for (int group = 0; group < kRun / Block::kGroup; group++) {
      run->first_sums[group] = Block::kMins ? 0 : first_sum<Block::kBits>(sums[group]);
    }
  }
}

// A register of a run's values, for the inputs of one quad.
template <int Bits, int Quad>
NEXTOK_INLINE simd::Int quad_weights(const int8_t* run) {
  if constexpr (Bits == 8) {
    return simd::load_int(run + Quad * kQuadBytes);
  } else {
    simd::Int pairs = simd::load_int(run + Quad / 2 * kQuadBytes);
    simd::Int low = Quad % 2 ? simd::high_nibbles(pairs) : simd::low_nibbles(pairs);
    if constexpr (Bits == 4) return low;
    constexpr int kFirst = Quad * (Bits - 4);
    simd::Int planes = simd::load_int(run + (4 + kFirst / 8) * kQuadBytes);
    return simd::with_high_bits<kFirst % 8, Bits - 4>(low, planes);
  }
}

// Adds the products of a run's quads from `Quad` on. `exact` has the sums of their group so far.
template <int Quad, int Rows, int Streams, class Block, class Prefetch>
NEXTOK_INLINE void add_quads(Tile<Rows, Streams>& tile,
                             simd::Int (&exact)[Rows][Streams * kRegisters],
                             const InputRun* const (&x)[Rows],
                             const Block* const (&panels)[Streams], ptrdiff_t b, int run,
                             Prefetch& prefetch) {
  constexpr int kBits = Block::kBits, kWide = Streams * kRegisters, kInGroup = Block::kGroup / 4;
  ptrdiff_t at = b * (Block::kInputs / kRun) + run;
  if (Quad <= kBits) prefetch(b);
  simd::Int weights[kWide];
  NEXTOK_UNROLL
  for (int k = 0; k < kWide; k++) {
    const int8_t* values = panels[k / kRegisters][b].bytes + run_offset<Block>(run);
    weights[k] = quad_weights<kBits, Quad>(values + k % kRegisters * 4 * kLanes);
  }
  NEXTOK_UNROLL
  for (int r = 0; r < Rows; r++) {
    simd::Int inputs = simd::load_inputs(x[r][at].values + 4 * Quad);
    NEXTOK_UNROLL
    for (int k = 0; k < kWide; k++) {
      if (Quad % kInGroup == 0)
        exact[r][k] = simd::splat_int(&x[r][at].first_sums[Quad / kInGroup]);
      exact[r][k] = simd::dot<kBits>(exact[r][k], weights[k], inputs);
    }
  }
  if constexpr ((Quad + 1) % kInGroup == 0) {
    int group = (run * kQuads + Quad) / kInGroup;
    NEXTOK_UNROLL
    for (int s = 0; s < Streams; s++) {
      Floats scales = group_scales(panels[s][b], group, false);
      Floats minima = group_scales(panels[s][b], group, Block::kMins);
      NEXTOK_UNROLL
      for (int r = 0; r < Rows; r++) {
        Floats& sum = tile.sums[s * Rows + r];
        sum = fma(to_floats<kBits>(&exact[r][s * kRegisters]), scales * splat(x[r][at].scale), sum);
        if constexpr (Block::kMins) sum = fma(minima, splat(x[r][at].sum), sum);
      }
    }
  }
  if constexpr (Quad + 1 < kQuads) add_quads<Quad + 1>(tile, exact, x, panels, b, run, prefetch);
}

// As Tile::add does. Within a group the sums are integers, and exact.
template <int Rows, int Streams, class Block, class Prefetch>
NEXTOK_INLINE void add_gguf(Tile<Rows, Streams>& tile, const InputRun* const (&x)[Rows],
                            const Block* const (&panels)[Streams], int count, Prefetch& prefetch) {
  for (ptrdiff_t b = 0; b < count; b++) {
    NEXTOK_NO_UNROLL
    for (int run = 0; run < Block::kInputs / kRun; run++) {
      simd::Int exact[Rows][Streams * kRegisters];
      add_quads<0>(tile, exact, x, panels, b, run, prefetch);
      if (Block::kBits == 8) prefetch(b);
    }
  }
}

}  // namespace nextok::NEXTOK_ISA
