// The lines of an ARPA file that hold n-grams. The rest of the format is in Python.
#pragma once

#include <span>

#include "ngram/vocabulary.h"

namespace nextok::ngram {

struct Entries {
  std::vector<Id> tokens;  // entries x order
  std::vector<float> logprobs, backoffs;
  std::vector<int64_t> lines;
};

// Reads entries up to the first line that is neither blank nor an entry, and returns the rest of
// the text. `line` follows along. Unigrams add their tokens to the vocabulary. Needs the GIL.
std::string_view parse_entries(std::string_view text, size_t order, Vocabulary& vocabulary,
                               int64_t& line, Entries& entries);

// `backoffs` is empty for the highest order.
std::string format_entries(const Vocabulary& vocabulary, size_t order, std::span<const Id> tokens,
                           std::span<const float> logprobs, std::span<const float> backoffs);

}  // namespace nextok::ngram
