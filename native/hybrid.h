// The bodies that keep a state of fixed size: short convolutions and linear attention.
#pragma once

#include <span>

#include "workspace.h"

namespace nextok {

// One sequence's rows in a batch, and its recurrent state before and after them.
struct StatefulRows {
  int first_row, count;
  Memory before, after;
};

// The floats of a sequence's state that each takes.
size_t state_size(const Filter& filter);
size_t state_size(const LinearAttention& body);

// Each takes its body's projections of a batch, and returns the part of them that it has replaced
// with the input of the body's last matmul.
Rows<float> convolve(ThreadPool& pool, const Convolution& body, Rows<float> projected,
                     std::span<const StatefulRows> sequences);
Rows<float> attend_linearly(ThreadPool& pool, const LinearAttention& body, Rows<float> projected,
                            Rows<float> rates, std::span<const StatefulRows> sequences);

}  // namespace nextok
