#include "transformer.h"

#include <algorithm>
#include <numeric>

#include "common.h"
#include "dispatch.h"
#include "selection.h"

namespace nextok {
namespace {

constexpr size_t kMostRows = 1 << 20;
constexpr size_t kLogitsBytes = 24 << 20;  // scoring holds no more logits than this at once
constexpr size_t kLeaders = 12;            // enough for four beams, with a few of them banned
constexpr const char* kMisfit = "the weights do not fit the model's shape";

bool fits(const Matrix& matrix, int64_t outputs, int64_t inputs) {
  return matrix.outputs() == outputs && matrix.inputs() == inputs;
}

bool fits(const Norm& norm, int width) {
  return std::ssize(norm.weight) == width && (norm.bias.empty() || std::ssize(norm.bias) == width);
}

bool fits(const std::optional<Norm>& norm, int width) { return !norm || fits(*norm, width); }

size_t count_attention(const Stack& stack, bool cross) {
  return std::ranges::count_if(stack.sublayers, [&](const Sublayer& sublayer) {
    const auto* attention = std::get_if<Attention>(&sublayer.body);
    return attention && attention->across.has_value() == cross;
  });
}

}  // namespace

Transformer::Transformer(Matrix tokens, std::optional<Stack> encoder, std::optional<Stack> decoder,
                         std::optional<Head> head, int context_length, bool half_cache, int threads)
    : tokens_(std::move(tokens)),
      encoder_(std::move(encoder)),
      decoder_(std::move(decoder)),
      head_(std::move(head)),
      context_length_(context_length),
      workspace_(threads) {
  require(encoder_ || decoder_, "a model needs an encoder or a decoder");
  require(context_length > 0 && context_length <= 1 << 26, "the context length is out of range");
  auto pages = [&](const Stack& stack, size_t layers) {
    return std::make_shared<PagePool>(layers * stack.heads.keys, stack.heads.width, half_cache);
  };
  if (encoder_) {
    check(*encoder_, false);
    history_pages_ = encoder_pages_ = pages(*encoder_, 1);
  }
  if (decoder_) {
    check(*decoder_, encoder_.has_value());
    history_pages_ = pages(*decoder_, count_attention(*decoder_, false));
    if (encoder_) source_pages_ = pages(*decoder_, count_attention(*decoder_, true));
  }
  if (head_) check(*head_);
}

void Transformer::check(const Stack& stack, bool may_cross) const {
  auto [queries, keys, head_width, scale] = stack.heads;
  require(keys > 0 && queries >= keys && queries % keys == 0 && queries <= 1 << 12, kMisfit);
  require(head_width > 0 && head_width <= 1 << 14, kMisfit);
  const auto& [added, frequencies, bias] = stack.positions;
  require(added.empty() || std::ssize(added) == int64_t{context_length_} * width(), kMisfit);
  require(frequencies.empty() || 2 * std::ssize(frequencies) == head_width, kMisfit);
  require(bias.empty() || (bias.size() % queries == 0 && bias.size() / queries % 2 == 1), kMisfit);
  require(fits(stack.embedding_norm, width()) && fits(stack.final_norm, width()), kMisfit);
  int query_width = queries * head_width, cached_width = 2 * keys * head_width;
  for (const Sublayer& sublayer : stack.sublayers) {
    require(fits(sublayer.norm, width()), kMisfit);
    if (const auto* layer = std::get_if<Attention>(&sublayer.body)) {
      require(fits(layer->input, query_width + (layer->across ? 0 : cached_width), width()) &&
                  (!layer->across || (may_cross && fits(*layer->across, cached_width, width()))) &&
                  fits(layer->output, width(), query_width) &&
                  fits(layer->query_norm, head_width) && fits(layer->key_norm, head_width),
              kMisfit);
    } else {
      const auto& [up, down, activation, gated] = std::get<FeedForward>(sublayer.body);
      int inner = gated ? 2 * round_up(down.inputs(), kLanes) : down.inputs();
      require(fits(up, inner, width()) && down.outputs() == width(), kMisfit);
    }
  }
}

void Transformer::check(const Head& head) const {
  require(fits(head.output, vocab_size(), width()) && fits(head.norm, width()) &&
              (!head.transform || fits(*head.transform, width(), width())),
          kMisfit);
}

void Transformer::check(std::span<const int> tokens) const {
  require(std::ranges::all_of(tokens, [&](int id) { return id >= 0 && id < vocab_size(); }),
          "a token id lies outside the vocabulary");
}

void Transformer::check(const Batch& batch) const {
  require(batch.sequences.size() == batch.tokens.size(), "each sequence needs its tokens");
  int64_t rows = 0;
  for (size_t i = 0; i < batch.tokens.size(); i++) {
    const Sequence* sequence = batch.sequences[i];
    require(sequence && sequence->history.pool == history_pages_,
            "a sequence is closed or belongs to another model");
    int64_t count = std::ssize(batch.tokens[i]);
    require(count > 0 && sequence->history.length + count <= context_length_,
            "a sequence has no new tokens, or more than the context holds");
    check(batch.tokens[i]);
    rows += count;
  }
  require(rows <= int64_t{kMostRows}, "a batch is too large");
  std::vector<Sequence*> sorted = batch.sequences;
  std::ranges::sort(sorted);
  require(std::ranges::adjacent_find(sorted) == sorted.end(), "a sequence is in a batch twice");
  int previous = -1;
  for (int row : batch.wanted) {
    require(row > previous && row < rows, "wanted rows must ascend within the batch");
    previous = row;
  }
}

Sequence Transformer::open(std::vector<int> source) const {
  require(source.empty() == !source_pages_, "a source goes with an encoder-decoder model");
  require(std::ssize(source) <= context_length_, "a source is longer than the context");
  check(source);
  Sequence sequence{{history_pages_}, nullptr};
  if (source_pages_) {
    sequence.source = std::make_shared<Source>(Source{std::move(source), {source_pages_}});
  }
  return sequence;
}

void Transformer::encode(std::span<Source* const> sources, Trace* trace) {
  std::vector<History> passing(sources.size(), {encoder_pages_});
  std::vector<Segment> segments;
  size_t rows = 0;
  for (size_t i = 0; i < sources.size(); i++) {
    segments.push_back({sources[i]->tokens, &passing[i], nullptr});
    rows += sources[i]->tokens.size();
  }
  require(rows <= kMostRows, "a batch is too large");
  std::vector<int> all(rows);
  std::iota(all.begin(), all.end(), 0);
  Rows<float> encoded = workspace_.run(*encoder_, tokens_, false, segments, all, trace);
  for (size_t i = 0; i < sources.size(); i++) {
    segments[i].history = &sources[i]->keys;
    sources[i]->keys.reserve(static_cast<int>(sources[i]->tokens.size()));
  }
  workspace_.remember_sources(*decoder_, encoded, segments);
  for (Source* source : sources) source->keys.length = static_cast<int>(source->tokens.size());
}

Rows<float> Transformer::run(const Batch& batch, Trace* trace) {
  check(batch);
  require(!trace || batch.sequences.size() == 1, "only one sequence can be observed at a time");
  std::vector<Segment> segments;
  std::vector<Source*> fresh;
  for (size_t i = 0; i < batch.sequences.size(); i++) {
    auto& [history, source] = *batch.sequences[i];
    segments.push_back({batch.tokens[i], &history, source ? &source->keys : nullptr});
    if (source && source->keys.length == 0 && std::ranges::count(fresh, source.get()) == 0) {
      fresh.push_back(source.get());
    }
  }
  if (!fresh.empty()) encode(fresh, trace);
  return workspace_.run(decoder_ ? *decoder_ : *encoder_, tokens_, decoder_.has_value(), segments,
                        batch.wanted, trace);
}

void Transformer::project(Rows<float> vectors, int count, Rows<float> logits) {
  for (int row = 0; row < count && head_->scale != 1; row++) {
    for (float& value : std::span(vectors[row], width())) value *= head_->scale;
  }
  if (head_->transform) {
    Rows<float> transformed = transformed_.rows(count, width());
    workspace_.multiply(*head_->transform, nullptr, vectors, count, transformed,
                        {head_->activation});
    vectors = transformed;
  }
  workspace_.multiply(head_->output, head_->norm ? &*head_->norm : nullptr, vectors, count, logits);
}

void Transformer::embed(const Batch& batch, Rows<float> vectors, Trace* trace) {
  Rows<float> result = run(batch, trace);
  for (size_t row = 0; row < batch.wanted.size(); row++) {
    std::copy_n(result[row], width(), vectors[row]);
  }
}

std::vector<Summary> Transformer::predict(const Batch& batch, Rows<float> logits) {
  require(head_.has_value(), "the model has no head");
  int count = static_cast<int>(batch.wanted.size());
  project(run(batch, nullptr), count, logits);
  std::vector<Summary> summaries(count, {0, std::vector<int>(kLeaders)});
  workspace_.pool().for_each(count, [&](int row, int) {
    auto& [normaliser, leaders] = summaries[row];
    normaliser = kernels().log_sum_exp(logits[row], vocab_size());
    keep_highest(std::span(logits[row], vocab_size()), leaders);
  });
  return summaries;
}

void Transformer::score(const Batch& batch, std::span<const int> targets,
                        std::span<double> logprobs) {
  require(head_.has_value(), "the model has no head");
  require(targets.size() == batch.wanted.size() && targets.size() == logprobs.size(),
          "each wanted row needs a target");
  check(targets);
  Rows<float> vectors = run(batch, nullptr);
  size_t chunk = std::max<size_t>(1, kLogitsBytes / sizeof(float) / vocab_size() / 12) * 12;
  for (size_t first = 0; first < targets.size(); first += chunk) {
    int count = static_cast<int>(std::min(chunk, targets.size() - first));
    Rows<float> logits = logits_.rows(count, vocab_size());
    project({vectors[first], vectors.stride}, count, logits);
    workspace_.pool().for_each(count, [&](int row, int) {
      logprobs[first + row] =
          logits[row][targets[first + row]] - kernels().log_sum_exp(logits[row], vocab_size());
    });
  }
}

size_t Transformer::cache_bytes_in_use() const {
  return history_pages_->bytes_in_use() + (source_pages_ ? source_pages_->bytes_in_use() : 0);
}

}  // namespace nextok
