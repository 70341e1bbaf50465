#include "forward.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common.h"
#include "dispatch.h"

namespace nextok {
namespace {

constexpr int kQueriesPerTask = 4 * kMostTileRows;

// A history's pages as the kernels take them.
class PageTable {
 public:
  explicit PageTable(const History* history) {
    if (!history) return;
    pool_ = history->pool.get();
    for (const Memory& page : history->pages) pages_.push_back(page.get());
  }

  HeadCache head(int index) const {
    return {pages_.data(), index * pool_->head_bytes, pool_->head_width, pool_->half};
  }

 private:
  const PagePool* pool_ = nullptr;
  std::vector<std::byte*> pages_;
};

}  // namespace

void Forward::store_source_kv(const Stack& decoder, Rows<float> encoded,
                              std::span<const Segment> sources) {
  std::vector<PageTable> tables;
  std::vector<int> first_rows{0};
  for (const Segment& source : sources) {
    tables.emplace_back(source.history);
    first_rows.push_back(first_rows.back() + static_cast<int>(source.tokens.size()));
  }
  int heads = decoder.heads.keys, width = decoder.heads.width, first_head = 0;
  for (const Sublayer& sublayer : decoder.sublayers) {
    const auto* attention = std::get_if<Attention>(&sublayer.body);
    if (!attention || !attention->across) continue;
    Rows<float> projected = projected_.rows(first_rows.back(), attention->across->outputs());
    space_.matmul(*attention->across, nullptr, encoded, first_rows.back(), projected);
    space_.pool().for_each(static_cast<int>(sources.size()) * heads, [&](int task, int) {
      int source = task / heads, head = task % heads;
      for (int row = first_rows[source]; row < first_rows[source + 1]; row++) {
        float* key = projected[row] + head * width;
        if (attention->key_norm) apply(*attention->key_norm, key, key);
        kernels().store_kv(tables[source].head(first_head + head), row - first_rows[source], key,
                           key + heads * width);
      }
    });
    first_head += heads;
  }
}

class Forward::Pass {
 public:
  Pass(Forward& owner, const Stack& stack, int width, bool causal,
       std::span<const Segment> segments, Trace* trace)
      : owner_(owner),
        space_(owner.space_),
        stack_(stack),
        heads_(stack.heads),
        width_(width),
        causal_(causal),
        trace_(trace) {
    int group = heads_.queries / heads_.keys;
    for (const Segment& segment : segments) {
      int count = static_cast<int>(segment.tokens.size()), start = segment.history->length;
      int source_length = segment.source ? segment.source->length : 0;
      for (int head = 0; head < heads_.keys; head++) {
        for (int first = 0; first < count * group; first += kQueriesPerTask) {
          tasks_.push_back({static_cast<int>(runs_.size()), head, first,
                            std::min(kQueriesPerTask, count * group - first)});
        }
      }
      runs_.push_back({segment.tokens, rows_, count, start, source_length,
                       PageTable(segment.history), PageTable(segment.source)});
      for (int i = 0; i < count; i++) positions_.push_back(start + i);
      rows_ += count;
      most_keys_ = std::max({most_keys_, start + count, source_length});
    }
    x_ = owner_.residual_.rows(rows_, width);
  }

  Rows<float> run(const Matrix& tokens, std::span<const int> wanted) {
    embed(tokens);
    report();
    for (const Sublayer& sublayer : stack_.sublayers) {
      const Norm* before = stack_.final_norm ? &sublayer.norm : nullptr;
      if (before) note("norm", x_, width_, before);
      if (const auto* attention = std::get_if<Attention>(&sublayer.body)) {
        attend(*attention, before);
      } else {
        // Nothing looks at the other rows after the last attention.
        if (&sublayer == &stack_.sublayers.back() && !trace_) keep(wanted);
        feed_forward(std::get<FeedForward>(sublayer.body), before);
      }
      note("sum", x_, width_);
      if (!before) normalise(sublayer.norm);
      report();
    }
    if (stack_.final_norm) {
      note("norm", x_, width_, &*stack_.final_norm);
      report();
    }
    keep(wanted);
    if (stack_.final_norm) space_.normalise(*stack_.final_norm, x_, rows_);
    return x_;
  }

 private:
  struct Run {
    std::span<const int> tokens;
    int first_row, count, start, source_length;
    PageTable history, source;
  };
  // Queries that share a key head, counted by row and then by head within the group.
  struct Task {
    int run, key_head, first, count;
  };

