#include "forward.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common.h"
#include "dispatch.h"
#include "hybrid.h"

namespace nextok {
namespace {

constexpr int kQueriesPerTask = 4 * kMostTileRows;

// A KV cache's pages as the kernels take them.
class PageTable {
 public:
  explicit PageTable(const KVCache* cache) {
    if (!cache || !cache->pool) return;
    half_ = cache->pool->half;
    for (const Memory& page : cache->pages) pages_.push_back(page.get());
  }

  HeadCache head(const Heads& heads, int index) const {
    size_t offset = heads.kv_offset + index * kv_head_bytes(heads.width, half_);
    return {pages_.data(), offset, heads.width, half_};
  }

 private:
  std::vector<std::byte*> pages_;
  bool half_ = false;
};

}  // namespace

class Forward::Pass {
 public:
  Pass(Forward& owner, int width, bool causal, std::span<const Chunk> chunks, Trace* trace)
      : owner_(owner), space_(owner.space_), width_(width), causal_(causal), trace_(trace) {
    for (const auto& [tokens, sequence] : chunks) {
      int count = static_cast<int>(tokens.size()), cached = sequence->kv_cache.length;
      const KVCache* cross_cache = sequence->source ? &sequence->source->kv_cache : nullptr;
      int source_length = cross_cache ? cross_cache->length : 0;
      sequences_.push_back({rows_, count, cached, source_length, PageTable(&sequence->kv_cache),
                            PageTable(&sequence->window_cache), PageTable(cross_cache)});
      if (Memory before = sequence->recurrent.advance()) {
        states_.push_back({rows_, count, std::move(before), sequence->recurrent.values});
      }
      tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
      for (int i = 0; i < count; i++) positions_.push_back(cached + i);
      rows_ += count;
      most_keys_ = std::max({most_keys_, cached + count, source_length});
    }
    input_ = x_ = owner_.residual_.rows(rows_, width);
  }

  Rows<float> run(const Stack& stack, const Matrix& tokens, std::span<const int> wanted) {
    embed(stack.embedding, tokens);
    for (const Sublayer& sublayer : stack.sublayers) {
      // A feed-forward looks at no other row, so the last one can skip those that nobody wants.
      bool last = &sublayer == &stack.sublayers.back();
      if (!sublayer.parallel) input_ = x_;
      if (last && std::holds_alternative<FeedForward>(sublayer.body) && !trace_) keep(wanted);
      if (!last && (&sublayer)[1].parallel && !sublayer.parallel) {
        input_ = owner_.earlier_.rows(rows_, width_);
        space_.for_each_row(rows_, [&](int row) { std::copy_n(x_[row], width_, input_[row]); });
      }
      run_sublayer(sublayer);
    }
    if (stack.final_norm) {
      record("norm", x_, width_, &*stack.final_norm);
      finish_observation();
    }
    keep(wanted);
    if (stack.final_norm) space_.normalise(*stack.final_norm, x_, rows_);
    return x_;
  }

 private:
  struct SequenceRows {
    int first_row, count, cached, source_length;
    PageTable pages, window_pages, cross_pages;
  };
  // A body's last matmul is left to `run_sublayer`, which can then fuse the residual sum into it.
  struct OutputProjection {
    const Matrix& matrix;
    Rows<float> input;
  };
  // What self-attention and cross-attention tell `attend`.
  struct AttentionInputs {
    const Heads& heads;
    bool cross;
    Rows<float> projected;       // the queries and then, in self-attention, the keys and values
    Rows<float> rotations = {};  // the cosines and then the sines
    int pairs = 0;               // that turn
    const Table* bias = nullptr;
    int window = 0;
  };
  // Queries that share a KV head, counted by row and then by head within the group.
  struct Task {
    const SequenceRows* sequence;
    int kv_head, first, count;
  };

  void embed(const Embedding& embedding, const Matrix& table) {
    Rows<float> found = embedding.widen ? owner_.projected_.rows(rows_, table.inputs()) : x_;
    space_.for_each_row(rows_, [&](int row) {
      kernels().unpack(table.panels(), tokens_[row], found[row]);
      for (float& value : std::span(found[row], table.inputs())) value *= embedding.scale;
    });
    if (embedding.widen) space_.matmul(*embedding.widen, nullptr, found, rows_, x_);
    record("token", x_, width_);
    if (embedding.positions.size()) {
      Rows<const float> added{embedding.positions.data(), static_cast<size_t>(width_)};
      space_.for_each_row(rows_, [&](int row) {
        for (int i = 0; i < width_; i++) x_[row][i] += added[positions_[row]][i];
      });
      if (trace_) record("position", Rows{added[positions_[0]], added.stride}, width_);
      record("sum", x_, width_);
    }
    if (embedding.norm) {
      space_.normalise(*embedding.norm, x_, rows_);
      record("norm", x_, width_);
    }
    finish_observation();
  }

