#include "transformer.h"

#include <algorithm>
#include <numeric>

#include "common.h"

namespace nextok {
namespace {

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
                         std::optional<Head> head, int context_length, Format kv_format,
                         int threads)
    : tokens_(std::move(tokens)),
      encoder_(std::move(encoder)),
      decoder_(std::move(decoder)),
      context_length_(context_length),
      workspace_(threads) {
  require(encoder_ || decoder_, "a model needs an encoder or a decoder");
  require(context_length > 0 && context_length <= 1 << 26, "the context length is out of range");
  require(kv_format == Format::float32 || kv_format == Format::float16, "no such KV cache");
  auto pages = [&](const Stack& stack, size_t layers) {
    return std::make_shared<PagePool>(layers * stack.heads.keys, stack.heads.width,
                                      kv_format == Format::float16);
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
  if (head) {
    check(*head);
    readout_.emplace(std::move(*head));
  }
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

void Transformer::check(const Batch& batch) const {
  require(batch.sequences.size() == batch.tokens.size(), "each sequence needs its tokens");
  check_batch(batch.tokens, batch.wanted, vocab_size());
  for (size_t i = 0; i < batch.tokens.size(); i++) {
    const Sequence* sequence = batch.sequences[i];
    require(sequence && sequence->history.pool == history_pages_,
            "a sequence is closed or belongs to another model");
    require(sequence->history.length + std::ssize(batch.tokens[i]) <= context_length_,
            "a sequence has more tokens than the context holds");
  }
  std::vector<Sequence*> sorted = batch.sequences;
  std::ranges::sort(sorted);
  require(std::ranges::adjacent_find(sorted) == sorted.end(), "a sequence is in a batch twice");
}

Sequence Transformer::open(std::vector<int> source) const {
  require(source.empty() == !source_pages_, "a source goes with an encoder-decoder model");
  require(std::ssize(source) <= context_length_, "a source is longer than the context");
  check_tokens(source, vocab_size());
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
  if (trace) check_rows(trace->rows, static_cast<int64_t>(rows));
  std::vector<int> all(rows);
  std::iota(all.begin(), all.end(), 0);
  Rows<float> encoded = forward_.run(*encoder_, tokens_, false, segments, all, trace);
  for (size_t i = 0; i < sources.size(); i++) {
    segments[i].history = &sources[i]->keys;
    sources[i]->keys.reserve(static_cast<int>(sources[i]->tokens.size()));
  }
  forward_.store_source_kv(*decoder_, encoded, segments);
  for (Source* source : sources) source->keys.length = static_cast<int>(source->tokens.size());
}

Rows<float> Transformer::run(const Batch& batch, Trace* trace, Trace* source_trace) {
  check(batch);
  std::vector<Segment> segments;
  std::vector<Source*> fresh;
  for (size_t i = 0; i < batch.sequences.size(); i++) {
    auto& [history, source] = *batch.sequences[i];
    segments.push_back({batch.tokens[i], &history, source ? &source->keys : nullptr});
    if (source && source->keys.length == 0 && std::ranges::count(fresh, source.get()) == 0) {
      fresh.push_back(source.get());
    }
  }
  if (!fresh.empty()) encode(fresh, source_trace);
  return forward_.run(decoder_ ? *decoder_ : *encoder_, tokens_, decoder_.has_value(), segments,
                      batch.wanted, trace);
}

void Transformer::embed(const Batch& batch, Rows<float> vectors) {
  Rows<float> result = run(batch);
  for (size_t row = 0; row < batch.wanted.size(); row++) {
    std::copy_n(result[row], width(), vectors[row]);
  }
}

std::vector<Summary> Transformer::predict(const Batch& batch, Rows<float> logits) {
  require(readout_.has_value(), "the model has no head");
  int count = static_cast<int>(batch.wanted.size());
  return readout_->predict(workspace_, run(batch, nullptr), count, logits);
}

void Transformer::score(const Batch& batch, const Scoring& scoring) {
  require(readout_.has_value(), "the model has no head");
  scoring.check(batch.wanted.size(), vocab_size());
  readout_->score(workspace_, run(batch, nullptr), scoring);
}

void Transformer::observe(const Batch& batch, Trace& trace, Trace& source) {
  require(batch.tokens.size() == 1, "only one sequence can be observed at a time");
  check_rows(trace.rows, std::ssize(batch.tokens[0]));
  run(batch, &trace, &source);
}

std::vector<Summary> Transformer::read_out(Rows<const float> vectors, int count,
                                           Rows<float> logits) {
  require(readout_.has_value(), "the model has no head");
  Rows<float> given = given_.rows(count, width());
  for (int row = 0; row < count; row++) std::copy_n(vectors[row], width(), given[row]);
  const std::optional<Norm>& norm = (decoder_ ? decoder_ : encoder_)->final_norm;
  if (norm) workspace_.normalise(*norm, given, count);
  return readout_->predict(workspace_, given, count, logits);
}

size_t Transformer::cache_bytes_in_use() const {
  return history_pages_->bytes_in_use() + (source_pages_ ? source_pages_->bytes_in_use() : 0);
}

}  // namespace nextok