  void embed(const Matrix& table) {
    std::vector<int> tokens;
    for (const Run& run : runs_) tokens.insert(tokens.end(), run.tokens.begin(), run.tokens.end());
    const Positions& positions = stack_.positions;
    size_t pairs = positions.frequencies.size();
    rotations_ = owner_.rotations_.rows(rows_, 2 * pairs);
    space_.for_each_row(rows_, [&](int row) {
      float* x = x_[row];
      kernels().unpack(table.panels(), tokens[row], x);
      for (int i = 0; i < width_; i++) x[i] *= stack_.embedding_scale;
      for (size_t i = 0; i < pairs; i++) {
        float angle = static_cast<float>(positions_[row]) * positions.frequencies[i];
        rotations_[row][i] = std::cos(angle), rotations_[row][pairs + i] = std::sin(angle);
      }
    });
    note("token", x_, width_);
    if (!positions.added.empty()) {
      Rows<const float> added{positions.added.data(), static_cast<size_t>(width_)};
      space_.for_each_row(rows_, [&](int row) {
        for (int i = 0; i < width_; i++) x_[row][i] += added[positions_[row]][i];
      });
      if (trace_) note("position", Rows{added[positions_[0]], added.stride}, width_);
      note("sum", x_, width_);
    }
    if (stack_.embedding_norm) normalise(*stack_.embedding_norm);
  }

  void normalise(const Norm& norm) {
    space_.normalise(norm, x_, rows_);
    note("norm", x_, width_);
  }

  void feed_forward(const FeedForward& layer, const Norm* norm) {
    Rows<float> inner = owner_.projected_.rows(rows_, layer.down.inputs());
    space_.matmul(layer.up, norm, x_, rows_, inner, {layer.activation, layer.gated});
    note("hidden", inner, layer.down.inputs());
    bool relu =
        layer.activation == Activation::relu || layer.activation == Activation::relu_squared;
    space_.matmul(layer.down, nullptr, inner, rows_, x_, {.accumulate = true, .after_relu = relu});
  }

  void attend(const Attention& layer, const Norm* norm) {
    bool cross = layer.across.has_value();
    projected_ = owner_.projected_.rows(rows_, layer.input.outputs());
    mixed_ = owner_.mixed_.rows(rows_, layer.output.inputs());
    space_.matmul(layer.input, norm, x_, rows_, projected_);

    // When each task needs only keys of its own, one parallel loop serves for both.
    int key_tasks = static_cast<int>(runs_.size()) * heads_.keys;
    bool together = key_tasks == std::ssize(tasks_);
    if (!cross && !together) {
      space_.pool().for_each(key_tasks, [&](int task, int) {
        store_kv(layer, runs_[task / heads_.keys], task % heads_.keys);
      });
    }
    if (trace_) {
      seen_.keys = cross ? runs_[0].source_length : runs_[0].start + rows_;
      seen_.weights.resize(size_t{1} * heads_.queries * trace_->rows.size() * seen_.keys);
    }
    Rows<float> scores =
        owner_.scores_.rows(space_.pool().threads(), kMostTileRows * round_up(most_keys_, kPanel));
    space_.pool().for_each(static_cast<int>(tasks_.size()), [&](int index, int thread) {
      const Task& task = tasks_[index];
      if (index + 1 < std::ssize(tasks_)) prefetch(tasks_[index + 1], cross);
      if (!cross && together) store_kv(layer, runs_[task.run], task.key_head);
      mix(layer, task, scores[thread]);
    });
    if (trace_) note_attention(cross);
    if (cross || causal_) (cross ? source_head_ : history_head_) += heads_.keys;
    space_.matmul(layer.output, nullptr, mixed_, rows_, x_, {.accumulate = true});
  }

  void store_kv(const Attention& layer, const Run& run, int head) {
    for (int row = run.first_row; row < run.first_row + run.count; row++) {
      float* key = projected_[row] + (heads_.queries + head) * heads_.width;
      if (layer.key_norm) apply(*layer.key_norm, key, key);
      rotate(key, row);
      kernels().store_kv(run.history.head(history_head_ + head), positions_[row], key,
                         key + heads_.keys * heads_.width);
    }
  }