  void run_sublayer(const Sublayer& sublayer) {
    // The body's first matmul applies this norm.
    const Norm* pre_norm = sublayer.pre_norm ? &*sublayer.pre_norm : nullptr;
    if (pre_norm) record("norm", input_, width_, pre_norm);

    OutputProjection output =
        std::visit([&](const auto& body) { return run_body(body, pre_norm); }, sublayer.body);

    bool fused = !sublayer.output_norm && sublayer.residual_scale == 1;
    Rows<float> update = fused ? x_ : owner_.update_.rows(rows_, width_);
    space_.matmul(output.matrix, nullptr, output.input, rows_, update, {.accumulate = fused});
    if (!fused) {
      space_.for_each_row(rows_, [&](int row) {
        if (sublayer.output_norm) apply(*sublayer.output_norm, update[row], update[row]);
        for (int i = 0; i < width_; i++) x_[row][i] += sublayer.residual_scale * update[row][i];
      });
    }
    record("sum", x_, width_);

    if (sublayer.post_norm) {
      space_.normalise(*sublayer.post_norm, x_, rows_);
      record(pre_norm ? "post_norm" : "norm", x_, width_);
    }
    finish_observation();
  }

  OutputProjection run_body(const FeedForward& body, const Norm* pre_norm) {
    Rows<float> hidden = owner_.projected_.rows(rows_, body.down.inputs());
    space_.matmul(body.up, pre_norm, input_, rows_, hidden, {body.activation, body.gated});
    record("hidden", hidden, body.down.inputs());
    return {body.down, hidden};
  }

  OutputProjection run_body(const Attention& body, const Norm* pre_norm) {
    const Heads& heads = body.heads;
    int queries = heads.queries * heads.width, gates = queries + 2 * heads.kv * heads.width;
    Rows<float> qkv = owner_.projected_.rows(rows_, gates + body.gated * queries);
    space_.matmul(body.qkv, pre_norm, input_, rows_, qkv);
    for (auto [norm, first] : {std::pair{&heads.query_norm, 0}, {&heads.key_norm, queries}}) {
      if (*norm && !of_each_head(*norm, heads)) {
        space_.normalise(**norm, {qkv.data + first, qkv.stride}, rows_);
      }
    }
    const Table* bias = body.relative_bias.size() ? &body.relative_bias : nullptr;
    int pairs = static_cast<int>(body.frequencies.size());
    Rows<float> attended = attend({heads, false, qkv, rotations(body), pairs, bias, body.window});
    if (body.gated) {
      space_.for_each_row(
          rows_, [&](int row) { kernels().gate(attended[row], qkv[row] + gates, queries, false); });
      record("gated", attended, queries);
    }
    return {body.output, attended};
  }

  OutputProjection run_body(const Convolution& body, const Norm* pre_norm) {
    Rows<float> projected = owner_.projected_.rows(rows_, body.input.outputs());
    space_.matmul(body.input, pre_norm, input_, rows_, projected);
    Rows<float> filtered = convolve(space_.pool(), body, projected, states_);
    record("filtered", filtered, width_);
    return {body.output, filtered};
  }

  OutputProjection run_body(const LinearAttention& body, const Norm* pre_norm) {
    int values = body.output.inputs();
    Rows<float> projected = owner_.projected_.rows(rows_, body.filter.channels + values);
    Rows<float> rates = owner_.attended_.rows(rows_, 2 * body.heads);
    space_.matmul(body.qkv, pre_norm, input_, rows_, projected);
    space_.matmul(body.rates, pre_norm, input_, rows_, rates);
    Rows<float> recalled = attend_linearly(space_.pool(), body, projected, rates, states_);
    record("recalled", recalled, values);
    return {body.output, recalled};
  }

  OutputProjection run_body(const CrossAttention& body, const Norm* pre_norm) {
    Rows<float> queries = owner_.projected_.rows(rows_, body.query.outputs());
    space_.matmul(body.query, pre_norm, input_, rows_, queries);
    return {body.output, attend({body.heads, true, queries})};
  }

  // Computed once a pass, for all the layers that share the frequencies.
  Rows<float> rotations(const Attention& body) {
    size_t pairs = body.frequencies.size();
    if (!pairs) return {};
    const float* frequencies = body.frequencies.data();
    Rows<float>& found = rotations_[frequencies];
    if (found.data) return found;
    found = owner_.rotations_[frequencies].rows(rows_, 2 * pairs);
    space_.for_each_row(rows_, [&](int row) {
      for (size_t i = 0; i < pairs; i++) {
        float angle = static_cast<float>(positions_[row]) * frequencies[i];
        found[row][i] = std::cos(angle) * body.amplitude;
        found[row][pairs + i] = std::sin(angle) * body.amplitude;
      }
    });
    return found;
  }

