// The kernels of training that work row by row.
#pragma once

#include "kernels/vector.h"
#include "training/kernels.h"

namespace nextok::NEXTOK_ISA {

struct Row {
  void* data;
  bool narrow;
  int width;

  Row(float* values, int width) : data(values), narrow(false), width(width) {}
  Row(Strided rows, int64_t index, int width)
      : data(static_cast<char*>(rows.data) + index * rows.stride * (rows.narrow ? 2 : 4)),
        narrow(rows.narrow),
        width(width) {}

  // The vector from column i, completed with `fill`.
  NEXTOK_INLINE Floats at(int i, float fill = 0) const {
    if (!narrow) return load_some(static_cast<const float*>(data) + i, width - i, fill);
    const auto* halves = static_cast<const uint16_t*>(data) + i;
    uint32_t bits[kPanel];
    float lanes[kPanel];
    if (width - i >= kPanel) [[likely]] {
      for (int k = 0; k < kPanel; k++) bits[k] = uint32_t{halves[k]} << 16;
      std::memcpy(lanes, bits, sizeof lanes);
      return load(lanes);
    }
    for (int k = 0; k < width - i; k++) bits[k] = uint32_t{halves[k]} << 16;
    std::memcpy(lanes, bits, (width - i) * sizeof(float));
    return load_some(lanes, width - i, fill);
  }

  NEXTOK_INLINE void set(int i, Floats values) const {
    if (!narrow) return store_some(static_cast<float*>(data) + i, width - i, values);
    auto* halves = static_cast<uint16_t*>(data) + i;
    uint32_t bits[kPanel];
    float lanes[kPanel];
    store(lanes, values);
    std::memcpy(bits, lanes, sizeof bits);
    if (width - i >= kPanel) [[likely]] {
      for (int k = 0; k < kPanel; k++) halves[k] = static_cast<uint16_t>((bits[k] + 0x8000) >> 16);
    } else {
      for (int k = 0; k < width - i; k++)
        halves[k] = static_cast<uint16_t>((bits[k] + 0x8000) >> 16);
    }
  }
};

NEXTOK_INLINE void copy_row(Row from, Row to) {
  for (int i = 0; i < from.width; i += kPanel) to.set(i, from.at(i));
}

NEXTOK_INLINE float inverse_rms(Row x, float epsilon) {
  Floats squares = splat(0);
  for (int i = 0; i < x.width; i += kPanel) squares = fma(x.at(i), x.at(i), squares);
  return 1 / sqrtf(total(squares) / x.width + epsilon);
}

NEXTOK_INLINE void norm_row(const RmsNorm& norm, Row x, Row y) {
  if (!norm.weight) return copy_row(x, y);
  Floats factor = splat(inverse_rms(x, norm.epsilon));
  for (int i = 0; i < x.width; i += kPanel)
    y.set(i, x.at(i) * factor * load_some(norm.weight + i, x.width - i));
}

NEXTOK_INLINE void norm_row_gradient(const RmsNorm& norm, Row x, Row of_y, Row of_x) {
  if (!norm.weight) return copy_row(of_y, of_x);
  int width = x.width;
  Floats factor = splat(inverse_rms(x, norm.epsilon)), along = splat(0);
  for (int i = 0; i < width; i += kPanel)
    along = fma(of_y.at(i) * load_some(norm.weight + i, width - i), x.at(i), along);
  along = splat(total(along) / width) * factor;  // the part of the gradient that only stretches x
  for (int i = 0; i < width; i += kPanel) {
    Floats unit = x.at(i) * factor, outer = of_y.at(i);
    of_x.set(i, (outer * load_some(norm.weight + i, width - i) - unit * along) * factor);
    if (float* sums = norm.of_weight)
      store_some(sums + i, width - i, fma(outer, unit, load_some(sums + i, width - i)));
  }
}

inline void rms_norm(const RmsNorm& norm, Strided x, Strided y, int width, int first, int last) {
  for (int row = first; row < last; row++) norm_row(norm, {x, row, width}, {y, row, width});
}

inline void rms_norm_gradient(const RmsNorm& norm, Strided x, Strided of_y, Strided of_x, int width,
                              int first, int last) {
  for (int row = first; row < last; row++)
    norm_row_gradient(norm, {x, row, width}, {of_y, row, width}, {of_x, row, width});
}

inline void swiglu(Strided gates, Strided ups, Strided ys, int width, int first, int last) {
  for (int row = first; row < last; row++) {
    Row gate(gates, row, width), up(ups, row, width), y(ys, row, width);
    for (int i = 0; i < width; i += kPanel)
      y.set(i, activate(Activation::silu, gate.at(i)) * up.at(i));
  }
}

inline void swiglu_gradient(Strided gates, Strided ups, Strided of_ys, Strided of_gates,
                            Strided of_ups, int width, int first, int last) {
  for (int row = first; row < last; row++) {
    Row gate(gates, row, width), up(ups, row, width), of_y(of_ys, row, width);
    Row of_gate(of_gates, row, width), of_up(of_ups, row, width);
    for (int i = 0; i < width; i += kPanel) {
      Floats x = gate.at(i), outer = of_y.at(i), one = splat(1);
      Floats sigmoid = one / (one + exp(splat(0) - x)), silu = x * sigmoid;
      of_gate.set(i, outer * up.at(i) * fma(silu, one - sigmoid, sigmoid));
      of_up.set(i, outer * silu);
    }
  }
}

// For 16 units from `index` on: `kept`, or 0 for those whose hash is below the threshold.
NEXTOK_INLINE Floats survivors(uint32_t index, uint64_t seed, uint32_t threshold, float kept) {
  float lanes[kPanel];
  for (uint32_t k = 0; k < kPanel; k++) {
    uint32_t hash = (index + k + static_cast<uint32_t>(seed)) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15 ^ static_cast<uint32_t>(seed >> 32)) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    lanes[k] = hash < threshold ? 0 : kept;
  }
  return load(lanes);
}

