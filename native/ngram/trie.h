#pragma once

#include <span>
#include <stdexcept>

#include "ngram/vocabulary.h"

namespace nextok::ngram {

// The n-grams of one order, sorted. See `Level` in checkpoints/ngrams.py.
struct Level {
  std::span<const Id> starts, tokens;
  std::span<const float> logprobs, backoffs;
};

// The arrays may come from a damaged file, so each index taken from them is checked where it is
// used.
struct Damaged : std::runtime_error {
  Damaged() : std::runtime_error("an index is out of range") {}
};

struct SentenceScores {
  std::vector<double> logprobs;
  std::vector<int64_t> counts, unknowns;
};

// A back-off model over arrays that it does not own. Results are natural logarithms.
class Trie {
 public:
  explicit Trie(std::vector<Level> levels);

  size_t vocab_size() const { return levels_[0].tokens.size(); }
  size_t order() const { return levels_.size(); }

  // An n-gram's index in its level, or kNone.
  Id find(std::span<const Id> ngram) const;

  // The log-probability of every token after a history.
  void predict(std::span<const Id> history, std::span<float> logprobs) const;

  // Each token's log-probability after those before it, bit for bit as `predict` gives it.
  // kStart and kNone cut off the history, and cannot be predicted.
  std::vector<float> score(std::span<const Id> tokens) const;

  // Sentence i is tokens[ends[i - 1]:ends[i]].
  SentenceScores score_sentences(std::span<const Id> tokens, std::span<const int64_t> ends,
                                 bool bos, bool eos) const;

 private:
  std::vector<Level> levels_;
};

}  // namespace nextok::ngram
