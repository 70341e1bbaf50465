// What hybrid models have in place of attention: short convolutions and the gated delta rule.
#pragma once

#include "kernels/cell.h"

namespace nextok::NEXTOK_ISA {

inline void filter(const Filtering& job) {
  int kept = job.taps - 1;
  for (int i = 0; i < job.channels; i += kPanel) {
    int left = job.channels - i;
    Floats weights[kMostTaps], past[kMostTaps];
    for (int t = 0; t <= kept; t++)
      weights[t] = load_some(job.weights + t * job.tap_stride + i, left);
    for (int t = 0; t < kept; t++) past[t] = load_some(job.before + t * job.tap_stride + i, left);
    Floats bias = job.bias ? load_some(job.bias + i, left) : splat(0);
    for (size_t row = 0, at = i; row < size_t(job.rows); row++, at += job.stride) {
      past[kept] = load_some(job.x + at, left);
      if (job.input_gate) past[kept] = past[kept] * load_some(job.input_gate + at, left);
      Floats sum = bias;
      for (int t = 0; t <= kept; t++) {
        sum = fma(weights[t], past[t], sum);
        if (t) past[t - 1] = past[t];
      }
      sum = activate(job.activation, sum);
      store_some(job.x + at, left,
                 job.output_gate ? sum * load_some(job.output_gate + at, left) : sum);
    }
    for (int t = 0; t < kept; t++) store_some(job.after + t * job.tap_stride + i, left, past[t]);
  }
}

// The sum of the panel's vectors, each times its factor. Four sums hide the latency of each.
NEXTOK_INLINE Floats weighted_sum(const float* panel, const float* factors, int count) {
  Floats sums[] = {splat(0), splat(0), splat(0), splat(0)};
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    NEXTOK_UNROLL
    for (int j = 0; j < 4; j++) {
      sums[j] = fma(load(panel + (i + j) * kPanel), splat(factors[i + j]), sums[j]);
    }
  }
  for (; i < count; i++) sums[0] = fma(load(panel + i * kPanel), splat(factors[i]), sums[0]);
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

// Panels are independent, so each stays in the first-level cache for all the rows.
inline void delta_rule(const DeltaRule& shared) {
  const DeltaRule job = shared;  // or each vector store would force its fields to be read again
  size_t size = size_t{kPanel} * job.key_width;
  for (int first = 0; first < job.value_width; first += kPanel) {
    const float* before = job.before + first / kPanel * size;
    float* after = job.after + first / kPanel * size;
    int left = job.value_width - first;
    for (int row = 0; row < job.rows; row++, before = after) {
      const float* key = job.keys + row * job.stride;
      float* value = job.values + row * job.stride + first;
      Floats decay = splat(job.decays[row * job.rate_stride]);
      Floats error = load_some(value, left) - decay * weighted_sum(before, key, job.key_width);
      Floats change = error * splat(job.strengths[row * job.rate_stride]);
      for (int i = 0; i < job.key_width; i++) {
        NEXTOK_PREFETCH(reinterpret_cast<uintptr_t>(before + i * kPanel) + size * sizeof(float));
        store(after + i * kPanel, fma(splat(key[i]), change, decay * load(before + i * kPanel)));
      }
      store_some(value, left, weighted_sum(after, job.queries + row * job.stride, job.key_width));
    }
  }
}

inline void gate(float* x, const float* gates, int count, bool silu) {
  for (int i = 0; i < count; i += kPanel) {
    Floats sums = load_some(gates + i, count - i);
    Floats factors = silu ? activate(Activation::silu, sums) : sigmoid(sums);
    store_some(x + i, count - i, load_some(x + i, count - i) * factors);
  }
}

}  // namespace nextok::NEXTOK_ISA
