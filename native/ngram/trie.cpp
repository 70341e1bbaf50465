#include "ngram/trie.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "common.h"
#include "simd/common.h"

namespace nextok::ngram {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr float kLn10 = std::numbers::ln10_v<float>;
constexpr size_t kGroup = 64;  // searches: what they fetch fits in the first-level cache

// The n-grams that extend one context, or what a search has left of them.
struct Range {
  Id first, count;
};

Range extensions(const Level& level, Id context) {
  Id first = level.starts[context], last = level.starts[context + 1];
  if (first > last || last > level.tokens.size()) throw Damaged();
  return {first, last - first};
}

// The one place where a token can be: a binary search without a comparison to mispredict.
Range narrow(const Level& level, Range range, Id token) {
  while (Id half = range.count / 2) {
    range.first += half & -Id(level.tokens[range.first + half] <= token);
    range.count -= half;
  }
  return range;
}

}  // namespace

Trie::Trie(std::vector<Level> levels) : levels_(std::move(levels)) {
  require(!levels_.empty() && vocab_size() > kEnd, "the special tokens are missing");
  size_t contexts = 1;
  for (const Level& level : levels_) {
    size_t count = level.tokens.size();
    require(count < kNone && level.starts.size() == contexts + 1 &&
                level.logprobs.size() == count &&
                (level.backoffs.size() == count || &level == &levels_.back()),
            "a level's arrays do not fit together");
    contexts = count;
  }
}

Id Trie::find(std::span<const Id> ngram) const {
  require(!ngram.empty() && ngram.size() <= order(), "the n-gram's order is out of range");
  require(ngram[0] < vocab_size(), "a token is out of range");
  Id index = ngram[0];
  for (size_t depth = 1; depth < ngram.size() && index != kNone; depth++) {
    const Level& level = levels_[depth];
    auto [first, count] = narrow(level, extensions(level, index), ngram[depth]);
    index = count && level.tokens[first] == ngram[depth] ? first : kNone;
  }
  return index;
}

void Trie::predict(std::span<const Id> history, std::span<float> logprobs) const {
  require(logprobs.size() == vocab_size(), "the array for the result has the wrong shape");
  std::ranges::copy(levels_[0].logprobs, logprobs.begin());
  for (size_t depth = 1; depth < order() && depth <= history.size(); depth++) {
    auto recent = history.last(depth);
    if (Id context = find(recent); context != kNone) {
      const Level& level = levels_[depth];
      float backoff = levels_[depth - 1].backoffs[context];
      for (float& logprob : logprobs) logprob += backoff;
      auto [first, count] = extensions(level, context);
      for (Id index = first; index < first + count; index++) {
        Id token = level.tokens[index];
        if (token >= vocab_size()) throw Damaged();
        if (!std::isnan(level.logprobs[index])) logprobs[token] = level.logprobs[index];
      }
    }
    if (recent[0] == kStart) break;
  }
  for (float& logprob : logprobs) logprob *= kLn10;
  logprobs[kStart] = kImpossible;
}

// A search mostly waits for memory. So the positions are taken an order at a time, in groups, and
// each stage fetches for the whole group what the next will read.
std::vector<float> Trie::score(std::span<const Id> tokens) const {
  struct Search {
    Id position;  // of the token to look for
    Id context;   // the index of the n-gram before it, in the level below
    Range range;
  };
  require(tokens.size() < kNone, "too many tokens");
  auto predictable = [&](Id i) {
    return i < tokens.size() && tokens[i] != kStart && tokens[i] != kNone;
  };
  std::vector<float> logprobs(tokens.size(), kImpossible);
  std::vector<Search> searches;
  searches.reserve(tokens.size());
  for (Id i = 0; i < tokens.size(); i++) {
    if (tokens[i] == kNone) continue;
    require(tokens[i] < vocab_size(), "a token is out of range");
    if (predictable(i)) logprobs[i] = levels_[0].logprobs[tokens[i]];
    if (predictable(i + 1)) searches.push_back({i + 1, tokens[i], {}});
  }
  for (size_t depth = 1; depth < order(); depth++) {
    const Level& level = levels_[depth];
    const float* backoffs = levels_[depth - 1].backoffs.data();
    if (level.tokens.empty()) {
      for (auto [position, context, range] : searches) logprobs[position] += backoffs[context];
      break;
    }
    size_t kept = 0;
    for (size_t start = 0; start < searches.size(); start += kGroup) {
      auto group = std::span(searches).subspan(start, std::min(kGroup, searches.size() - start));
      for (auto& [position, context, range] : group) {
        range = extensions(level, context);
        // Tokens ascend without repeats, so none lies beyond its own id; and common ones have low
        // ids.
        range.count = std::min(range.count, tokens[position] + 1);
        NEXTOK_PREFETCH(level.tokens.data() + range.first + range.count / 2);
        NEXTOK_PREFETCH(backoffs + context);
      }
      for (auto& [position, context, range] : group) {
        range = narrow(level, range, tokens[position]);
        NEXTOK_PREFETCH(level.logprobs.data() + range.first);
        if (depth + 1 < order()) NEXTOK_PREFETCH(levels_[depth + 1].starts.data() + range.first);
      }
      // Half of the searches fail, at random, so nothing here branches on the outcome.
      for (auto [position, context, range] : group) {
        Id index = std::min<size_t>(range.first, level.tokens.size() - 1);
        bool found = (range.count > 0) & (level.tokens[index] == tokens[position]);
        float choices[] = {logprobs[position] + backoffs[context], level.logprobs[index]};
        logprobs[position] = choices[found & !std::isnan(choices[1])];
        searches[kept] = {position + 1, index, {}};
        kept += found & predictable(position + 1);
      }
    }
    searches.resize(kept);
  }
  for (float& logprob : logprobs) logprob *= kLn10;
  return logprobs;
}

SentenceScores Trie::score_sentences(std::span<const Id> tokens, std::span<const int64_t> ends,
                                     bool bos, bool eos) const {
  std::vector<Id> framed;
  framed.reserve(tokens.size() + 3 * ends.size());
  int64_t start = 0;
  for (int64_t end : ends) {
    require(start <= end && size_t(end) <= tokens.size(), "the sentences do not fit the tokens");
    if (bos) framed.push_back(kStart);
    framed.insert(framed.end(), tokens.begin() + start, tokens.begin() + end);
    if (eos && (start == end || framed.back() != kEnd)) framed.push_back(kEnd);
    framed.push_back(kNone);
    start = end;
  }
  std::vector<float> logprobs = score(framed);
  SentenceScores scores;
  double sum = 0;
  int64_t count = 0, unknown = 0;
  for (size_t i = 0; i < framed.size(); i++) {
    if (framed[i] == kNone) {
      scores.logprobs.push_back(std::exchange(sum, 0));
      scores.counts.push_back(std::exchange(count, 0));
      scores.unknowns.push_back(std::exchange(unknown, 0));
    } else if (framed[i] != kStart) {
      sum += logprobs[i];
      count++;
      unknown += framed[i] == kUnknown;
    }
  }
  return scores;
}

}  // namespace nextok::ngram
