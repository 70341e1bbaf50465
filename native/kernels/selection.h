// Passes over a row of logits.
#pragma once

#include "kernels/functions.h"

namespace nextok::NEXTOK_ISA {

constexpr int kStretch = 1024;  // float32 would drop small terms from a longer sum

inline double log_sum_exp(const float* x, int count) {
  Floats largest = splat(x[0]), faults = splat(0);
  for (int i = 0; i < count; i += kPanel) {
    int second = smaller(count, i + kLanes);
    Floats a = load_some(x + i, count - i, x[0]), b = load_some(x + second, count - second, x[0]);
    largest = max(largest, max(a, b));
    faults = faults + ((a - a) + (b - b));
  }
  float peak = highest(largest);
  double sum = total(faults);
  for (int first = 0; first < count; first += kStretch) {
    Floats terms = splat(0);
    for (int i = first; i < smaller(count, first + kStretch); i += kLanes) {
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
    for (int i = first; i < smaller(count, first + kStretch); i += kLanes) {
      Floats probability = exp(load_some(x + i, count - i, -INFINITY) - splat(normaliser));
      terms = fma(probability, load_some(values + i, count - i) - splat(origin), terms);
    }
    sum += total(terms);
  }
  return sum;
}

inline int find_above(const float* x, int start, int count, float threshold) {
  int i = start;
  while (i + kLanes <= count && !any_above(load(x + i), splat(threshold))) i += kLanes;
  while (i < count && !(x[i] > threshold)) i++;
  return i;
}

}  // namespace nextok::NEXTOK_ISA
