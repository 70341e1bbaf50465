// The weights of a Transformer, as Python assembles them from a spec.
#pragma once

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

struct Attention {
  Matrix input;                  // queries, keys and values; for cross-attention, queries alone
  std::optional<Matrix> across;  // for cross-attention, the keys and values of the source
  Matrix output;
  std::optional<Norm> query_norm, key_norm;
};

struct FeedForward {
  Matrix up;  // when gated, gates and values alternate in groups of 8
  Matrix down;
  Activation activation;
  bool gated;
};

struct Sublayer {
  Norm norm;
  std::variant<Attention, FeedForward> body;
};

struct Heads {
  int queries, keys, width;
  float scale;
};

// Each kind of position is a table that is empty when unused.
struct Positions {
  std::vector<float> added;        // positions x width
  std::vector<float> frequencies;  // of rotation, one for each pair in a head
  std::vector<float> bias;         // heads x distances, from -reach to reach
};

struct Stack {
  float embedding_scale;
  Positions positions;
  std::optional<Norm> embedding_norm;
  Heads heads;
  std::vector<Sublayer> sublayers;
  std::optional<Norm> final_norm;  // its presence puts each sublayer's norm first
};

struct Head {
  Matrix output;
  float scale;
  std::optional<Matrix> transform;
  Activation activation;
  std::optional<Norm> norm;
};

}  // namespace nextok
