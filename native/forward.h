// The forward pass of a flat batch of tokens through a stack.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "kv_cache.h"
#include "workspace.h"

namespace nextok {

// The tokens of a batch that continue one sequence: a piece of a prefill, or one token to decode.
struct Chunk {
  std::span<const int> tokens;
  Sequence* sequence;
};

// What the embedding, a sublayer or the final norm computed for the observed rows.
struct Observation {
  // Named tables of vectors, a row each, in the order computed. The last is the output.
  std::vector<std::pair<const char*, std::vector<float>>> parts;
  int keys;
  std::vector<float> weights;  // heads x rows x keys, for attention
};

// What a pass over one chunk shows an observer.
struct Trace {
  std::vector<int> rows;  // to observe, ascending
  std::vector<Observation> observations;
};

// Runs stacks, and keeps their activations' memory from one pass to the next.
class Forward {
 public:
  explicit Forward(Workspace& space) : space_(space) {}

  // Returns the final vectors of the `wanted` rows, which ascend, valid until the next pass.
  // A causal stack extends each KV cache. Any other overwrites it in every layer.
  Rows<float> run(const Stack& stack, const Matrix& tokens, bool causal,
                  std::span<const Chunk> chunks, std::span<const int> wanted, Trace* trace);

  // Fills the KV caches of `sources` for a decoder's cross-attention, from the encoder's output.
  void store_cross_kv(const Stack& decoder, Rows<float> encoded, std::span<Source* const> sources);

 private:
  class Pass;

  Workspace& space_;
  Scratch<float> residual_, earlier_, update_, projected_, attended_, scores_;
  std::map<const float*, Scratch<float>> rotations_;  // for each table of frequencies
};

}  // namespace nextok