  // Stores the new keys and values, and returns rows x heads x head width.
  Rows<float> attend(const AttentionInputs& in) {
    const Heads& heads = in.heads;
    Rows<float> attended = owner_.attended_.rows(rows_, heads.queries * heads.width);
    tasks_.clear();
    for (const SequenceRows& sequence : sequences_) {
      int queries = sequence.count * (heads.queries / heads.kv);
      for (int head = 0; head < heads.kv; head++) {
        for (int first = 0; first < queries; first += kQueriesPerTask) {
          tasks_.push_back({&sequence, head, first, std::min(kQueriesPerTask, queries - first)});
        }
      }
    }

    // When each task needs only keys that it stores itself, one parallel loop serves for both.
    int kv_tasks = static_cast<int>(sequences_.size()) * heads.kv;
    bool together = kv_tasks == std::ssize(tasks_);
    if (!in.cross && !together) {
      space_.pool().for_each(kv_tasks, [&](int task, int) {
        store_kv(in, sequences_[task / heads.kv], task % heads.kv);
      });
    }
    if (trace_) {
      seen_.keys = in.cross ? sequences_[0].source_length : sequences_[0].cached + rows_;
      seen_.weights.resize(size_t{1} * heads.queries * trace_->rows.size() * seen_.keys);
    }
    Rows<float> scores =
        owner_.scores_.rows(space_.pool().threads(), kMostTileRows * round_up(most_keys_, kPanel));
    space_.pool().for_each(static_cast<int>(tasks_.size()), [&](int index, int thread) {
      const Task& task = tasks_[index];
      if (index + 1 < std::ssize(tasks_)) prefetch(in, tasks_[index + 1]);
      if (!in.cross && together) store_kv(in, *task.sequence, task.kv_head);
      attend_queries(in, task, attended, scores[thread]);
    });
    if (trace_) record_attention(in, attended);
    return attended;
  }

  void store_kv(const AttentionInputs& in, const SequenceRows& sequence, int head) {
    const Heads& heads = in.heads;
    HeadCache cache = head_cache(in, sequence, head);
    for (int row = sequence.first_row; row < sequence.first_row + sequence.count; row++) {
      float* key = in.projected[row] + (heads.queries + head) * heads.width;
      if (of_each_head(heads.key_norm, heads)) apply(*heads.key_norm, key, key);
      rotate(in, key, row);
      kernels().store_kv(cache, positions_[row], key, key + heads.kv * heads.width);
    }
  }

  void attend_queries(const AttentionInputs& in, const Task& task, Rows<float> attended,
                      float* scores) {
    const Heads& heads = in.heads;
    const SequenceRows& sequence = *task.sequence;
    int group = heads.queries / heads.kv;
    int distances = in.bias ? static_cast<int>(in.bias->size() / heads.queries) : 0;
    Query queries[kQueriesPerTask];
    for (int i = 0; i < task.count; i++) {
      int row = sequence.first_row + (task.first + i) / group, position = positions_[row];
      int head = task.kv_head * group + (task.first + i) % group;
      float* vector = in.projected[row] + head * heads.width;
      if (of_each_head(heads.query_norm, heads)) apply(*heads.query_norm, vector, vector);
      rotate(in, vector, row);
      queries[i] = {
          .vector = vector,
          .output = attended[row] + head * heads.width,
          .position = position,
          .visible = in.cross ? sequence.source_length : (causal_ ? position + 1 : sequence.count),
          .bias = in.bias ? in.bias->data() + head * distances + distances / 2 : nullptr,
          .reach = distances / 2,
          .weights = trace_ ? place_for_weights(head, row) : nullptr,
          .hidden = hidden_keys(in, position)};
    }
    kernels().attend(head_cache(in, sequence, task.kv_head), queries, task.count, heads.scale,
                     scores);
  }

  static bool of_each_head(const std::optional<Norm>& norm, const Heads& heads) {
    return norm && std::ssize(norm->weight) == heads.width;
  }

  static int hidden_keys(const AttentionInputs& in, int position) {
    return in.window ? std::max(0, position + 1 - in.window) : 0;
  }

  static HeadCache head_cache(const AttentionInputs& in, const SequenceRows& sequence, int head) {
    const PageTable& own = in.window ? sequence.window_pages : sequence.pages;
    return (in.cross ? sequence.cross_pages : own).head(in.heads, head);
  }

  // A task fetches ahead within its own pages, which leaves the first and the one it writes.
  static void prefetch(const AttentionInputs& in, const Task& task) {
    HeadCache cache = head_cache(in, *task.sequence, task.kv_head);
    int written = task.sequence->cached / kPanel;
    kernels().prefetch(cache, hidden_keys(in, task.sequence->cached) / kPanel);
    if (!in.cross && written > 0) kernels().prefetch(cache, written);
  }

