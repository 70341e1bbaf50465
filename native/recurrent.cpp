#include "recurrent.h"

#include <algorithm>
#include <numeric>

#include "common.h"
#include "dispatch.h"

namespace nextok {

// A batch's rows by time: every sequence's first token, then every second one, and so on. With the
// longest sequence first, a step's rows lie together and in the order of the step before.
class Recurrent::Schedule {
 public:
  explicit Schedule(std::span<const std::vector<int>> tokens) : order(tokens.size()) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](int sequence) { return tokens[sequence].size(); });
    std::vector<size_t> firsts{0};
    for (const std::vector<int>& each : tokens) firsts.push_back(firsts.back() + each.size());
    rows.resize(firsts.back());
    for (size_t time = 0; ids.size() < rows.size(); time++) {
      for (int sequence : order) {
        if (time >= tokens[sequence].size()) break;
        rows[firsts[sequence] + time] = static_cast<int>(ids.size());
        ids.push_back(tokens[sequence][time]);
      }
      starts.push_back(static_cast<int>(ids.size()));
    }
  }

  std::vector<int> order;      // the sequences, longest first
  std::vector<int> starts{0};  // each step's first row, and then the number of rows
  std::vector<int> ids;        // each row's token
  std::vector<int> rows;       // where each of the batch's flat rows went
};

Recurrent::Recurrent(Matrix tokens, std::vector<Cell> cells, Matrix head, bool lstm, int threads)
    : tokens_(std::move(tokens)),
      cells_(std::move(cells)),
      lstm_(lstm),
      lm_head_({head, 1, std::nullopt, Activation::none, std::nullopt}),
      workspace_(threads) {
  require(fits(head, vocab_size(), width()), kMisfit);
  int64_t sums = int64_t{lstm ? 4 : 1} * width();
  for (const auto& [input, state] : cells_) {
    require(fits(input, sums, width()) && fits(state, sums, width()), kMisfit);
  }
}

// Replaces each row of x with the cell's output. Only the state's matmul has to wait for its step.
void Recurrent::advance(const Cell& cell, const Schedule& schedule, Rows<float> states,
                        Rows<float> x) {
  const auto& [order, starts, ids, rows] = schedule;
  Rows<float> sums = sums_.rows(rows.size(), cell.input.outputs());
  workspace_.matmul(cell.input, nullptr, x, starts.back(), sums);
  Rows<float> previous = previous_.rows(order.size(), width());
  for (size_t i = 0; i < order.size(); i++) std::copy_n(states[order[i]], width(), previous[i]);
  for (size_t time = 0; time + 1 < starts.size(); time++) {
    int first = starts[time], count = starts[time + 1] - first;
    workspace_.matmul(cell.state, nullptr, previous, count, {sums[first], sums.stride},
                      {.accumulate = true});
    for (int i = 0; i < count; i++) {
      float* state = states[order[i]];
      kernels().recur(sums[first + i], width(), state, lstm_ ? state + width() : nullptr);
      std::copy_n(state, width(), x[first + i]);
    }
    previous = {x[first], x.stride};
  }
}

Rows<float> Recurrent::run(const RecurrentBatch& batch) {
  size_t state_floats = cells_.size() * layer_floats();
  require(batch.states.size() == batch.tokens.size() * state_floats, "each sequence needs a state");
  check_batch(batch.tokens, batch.wanted, vocab_size());
  Rows<float> vectors = vectors_.rows(batch.wanted.size(), width());
  if (batch.tokens.empty()) return vectors;
  Schedule schedule(batch.tokens);
  Rows<float> x = outputs_.rows(schedule.ids.size(), width());
  for (size_t row = 0; row < schedule.ids.size(); row++) {
    kernels().unpack(tokens_.panels(), schedule.ids[row], x[row]);
  }
  for (size_t layer = 0; layer < cells_.size(); layer++) {
    advance(cells_[layer], schedule, {&batch.states[layer * layer_floats()], state_floats}, x);
  }
  for (size_t i = 0; i < batch.wanted.size(); i++) {
    std::copy_n(x[schedule.rows[batch.wanted[i]]], width(), vectors[i]);
  }
  return vectors;
}

void Recurrent::embed(const RecurrentBatch& batch, Rows<float> vectors) {
  Rows<float> result = run(batch);
  for (size_t row = 0; row < batch.wanted.size(); row++) {
    std::copy_n(result[row], width(), vectors[row]);
  }
}

std::vector<Summary> Recurrent::predict(const RecurrentBatch& batch, Rows<float> logits) {
  return lm_head_.predict(workspace_, run(batch), static_cast<int>(batch.wanted.size()), logits);
}

void Recurrent::score(const RecurrentBatch& batch, const Scoring& scoring) {
  scoring.check(batch.wanted.size(), vocab_size());
  lm_head_.score(workspace_, run(batch), scoring);
}

}  // namespace nextok