inline void residual(const Residual& sum, int width, int first, int last) {
  auto threshold = static_cast<uint32_t>(sum.dropout * 0x1p32);
  float kept = sum.scale / (1 - sum.dropout);
  for (int row = first; row < last; row++) {
    Row update(sum.update, row, width), y(sum.y, row, width);
    Row x(sum.x.data ? sum.x : sum.y, row, width);
    uint32_t start = static_cast<uint32_t>(row) * width;
    for (int i = 0; i < width; i += kPanel) {
      Floats factors = threshold ? survivors(start + i, sum.seed, threshold, kept) : splat(kept);
      y.set(i, fma(update.at(i), factors, sum.x.data ? x.at(i) : splat(0)));
    }
  }
}

inline void cross_entropy(Strided all, const int64_t* targets, float smoothing, float* losses,
                          float* weights, int width, int first, int last) {
  for (int row = first; row < last; row++) {
    Row logits(all, row, width);
    int target = static_cast<int>(targets[row]);
    if (target < 0) {
      for (int i = 0; i < width; i += kPanel) logits.set(i, splat(0));
      losses[2 * row] = losses[2 * row + 1] = 0;
      continue;
    }
    Floats most = splat(-INFINITY), sum = splat(0), mass = splat(0);
    for (int i = 0; i < width; i += kPanel)
      most = max(most, logits.at(i, -INFINITY)), sum = sum + logits.at(i);
    float peak = highest(most), mean = total(sum) / width;
    for (int i = 0; i < width; i += kPanel) {
      Floats weight = exp(logits.at(i, -INFINITY) - splat(peak));
      store(weights + i, weight), mass = mass + weight;
    }
    // The last term is NaN if any logit is not finite, which `exp` and `max` would hide.
    float whole = total(mass), normaliser = peak + logf(whole) + (mean - mean);
    losses[2 * row] = normaliser - lane(logits.at(target - target % kPanel), target % kPanel);
    losses[2 * row + 1] = normaliser - mean;
    weights[target] -= (1 - smoothing) * whole;
    for (int i = 0; i < width; i += kPanel)
      logits.set(i, fma(load(weights + i), splat(1 / whole), splat(-smoothing / width)));
  }
}

}  // namespace nextok::NEXTOK_ISA
