#include "lm_head.h"

#include <algorithm>
#include <cmath>

#include "common.h"
#include "dispatch.h"
#include "selection.h"

namespace nextok {
namespace {

constexpr size_t kLogitsBytes = 24 << 20;  // scoring holds no more logits than this at once
constexpr size_t kLeaders = 12;            // enough for four beams, with a few of them banned

}  // namespace

void check_tokens(std::span<const int> tokens, int vocab_size) {
  require(std::ranges::all_of(tokens, [&](int id) { return id >= 0 && id < vocab_size; }),
          "a token id lies outside the vocabulary");
}

void check_rows(std::span<const int> rows, int64_t count) {
  int previous = -1;
  for (int row : rows) {
    require(row > previous && row < count, "wanted rows must ascend within the batch");
    previous = row;
  }
}

void check_batch(std::span<const std::vector<int>> tokens, std::span<const int> wanted,
                 int vocab_size) {
  int64_t rows = 0;
  for (const std::vector<int>& each : tokens) {
    require(!each.empty(), "a sequence has no new tokens");
    check_tokens(each, vocab_size);
    rows += std::ssize(each);
  }
  require(rows <= int64_t{kMostRows}, "a batch is too large");
  check_rows(wanted, rows);
}

void Scoring::check(size_t wanted, int vocab_size) const {
  require(targets.size() == wanted && rows.size() == wanted, "each wanted row needs a target");
  require(boundary.empty() || std::ssize(boundary) == vocab_size,
          "the boundary does not fit the vocabulary");
  check_tokens(targets, vocab_size);
}

void LMHead::project(Workspace& space, Rows<float> vectors, int count, Rows<float> logits) {
  int width = head_.output.inputs();
  if (head_.transform) {
    Rows<float> transformed = transformed_.rows(count, width);
    space.matmul(*head_.transform, nullptr, vectors, count, transformed, {head_.activation});
    vectors = transformed;
  }
  if (head_.norm) space.normalise(*head_.norm, vectors, count);
  for (int row = 0; row < count && head_.scale != 1; row++) {
    for (float& value : std::span(vectors[row], width)) value *= head_.scale;
  }
  space.matmul(head_.output, nullptr, vectors, count, logits);
}

std::vector<Summary> LMHead::predict(Workspace& space, Rows<float> vectors, int count,
                                     Rows<float> logits) {
  int vocab_size = head_.output.outputs();
  project(space, vectors, count, logits);
  std::vector<Summary> summaries(count, {0, std::vector<int>(kLeaders)});
  space.pool().for_each(count, [&](int row, int) {
    auto& [normaliser, leaders] = summaries[row];
    normaliser = kernels().log_sum_exp(logits[row], vocab_size);
    keep_highest(std::span(logits[row], vocab_size), leaders);
  });
  return summaries;
}

void LMHead::score(Workspace& space, Rows<float> vectors, const Scoring& scoring) {
  int vocab_size = head_.output.outputs();
  size_t chunk = std::max<size_t>(1, kLogitsBytes / sizeof(float) / vocab_size / 12) * 12;
  for (size_t first = 0; first < scoring.rows.size(); first += chunk) {
    int count = static_cast<int>(std::min(chunk, scoring.rows.size() - first));
    Rows<float> logits = logits_.rows(count, vocab_size);
    project(space, {vectors[first], vectors.stride}, count, logits);
    space.pool().for_each(count, [&](int row, int) {
      const float* x = logits[row];
      float target = x[scoring.targets[first + row]];
      double normaliser = kernels().log_sum_exp(x, vocab_size);
      float rounded = static_cast<float>(normaliser);
      Scoring::Row& result = scoring.rows[first + row] = {target - normaliser, NAN, NAN, NAN};
      if (!scoring.boundary.empty()) {
        double mass = kernels().expectation(x, vocab_size, rounded, scoring.boundary.data(), 0);
        result.boundary = std::log(mass) + rounded - normaliser;
      }
      if (scoring.entropy) {
        result.entropy = -kernels().expectation(x, vocab_size, rounded, x, rounded);
        result.rank = 1 + std::count_if(x, x + vocab_size, [&](float y) { return y > target; });
      }
    });
  }
}

}  // namespace nextok
