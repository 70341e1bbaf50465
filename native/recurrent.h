#pragma once

#include <span>
#include <vector>

#include "lm_head.h"

namespace nextok {

// An LSTM's matrices have four outputs for each of an RNN's: see Kernels::recur.
struct Cell {
  Matrix input, state;
};

// Tokens that continue some sequences, and which of their rows, counted flat, are wanted.
struct RecurrentBatch {
  // By sequence and layer: the last output and then, in an LSTM, the memory. A pass advances them.
  std::span<float> states;
  std::vector<std::vector<int>> tokens;
  std::vector<int> wanted;
};

// A whole RNN or LSTM, with the checks and the results of Transformer. One caller at a time.
class Recurrent {
 public:
  Recurrent(Matrix tokens, std::vector<Cell> cells, Matrix head, bool lstm, int threads);

  void embed(const RecurrentBatch& batch, Rows<float> vectors);
  std::vector<Summary> predict(const RecurrentBatch& batch, Rows<float> logits);
  void score(const RecurrentBatch& batch, const Scoring& scoring);

  int width() const { return tokens_.inputs(); }
  int vocab_size() const { return tokens_.outputs(); }

 private:
  class Schedule;

  size_t layer_floats() const { return size_t{lstm_ ? 2u : 1u} * width(); }
  void advance(const Cell& cell, const Schedule& schedule, Rows<float> states, Rows<float> x);
  Rows<float> run(const RecurrentBatch& batch);

  Matrix tokens_;
  std::vector<Cell> cells_;
  bool lstm_;
  LMHead lm_head_;
  Workspace workspace_;
  Scratch<float> outputs_, sums_, previous_, vectors_;
};

}  // namespace nextok