  void mix(const Attention& layer, const Task& task, float* scores) {
    const Run& run = runs_[task.run];
    bool cross = layer.across.has_value();
    const std::vector<float>& bias = stack_.positions.bias;
    int group = heads_.queries / heads_.keys;
    int distances = cross ? 0 : static_cast<int>(bias.size()) / heads_.queries;
    Query queries[kQueriesPerTask];
    for (int i = 0; i < task.count; i++) {
      int row = run.first_row + (task.first + i) / group, position = positions_[row];
      int head = task.key_head * group + (task.first + i) % group;
      float* vector = projected_[row] + head * heads_.width;
      if (layer.query_norm) apply(*layer.query_norm, vector, vector);
      if (!cross) rotate(vector, row);
      queries[i] = {.vector = vector,
                    .output = mixed_[row] + head * heads_.width,
                    .position = position,
                    .visible = cross ? run.source_length : (causal_ ? position + 1 : run.count),
                    .bias = distances ? &bias[head * distances + distances / 2] : nullptr,
                    .reach = distances / 2,
                    .weights = trace_ ? place_for_weights(head, row) : nullptr};
    }
    kernels().attend(cache(task, cross), queries, task.count, heads_.scale, scores);
  }

  HeadCache cache(const Task& task, bool cross) const {
    const Run& run = runs_[task.run];
    return cross ? run.source.head(source_head_ + task.key_head)
                 : run.history.head(history_head_ + task.key_head);
  }

  // A task fetches ahead within its own pages, which leaves the first and the one it writes.
  void prefetch(const Task& task, bool cross) const {
    const Run& run = runs_[task.run];
    kernels().prefetch(cache(task, cross), 0);
    if (!cross && run.start >= kPanel) kernels().prefetch(cache(task, cross), run.start / kPanel);
  }

  void rotate(float* vector, int row) const {
    int pairs = static_cast<int>(stack_.positions.frequencies.size());
    if (pairs) kernels().rotate(vector, pairs, rotations_[row], rotations_[row] + pairs);
  }

  void keep(std::span<const int> wanted) {
    if (rows_ == std::ssize(wanted)) return;
    rows_ = static_cast<int>(wanted.size());
    for (int row = 0; row < rows_; row++) {
      if (wanted[row] != row) std::copy_n(x_[wanted[row]], width_, x_[row]);
    }
  }

  // Copies the observed rows. `norm` is one that the pass applies only inside a matmul, or later.
  template <class Float>
  void note(const char* name, Rows<Float> values, int width, const Norm* norm = nullptr) {
    if (!trace_) return;
    std::vector<float>& copy = seen_.parts.emplace_back(name, std::vector<float>()).second;
    for (int row : trace_->rows) {
      copy.insert(copy.end(), values[row], values[row] + width);
      if (norm) apply(*norm, values[row], &copy[copy.size() - width]);
    }
  }

  void note_attention(bool cross) {
    int queries = heads_.queries * heads_.width, keys = heads_.keys * heads_.width;
    note("query", projected_, queries);
    if (!cross) {
      note("key", Rows{projected_.data + queries, projected_.stride}, keys);
      note("value", Rows{projected_.data + queries + keys, projected_.stride}, keys);
    }
    note("mixed", mixed_, queries);
  }

  float* place_for_weights(int head, int row) {
    const std::vector<int>& rows = trace_->rows;
    auto found = std::ranges::lower_bound(rows, row);
    if (found == rows.end() || *found != row) return nullptr;
    return &seen_.weights[(head * rows.size() + (found - rows.begin())) * seen_.keys];
  }

  void report() {
    if (trace_) trace_->observations.push_back(std::exchange(seen_, {}));
  }

  Forward& owner_;
  Workspace& space_;
  const Stack& stack_;
  const Heads& heads_;
  const int width_;
  const bool causal_;
  Trace* const trace_;

  std::vector<Run> runs_;
  std::vector<Task> tasks_;
  std::vector<int> positions_;  // of each row
  int rows_ = 0, most_keys_ = 0;
  int history_head_ = 0, source_head_ = 0;  // where the current layer's heads lie in a page
  Rows<float> x_{}, projected_{}, mixed_{}, rotations_{};
  Observation seen_{};
};

Rows<float> Forward::run(const Stack& stack, const Matrix& tokens, bool causal,
                         std::span<const Segment> segments, std::span<const int> wanted,
                         Trace* trace) {
  for (const Segment& segment : segments) {
    segment.history->reserve(static_cast<int>(segment.tokens.size()));
  }
  Rows<float> result =
      Pass(*this, stack, tokens.inputs(), causal, segments, trace).run(tokens, wanted);
  for (const Segment& segment : segments) {
    if (causal) segment.history->length += static_cast<int>(segment.tokens.size());
  }
  return result;
}

}  // namespace nextok
