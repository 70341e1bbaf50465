#include "hybrid.h"

#include <cmath>

#include "dispatch.h"

namespace nextok {
namespace {

constexpr int kChannelsPerTask = 256;

float* state_at(const Memory& state, size_t offset) {
  return reinterpret_cast<float*>(state.get()) + offset;
}

// For `count` channels of x from `first`, without gates or an activation.
Filtering filtering(const Filter& filter, const StatefulRows& sequence, Rows<float> x, int first,
                    int count) {
  return {.x = x[sequence.first_row] + first,
          .input_gate = nullptr,
          .output_gate = nullptr,
          .stride = x.stride,
          .rows = sequence.count,
          .channels = count,
          .taps = filter.taps,
          .activation = Activation::none,
          .weights = filter.weights.data() + first,
          .bias = filter.bias.size() ? filter.bias.data() + first : nullptr,
          .before = state_at(sequence.before, filter.state_offset + first),
          .after = state_at(sequence.after, filter.state_offset + first),
          .tap_stride = static_cast<size_t>(filter.channels)};
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

size_t state_size(const Filter& filter) {
  return round_up<size_t>(size_t{1} * filter.channels * (filter.taps - 1), kPanel);
}

size_t state_size(const LinearAttention& body) {
  return size_t{1} * body.heads * body.key_width * round_up(body.value_width, kPanel);
}

Rows<float> convolve(ThreadPool& pool, const Convolution& body, Rows<float> projected,
                     std::span<const StatefulRows> sequences) {
  int width = body.filter.channels, slices = divide_up(width, kChannelsPerTask);
  Rows<float> x{projected.data + 2 * width, projected.stride};
  pool.for_each(static_cast<int>(sequences.size()) * slices, [&](int task, int) {
    int first = task % slices * kChannelsPerTask, count = std::min(kChannelsPerTask, width - first);
    Filtering job = filtering(body.filter, sequences[task / slices], x, first, count);
    job.input_gate = job.x - 2 * width, job.output_gate = job.x - width;
    kernels().filter(job);
  });
  return x;
}

Rows<float> attend_linearly(ThreadPool& pool, const LinearAttention& body, Rows<float> projected,
                            Rows<float> rates, std::span<const StatefulRows> sequences) {
  int key_width = body.key_width, value_width = body.value_width;
  int keys = body.key_heads * key_width, group = body.heads / body.key_heads;
  // RMS norms that give a key the length 1, and a query 1 / sqrt(key width).
  float width = static_cast<float>(key_width);
  Norm query_norm{std::vector(key_width, 1 / width), {}, 1e-6f / width};
  Norm key_norm{std::vector(key_width, 1 / std::sqrt(width)), {}, query_norm.epsilon};

  pool.for_each(static_cast<int>(sequences.size()) * body.key_heads, [&](int task, int) {
    const StatefulRows& sequence = sequences[task / body.key_heads];
    int key_head = task % body.key_heads, first_row = sequence.first_row;
    auto filtered = [&](int first, int count) {
      Filtering job = filtering(body.filter, sequence, projected, first, count);
      job.activation = Activation::silu;
      kernels().filter(job);
      return Rows<float>{job.x, job.stride};
    };
    Rows<float> query = filtered(key_head * key_width, key_width);
    Rows<float> key = filtered(keys + key_head * key_width, key_width);
    for (int row = 0; row < sequence.count; row++) {
      apply(query_norm, query[row], query[row]), apply(key_norm, key[row], key[row]);
    }
    for (int i = 0; i < group; i++) {
      int head = body.alternating ? i * body.key_heads + key_head : key_head * group + i;
      Rows<float> value = filtered(2 * keys + head * value_width, value_width);
      Rows<float> strength{rates[first_row] + head, rates.stride};
      Rows<float> decay{strength.data + body.heads, rates.stride};
      float speed = std::exp(body.decay_log.data()[head]), bias = body.decay_bias.data()[head];
      for (int row = 0; row < sequence.count; row++) {
        *strength[row] = 1 / (1 + std::exp(-*strength[row]));
        *decay[row] = std::exp(-speed * softplus(*decay[row] + bias));
        if (*decay[row] < 1e-20f) *decay[row] = 0;  // or the state would turn denormal, and slow
      }
      size_t offset = body.state_offset + head * (state_size(body) / body.heads);
      kernels().delta_rule({query.data, key.data, value.data, projected.stride, decay.data,
                            strength.data, rates.stride, sequence.count, key_width, value_width,
                            state_at(sequence.before, offset), state_at(sequence.after, offset)});
      for (int row = 0; row < sequence.count; row++) {
        apply(body.norm, value[row], value[row]);
        kernels().gate(value[row], value[row] + body.heads * value_width, value_width, true);
      }
    }
  });
  return {projected.data + 2 * keys, projected.stride};
}

}  // namespace nextok
