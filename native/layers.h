// The weights of a Transformer, as Python assembles them from a spec. spec.py describes each field.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "matrix.h"

namespace nextok {

struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;  // empty for an RMS norm
  float epsilon;
};

// Values that copies share. Empty when unused.
struct Table {
  std::shared_ptr<const std::vector<float>> values;

  const float* data() const { return values->data(); }
  int64_t size() const { return std::ssize(*values); }
};

// Matrices of one input, whose outputs lie end to end. There are several if their formats differ.
using Projection = std::vector<Matrix>;

struct Heads {
  int queries, kv, width;
  float scale;
  std::optional<Norm> query_norm, key_norm;  // as wide as a head or, in self-attention, as all
  size_t kv_offset = 0;  // where the first lies in a page of the KV cache; the model sets it
};

struct Attention {
  Heads heads;
  Projection qkv;  // and then the gates, if it is gated
  Matrix output;
  Table frequencies;    // of rotary positions, one for each pair that turns
  Table relative_bias;  // heads x distances, from -reach to reach
  float amplitude;
  int window;  // 0 for none
  bool gated;
};

struct CrossAttention {
  Heads heads;
  Matrix query, kv, output;  // `kv` projects the encoder's output
};

struct FeedForward {
  Matrix up;  // when gated, gates and values alternate in groups of 8
  Matrix down;
  Activation activation;
  bool gated;
};

struct Filter {
  int channels, taps;
  Table weights, bias;  // taps x channels; the bias may be empty
  size_t state_offset =
      0;  // of its last inputs, in a sequence's recurrent state; the model sets it
};

struct Convolution {
  Matrix input, output;
  Filter filter;
};

struct LinearAttention {
  int heads, key_heads, key_width, value_width;
  bool alternating;
  Projection qkv;    // and then the gates
  Projection rates;  // each head's strength, and then each one's decay
  Matrix output;
  Filter filter;
  Table decay_bias, decay_log;
  Norm norm;
  size_t state_offset = 0;  // of the heads' matrices
};

using Body = std::variant<Attention, CrossAttention, FeedForward, Convolution, LinearAttention>;

// post_norm(x + residual_scale * output_norm(body(pre_norm(x))))
struct Sublayer {
  Body body;
  std::optional<Norm> pre_norm, output_norm, post_norm;
  float residual_scale;
  bool parallel;
};

struct Embedding {
  float scale;
  Table positions;  // positions x width, to add
  std::optional<Norm> norm;
  std::optional<Matrix> widen;
};

struct Stack {
  Embedding embedding;
  std::vector<Sublayer> sublayers;
  std::optional<Norm> final_norm;
};

// output(scale * norm(activation(transform(x))))
struct Head {
  Matrix output;
  float scale;
  std::optional<Matrix> transform;
  Activation activation;
  std::optional<Norm> norm;
};

}  // namespace nextok
