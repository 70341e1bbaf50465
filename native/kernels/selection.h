// Passes over a row of logits.
#pragma once

#include "kernels/vector.h"

namespace nextok::NEXTOK_ISA {

constexpr int kStretch = 1024;  // float32 would drop small terms from a longer sum

inline double log_sum_exp(const float* x, int count) {
  Floats largest = splat(x[0]), faults = splat(0);
  for (int i = 0; i < count; i += kPanel) {
    Floats values = load_some(x + i, count - i, x[0]);
    largest = max(largest, values);
    faults = faults + (values - values);
  }
  float peak = highest(largest);
  double sum = total(faults);
  for (int first = 0; first < count; first += kStretch) {
    Floats terms = splat(0);
    for (int i = first; i < smaller(count, first + kStretch); i += kPanel) {
      terms = terms + exp(load_some(x + i, count - i, -INFINITY) - splat(peak));
    }
    sum += total(terms);
  }
  return peak + log(sum);
}

inline double expectation(const float* x, int count, float normaliser, const float* values,
                          float origin) {
  double sum = 0;
  for (int first = 0; first < count; first += kStretch) {
    Floats terms = splat(0);
    for (int i = first; i < smaller(count, first + kStretch); i += kPanel) {
      Floats probability = exp(load_some(x + i, count - i, -INFINITY) - splat(normaliser));
      terms = fma(probability, load_some(values + i, count - i) - splat(origin), terms);
    }
    sum += total(terms);
  }
  return sum;
}

inline void softmax_weights(const float* x, int count, float peak, float scale, float* weights) {
  for (int i = 0; i < count; i += kPanel) {
    store_some(weights + i, count - i,
               exp((load_some(x + i, count - i) - splat(peak)) * splat(scale)));
  }
}

inline double sum_above(const float* x, int count, float threshold) {
  constexpr int kRun = 8 * kPanel;  // few enough that the sum is good to a float's last bits
  double sum = 0;
  for (int first = 0; first < count; first += kRun) {
    Floats terms = splat(0);
    for (int i = first; i < smaller(count, first + kRun); i += kPanel) {
      terms = terms + if_above(load_some(x + i, count - i), threshold);
    }
    sum += total(terms);
  }
  return sum;
}

inline int find_above(const float* x, int start, int count, float threshold) {
  int i = start;
  while (i + kPanel <= count && !any_above(load(x + i), threshold)) i += kPanel;
  while (i < count && !(x[i] > threshold)) i++;
  return i;
}

}  // namespace nextok::NEXTOK_ISA
