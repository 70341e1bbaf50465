#pragma once

#include <optional>
#include <span>
#include <vector>

#include "forward.h"
#include "lm_head.h"

namespace nextok {

// Tokens that continue some sequences, and which of their rows, counted flat, are wanted.
struct Batch {
  std::vector<Sequence*> sequences;
  std::vector<std::vector<int>> tokens;
  std::vector<int> wanted;
};

// A whole model. It checks every shape when built and every batch when run, so that the passes and
// kernels below it need not. One caller at a time.
class Transformer {
 public:
  Transformer(Matrix tokens, std::optional<Stack> encoder, std::optional<Stack> decoder,
              std::optional<Head> head, int context_length, Format kv_format, int threads);

  // `source` is empty unless the model has both stacks.
  Sequence open(std::vector<int> source) const;

  // Each of these runs a batch through the decoder, or else the encoder, and fills a result for
  // each wanted row: its final vector; its logits and their summary; or one log-probability.
  void embed(const Batch& batch, Rows<float> vectors);
  std::vector<Summary> predict(const Batch& batch, Rows<float> logits);
  void score(const Batch& batch, const Scoring& scoring);

  // Runs a batch of one sequence. `source` is filled only if this is what makes the encoder run.
  void observe(const Batch& batch, Trace& trace, Trace& source);
  // The logits that `count` vectors would give, were they the last sublayer's output.
  std::vector<Summary> logit_lens(Rows<const float> vectors, int count, Rows<float> logits);

  int width() const;
  int vocab_size() const { return tokens_.outputs(); }
  size_t cache_bytes_in_use() const;
  size_t cache_bytes_per_token() const;
  size_t state_bytes() const {
    return blank_.recurrent.pool ? blank_.recurrent.pool->page_bytes : 0;
  }

 private:
  void check(const Stack& stack, bool causal) const;
  void check(const Head& head) const;
  void check(const Batch& batch) const;

  Rows<float> run(const Batch& batch, Trace* trace = nullptr, Trace* source_trace = nullptr);
  void encode(std::span<Source* const> sources, Trace* trace);

  Matrix tokens_;
  std::optional<Stack> encoder_, decoder_;
  std::optional<LMHead> lm_head_;
  int context_length_;
  // An encoder's pages hold one layer at a time.
  std::shared_ptr<PagePool> encoder_pages_, cross_kv_pages_;
  Sequence blank_;  // has the other pools
  Workspace workspace_;
  Forward forward_{workspace_};
  Scratch<float> given_;
};

}  // namespace nextok
