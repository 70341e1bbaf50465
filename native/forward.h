// The forward pass of a flat batch of tokens through a stack.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kv_cache.h"
#include "workspace.h"

namespace nextok {

// The rows of a batch that continue one sequence.
struct Segment {
  std::span<const int> tokens;
  History* history;
  const History* source;  // for cross-attention
};

// What the embedding, a sublayer or the final norm computed for the observed rows.
struct Observation {
  // Named tables of vectors, a row each, in the order computed. The last is the output.
  std::vector<std::pair<const char*, std::vector<float>>> parts;
  int keys;
  std::vector<float> weights;  // heads x rows x keys, for attention
};

// What a pass over one segment shows an observer.
struct Trace {
  std::vector<int> rows;  // to observe, ascending
  std::vector<Observation> observations;
};

// Runs stacks, and keeps their activations' memory from one pass to the next.
class Forward {
 public:
  explicit Forward(Workspace& space) : space_(space) {}

  // Returns the final vectors of the `wanted` rows, which ascend, valid until the next pass.
  // A causal stack extends each history. Any other overwrites it in every layer.
  Rows<float> run(const Stack& stack, const Matrix& tokens, bool causal,
                  std::span<const Segment> segments, std::span<const int> wanted, Trace* trace);

  // Fills the cross-attention keys and values of `sources` from their encoder's output.
  void store_source_kv(const Stack& decoder, Rows<float> encoded, std::span<const Segment> sources);

 private:
  class Pass;

  Workspace& space_;
  Scratch<float> residual_, projected_, mixed_, rotations_, scores_;
};

}  // namespace nextok
