// What every kind of model shares: checking a flat batch, and turning final vectors into results.
#pragma once

#include <span>
#include <vector>

#include "workspace.h"

namespace nextok {

constexpr size_t kMostRows = 1 << 20;
constexpr const char* kMisfit = "the weights do not fit the model's shape";

inline bool fits(const Matrix& matrix, int64_t outputs, int64_t inputs) {
  return matrix.outputs() == outputs && matrix.inputs() == inputs;
}

void check_tokens(std::span<const int> tokens, int vocab_size);
void check_rows(std::span<const int> rows, int64_t count);
// Each sequence's new tokens, and which of their rows, counted flat, are wanted.
void check_batch(std::span<const std::vector<int>> tokens, std::span<const int> wanted,
                 int vocab_size);

// What is worked out from a row of logits while it is still in cache.
struct Summary {
  double normaliser;         // the log-sum-exp
  std::vector<int> leaders;  // the best few tokens, in order
};

// What scoring asks about each wanted row, and where the answers go.
struct Scoring {
  struct Row {
    double logprob, boundary, entropy, rank;  // NaN unless asked for; engines/protocol.py has more
  };

  void check(size_t wanted, int vocab_size) const;

  std::span<const int> targets;
  std::span<const float> boundary;  // 1 for each token that begins a word, else 0; may be empty
  bool entropy;
  std::span<Row> rows;
};

// Turns final vectors into logits or scores. It may overwrite the vectors, and trusts
// that its arguments have been checked.
class LMHead {
 public:
  explicit LMHead(Head head) : head_(std::move(head)) {}

  std::vector<Summary> predict(Workspace& space, Rows<float> vectors, int count,
                               Rows<float> logits);
  void score(Workspace& space, Rows<float> vectors, const Scoring& scoring);

 private:
  void project(Workspace& space, Rows<float> vectors, int count, Rows<float> logits);

  Head head_;
  Scratch<float> transformed_, logits_;
};

}  // namespace nextok
