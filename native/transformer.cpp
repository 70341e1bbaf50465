#include "transformer.h"

#include <algorithm>
#include <numeric>

#include "common.h"
#include "hybrid.h"

namespace nextok {
namespace {

bool fits(const std::optional<Norm>& norm, int width) {
  if (!norm) return true;
  return std::ssize(norm->weight) == width &&
         (norm->bias.empty() || std::ssize(norm->bias) == width);
}

bool fits(const Projection& parts, int outputs, int inputs) {
  for (const Matrix& part : parts) {
    if (part.inputs() != inputs || (outputs -= part.outputs()) < 0) return false;
  }
  return outputs == 0;
}

bool are_valid(int heads, int shared_heads, int width) {
  return shared_heads > 0 && heads >= shared_heads && heads % shared_heads == 0 &&
         heads <= 1 << 12 && width > 0 && width <= 1 << 14;
}

bool is_valid(const Heads& heads, bool whole_norms = false) {
  auto covers = [&](const std::optional<Norm>& norm, int count) {
    return fits(norm, heads.width) || (whole_norms && fits(norm, count * heads.width));
  };
  return are_valid(heads.queries, heads.kv, heads.width) &&
         covers(heads.query_norm, heads.queries) && covers(heads.key_norm, heads.kv);
}

bool fits(const Attention& body, int width) {
  const Heads& heads = body.heads;
  int64_t pairs = body.frequencies.size(), biases = body.relative_bias.size();
  return is_valid(heads, true) &&
         fits(body.qkv, ((1 + body.gated) * heads.queries + 2 * heads.kv) * heads.width, width) &&
         fits(body.output, width, heads.queries * heads.width) && 2 * pairs <= heads.width &&
         body.window >= 0 && body.window <= 1 << 26 &&
         (!biases || (biases % heads.queries == 0 && biases / heads.queries % 2 == 1));
}

bool fits(const CrossAttention& body, int width) {
  const Heads& heads = body.heads;
  return is_valid(heads) && fits(body.query, heads.queries * heads.width, width) &&
         fits(body.kv, 2 * heads.kv * heads.width, width) &&
         fits(body.output, width, heads.queries * heads.width);
}

bool fits(const FeedForward& body, int width) {
  int hidden = body.down.inputs();
  return fits(body.up, body.gated ? 2 * round_up(hidden, kGates) : hidden, width) &&
         body.down.outputs() == width;
}

bool fits(const Filter& filter, int channels) {
  return filter.channels == channels && filter.taps > 0 && filter.taps <= kMostTaps &&
         filter.weights.size() == int64_t{filter.taps} * channels &&
         (!filter.bias.size() || filter.bias.size() == channels);
}

bool fits(const Convolution& body, int width) {
  return fits(body.input, 3 * width, width) && fits(body.filter, width) &&
         fits(body.output, width, width);
}

bool fits(const LinearAttention& body, int width) {
  for (int head_width : {body.key_width, body.value_width}) {
    if (!are_valid(body.heads, body.key_heads, head_width)) return false;
  }
  int values = body.heads * body.value_width,
      channels = 2 * body.key_heads * body.key_width + values;
  return fits(body.qkv, channels + values, width) && fits(body.rates, 2 * body.heads, width) &&
         fits(body.output, width, values) && fits(body.filter, channels) &&
         body.decay_bias.size() == body.heads && body.decay_log.size() == body.heads &&
         fits(std::optional(body.norm), body.value_width);
}

int window_of(const Sublayer& sublayer) {
  const auto* body = std::get_if<Attention>(&sublayer.body);
  return body ? body->window : 0;
}

// Gives each body that has a recurrent state its place in a sequence's, and returns a pool of them.
std::shared_ptr<PagePool> lay_out_state(Stack& stack) {
  size_t end = 0;
  bool any = false;
  auto place = [&](auto& part) {
    part.state_offset = end;
    end += state_size(part), any = true;
  };
  for (Sublayer& sublayer : stack.sublayers) {
    if (auto* body = std::get_if<Convolution>(&sublayer.body)) place(body->filter);
    if (auto* body = std::get_if<LinearAttention>(&sublayer.body))
      place(body->filter), place(*body);
  }
  return any ? std::make_shared<PagePool>(end * sizeof(float), false) : nullptr;
}

// Gives each body of one kind its place in a page, and returns a pool of such pages. Nothing of an
// encoder's layer is needed after it, so without `kept` they all take the same place.
template <class Kind>
std::shared_ptr<PagePool> lay_out_pages(Stack& stack, bool half, bool kept, bool sliding = false) {
  size_t end = 0;
  for (Sublayer& sublayer : stack.sublayers) {
    if (auto* body = std::get_if<Kind>(&sublayer.body); body && !!window_of(sublayer) == sliding) {
      Heads& heads = body->heads;
      heads.kv_offset = kept ? end : 0;
      end = std::max(end, heads.kv_offset + heads.kv * kv_head_bytes(heads.width, half));
    }
  }
  return std::make_shared<PagePool>(end, half);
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
  bool half = kv_format == Format::float16;
  if (encoder_) {
    check(*encoder_, false);
    blank_.kv_cache.pool = encoder_pages_ = lay_out_pages<Attention>(*encoder_, half, false);
  }
  if (decoder_) {
    check(*decoder_, true);
    blank_.kv_cache.pool = lay_out_pages<Attention>(*decoder_, half, true);
    int window = 0;
    for (const Sublayer& each : decoder_->sublayers) window = std::max(window, window_of(each));
    if (window)
      blank_.window_cache = {lay_out_pages<Attention>(*decoder_, half, true, true), window};
    blank_.recurrent.pool = lay_out_state(*decoder_);
    if (encoder_) cross_kv_pages_ = lay_out_pages<CrossAttention>(*decoder_, half, true);
  }
  if (head) {
    check(*head);
    lm_head_.emplace(std::move(*head));
  }
}

int Transformer::width() const {
  const std::optional<Matrix>& widen = (decoder_ ? decoder_ : encoder_)->embedding.widen;
  return widen ? widen->outputs() : tokens_.inputs();
}

void Transformer::check(const Stack& stack, bool causal) const {
  const std::optional<Matrix>& widen = stack.embedding.widen;
  require(widen ? fits(*widen, width(), tokens_.inputs()) : tokens_.inputs() == width(), kMisfit);
  int64_t added = stack.embedding.positions.size();
  require(!added || added == int64_t{context_length_} * width(), kMisfit);
  require(fits(stack.embedding.norm, width()) && fits(stack.final_norm, width()), kMisfit);
  for (const Sublayer& sublayer : stack.sublayers) {
    require((causal && encoder_) || !std::holds_alternative<CrossAttention>(sublayer.body),
            "cross-attention belongs in a decoder that has an encoder");
    require(causal || !(window_of(sublayer) || std::holds_alternative<Convolution>(sublayer.body) ||
                        std::holds_alternative<LinearAttention>(sublayer.body)),
            "windows, convolutions and linear attention belong in a decoder");
    require(std::visit([&](const auto& body) { return fits(body, width()); }, sublayer.body) &&
                fits(sublayer.pre_norm, width()) && fits(sublayer.output_norm, width()) &&
                fits(sublayer.post_norm, width()),
            kMisfit);
  }
}

void Transformer::check(const Head& head) const {
  int inputs = head.output.inputs();
  require(head.output.outputs() == vocab_size() && fits(head.norm, inputs) &&
              (head.transform ? fits(*head.transform, inputs, width()) : inputs == width()),
          kMisfit);
}

void Transformer::check(const Batch& batch) const {
  require(batch.sequences.size() == batch.tokens.size(), "each sequence needs its tokens");
  check_batch(batch.tokens, batch.wanted, vocab_size());
  for (size_t i = 0; i < batch.tokens.size(); i++) {
    const Sequence* sequence = batch.sequences[i];
    require(sequence && sequence->kv_cache.pool == blank_.kv_cache.pool,
            "a sequence is closed or belongs to another model");
    require(sequence->kv_cache.length + std::ssize(batch.tokens[i]) <= context_length_,
            "a sequence has more tokens than the context holds");
  }
  std::vector<Sequence*> sorted = batch.sequences;
  std::ranges::sort(sorted);
  require(std::ranges::adjacent_find(sorted) == sorted.end(), "a sequence is in a batch twice");
}

Sequence Transformer::open(std::vector<int> source) const {
  require(source.empty() == !cross_kv_pages_, "a source goes with an encoder-decoder model");
  require(std::ssize(source) <= context_length_, "a source is longer than the context");
  check_tokens(source, vocab_size());
  Sequence sequence = blank_;
  if (cross_kv_pages_) {
    sequence.source = std::make_shared<Source>(Source{std::move(source), {cross_kv_pages_}});
  }
  return sequence;
}

void Transformer::encode(std::span<Source* const> sources, Trace* trace) {
  std::vector<Sequence> temporary(sources.size(), {{encoder_pages_}});
  std::vector<Chunk> chunks;
  size_t rows = 0;
  for (size_t i = 0; i < sources.size(); i++) {
    chunks.push_back({sources[i]->tokens, &temporary[i]});
    rows += sources[i]->tokens.size();
  }
  require(rows <= kMostRows, "a batch is too large");
  if (trace) check_rows(trace->rows, static_cast<int64_t>(rows));
  std::vector<int> all(rows);
  std::iota(all.begin(), all.end(), 0);
  Rows<float> encoded = forward_.run(*encoder_, tokens_, false, chunks, all, trace);
  forward_.store_cross_kv(*decoder_, encoded, sources);
  for (Source* source : sources) source->kv_cache.length = static_cast<int>(source->tokens.size());
}

Rows<float> Transformer::run(const Batch& batch, Trace* trace, Trace* source_trace) {
  check(batch);
  std::vector<Chunk> chunks;
  std::vector<Source*> fresh;
  for (size_t i = 0; i < batch.sequences.size(); i++) {
    const std::shared_ptr<Source>& source = batch.sequences[i]->source;
    chunks.push_back({batch.tokens[i], batch.sequences[i]});
    if (source && source->kv_cache.length == 0 && std::ranges::count(fresh, source.get()) == 0) {
      fresh.push_back(source.get());
    }
  }
  if (!fresh.empty()) encode(fresh, source_trace);
  return forward_.run(decoder_ ? *decoder_ : *encoder_, tokens_, decoder_.has_value(), chunks,
                      batch.wanted, trace);
}

void Transformer::embed(const Batch& batch, Rows<float> vectors) {
  Rows<float> result = run(batch);
  for (size_t row = 0; row < batch.wanted.size(); row++) {
    std::copy_n(result[row], width(), vectors[row]);
  }
}

std::vector<Summary> Transformer::predict(const Batch& batch, Rows<float> logits) {
  require(lm_head_.has_value(), "the model has no head");
  int count = static_cast<int>(batch.wanted.size());
  return lm_head_->predict(workspace_, run(batch, nullptr), count, logits);
}

void Transformer::score(const Batch& batch, const Scoring& scoring) {
  require(lm_head_.has_value(), "the model has no head");
  scoring.check(batch.wanted.size(), vocab_size());
  lm_head_->score(workspace_, run(batch, nullptr), scoring);
}

void Transformer::observe(const Batch& batch, Trace& trace, Trace& source) {
  require(batch.tokens.size() == 1, "only one sequence can be observed at a time");
  check_rows(trace.rows, std::ssize(batch.tokens[0]));
  run(batch, &trace, &source);
}

std::vector<Summary> Transformer::logit_lens(Rows<const float> vectors, int count,
                                             Rows<float> logits) {
  require(lm_head_.has_value(), "the model has no head");
  Rows<float> given = given_.rows(count, width());
  for (int row = 0; row < count; row++) std::copy_n(vectors[row], width(), given[row]);
  const std::optional<Norm>& norm = (decoder_ ? decoder_ : encoder_)->final_norm;
  if (norm) workspace_.normalise(*norm, given, count);
  return lm_head_->predict(workspace_, given, count, logits);
}

size_t Transformer::cache_bytes_in_use() const {
  size_t bytes = 0;
  for (const auto& pool :
       {blank_.kv_cache.pool, blank_.window_cache.pool, blank_.recurrent.pool, cross_kv_pages_}) {
    if (pool) bytes += pool->bytes_in_use();
  }
  return bytes;
}

size_t Transformer::cache_bytes_per_token() const {
  const std::shared_ptr<PagePool>& sliding = blank_.window_cache.pool;
  return (blank_.kv_cache.pool->page_bytes + (sliding ? sliding->page_bytes : 0)) / kPanel;
}

}  // namespace nextok