  static void rotate(const AttentionInputs& in, float* vector, int row) {
    if (in.pairs)
      kernels().rotate(vector, in.pairs, in.rotations[row], in.rotations[row] + in.pairs);
  }

  void keep(std::span<const int> wanted) {
    if (rows_ == std::ssize(wanted)) return;
    rows_ = static_cast<int>(wanted.size());
    for (int row = 0; row < rows_; row++) {
      if (wanted[row] == row) continue;
      std::copy_n(x_[wanted[row]], width_, x_[row]);
      if (input_.data != x_.data) std::copy_n(input_[wanted[row]], width_, input_[row]);
    }
  }

  // Copies the observed rows. `norm` is one that the pass applies only inside a matmul, or later.
  template <class Float>
  void record(const char* name, Rows<Float> values, int width, const Norm* norm = nullptr) {
    if (!trace_) return;
    std::vector<float>& copy = seen_.parts.emplace_back(name, std::vector<float>()).second;
    for (int row : trace_->rows) {
      copy.insert(copy.end(), values[row], values[row] + width);
      if (norm) apply(*norm, values[row], &copy[copy.size() - width]);
    }
  }

  void record_attention(const AttentionInputs& in, Rows<float> attended) {
    int queries = in.heads.queries * in.heads.width, keys = in.heads.kv * in.heads.width;
    auto [data, stride] = in.projected;
    record("query", in.projected, queries);
    if (!in.cross) {
      record("key", Rows{data + queries, stride}, keys);
      record("value", Rows{data + queries + keys, stride}, keys);
    }
    record("mixed", attended, queries);
  }

  float* place_for_weights(int head, int row) {
    const std::vector<int>& rows = trace_->rows;
    auto found = std::ranges::lower_bound(rows, row);
    if (found == rows.end() || *found != row) return nullptr;
    return &seen_.weights[(head * rows.size() + (found - rows.begin())) * seen_.keys];
  }

  void finish_observation() {
    if (trace_) trace_->observations.push_back(std::exchange(seen_, {}));
  }

  Forward& owner_;
  Workspace& space_;
  const int width_;
  const bool causal_;
  Trace* const trace_;

  std::vector<SequenceRows> sequences_;
  std::vector<StatefulRows> states_;
  std::vector<int> tokens_, positions_;  // of each row
  int rows_ = 0, most_keys_ = 0;
  Rows<float> x_{};      // the residual stream
  Rows<float> input_{};  // of a body: the same, or a copy for parallel sublayers
  std::map<const float*, Rows<float>> rotations_;
  std::vector<Task> tasks_;
  Observation seen_{};
};

Rows<float> Forward::run(const Stack& stack, const Matrix& tokens, bool causal,
                         std::span<const Chunk> chunks, std::span<const int> wanted, Trace* trace) {
  for (const auto& [ids, sequence] : chunks) {
    sequence->kv_cache.reserve(static_cast<int>(ids.size()));
    sequence->window_cache.reserve(static_cast<int>(ids.size()));
  }
  int width = stack.embedding.widen ? stack.embedding.widen->outputs() : tokens.inputs();
  Rows<float> result = Pass(*this, width, causal, chunks, trace).run(stack, tokens, wanted);
  for (const auto& [ids, sequence] : causal ? chunks : chunks.first(0)) {
    sequence->window_cache.length = sequence->kv_cache.length += static_cast<int>(ids.size());
  }
  return result;
}

void Forward::store_cross_kv(const Stack& decoder, Rows<float> encoded,
                             std::span<Source* const> sources) {
  std::vector<PageTable> tables;
  std::vector<int> first_rows{0};
  for (Source* source : sources) {
    source->kv_cache.reserve(static_cast<int>(source->tokens.size()));
    tables.emplace_back(&source->kv_cache);
    first_rows.push_back(first_rows.back() + static_cast<int>(source->tokens.size()));
  }
  for (const Sublayer& sublayer : decoder.sublayers) {
    const auto* body = std::get_if<CrossAttention>(&sublayer.body);
    if (!body) continue;
    const Heads& heads = body->heads;
    Rows<float> kv = projected_.rows(first_rows.back(), body->kv.outputs());
    space_.matmul(body->kv, nullptr, encoded, first_rows.back(), kv);
    space_.pool().for_each(static_cast<int>(sources.size()) * heads.kv, [&](int task, int) {
      int source = task / heads.kv, head = task % heads.kv;
      for (int row = first_rows[source]; row < first_rows[source + 1]; row++) {
        float* key = kv[row] + head * heads.width;
        if (heads.key_norm) apply(*heads.key_norm, key, key);
        kernels().store_kv(tables[source].head(heads, head), row - first_rows[source], key,
                           key + heads.kv * heads.width);
      }
    });
  }
}

}  // namespace nextok
