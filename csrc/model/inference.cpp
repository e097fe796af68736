#include "model/inference.h"

#include <optional>

#include "model/layer.h"
#include "ops/attention/ragged_sequences.h"
#include "ops/rows/tokens.h"
#include "ops/runtime/profile.h"

namespace minite {
namespace {

Hidden advance(const Decoder& decoder, const Layer& layer, const Hidden& input,
               const at::Tensor& positions, const Attend& attend, const at::Tensor& experts) {
  const LayerResult result = run_layer(decoder, layer, input, positions, attend);
  if (experts.defined() && layer.mlp.sparse())
    experts[layer.mlp.sparse_index].copy_(result.experts);
  return result.output;
}

// Attention for tokens on top of cached ones: each is a row of the decode kernel.
class CachedAttention {
 public:
  CachedAttention(const Decoder& decoder, std::span<const PrefillSequence> sequences)
      : decoder_(decoder) {
    size_t width = 0;
    for (const PrefillSequence& sequence : sequences)
      width = std::max(width, sequence.pages.size());
    std::vector<int32_t> table;
    for (const PrefillSequence& sequence : sequences) {
      for (size_t i = 0; i < sequence.tokens.size(); ++i) {
        table.insert(table.end(), sequence.pages.begin(), sequence.pages.end());
        table.resize(table.size() + width - sequence.pages.size());
      }
    }
    const Engine& engine = decoder.engine;
    page_table_ = upload(table, engine.device).view({-1, static_cast<int64_t>(width)});
    scratch_ =
        allocate_zeros({engine.kernels->attention.decode_scratch_bytes(
                           decoder.config.attention, page_table_.size(0), page_table_.size(1))},
                       at::kByte, engine.device);
    any_token_ = allocate_zeros({1}, at::kInt, engine.device);
  }

  // All rows' keys and values are in the cache. The kernel writes each again, with the same bytes.
  [[nodiscard]] at::Tensor attend(const QkvInput& qkv, const at::Tensor& cache) const {
    // The barrier that DecodeArgs asks for: without it, a row could read keys too early.
    embed(decoder_.engine, decoder_.embeddings, any_token_);
    return attend_cached(decoder_.engine, qkv, cache, page_table_, scratch_);
  }

 private:
  const Decoder& decoder_;
  at::Tensor page_table_;
  at::Tensor scratch_;
  at::Tensor any_token_;
};

}  // namespace

void prefill(const Decoder& decoder, std::span<const PrefillSequence> sequences,
             const at::Tensor& cache, const at::Tensor& experts) {
  std::vector<RaggedSequence> runs;
  std::vector<int32_t> tokens;
  std::vector<int32_t> host_positions;
  std::vector<int32_t> host_pages;
  for (const PrefillSequence& sequence : sequences) {
    const auto length = static_cast<int32_t>(sequence.tokens.size());
    if (length > 0) runs.push_back({.rows = length});
    for (int32_t i = 0; i < length; ++i) {
      const auto position = static_cast<int32_t>(sequence.start + i);
      tokens.push_back(sequence.tokens[i]);
      host_positions.push_back(position);
      host_pages.push_back(sequence.pages[position / kPageTokens]);
    }
  }
  if (runs.empty()) return;

  const Engine& engine = decoder.engine;
  const OpScope scope(engine.device);
  const RaggedSequences ragged(runs, 0, engine.device, /*for_backward=*/false);
  std::optional<CachedAttention> on_cache;
  if (std::ranges::any_of(sequences, [](const PrefillSequence& one) { return one.start > 0; })) {
    on_cache.emplace(decoder, sequences);
  }
  const at::Tensor positions = upload(host_positions, engine.device);
  const at::Tensor pages = upload(host_pages, engine.device);
  Hidden hidden = embed_tokens(decoder, upload(tokens, engine.device), positions);
  const int64_t last = decoder.config.num_layers() - 1;
  for (int64_t i = 0; i < last; ++i) {
    const Attend attend = [&](const QkvInput& qkv) {
      const Heads heads = rotate(engine, qkv, cache[i], pages);
      return on_cache ? on_cache->attend(qkv, cache[i])
                      : ragged.attend(engine, qkv.shape, heads).out;
    };
    hidden = advance(decoder, decoder.layers[i], hidden, positions, attend, experts);
  }
  rotate(engine, project_qkv(decoder, decoder.layers[last], hidden, positions), cache[last], pages);
}

at::Tensor allocate_routes(const Decoder& decoder, int64_t tokens) {
  const DecoderConfig& config = decoder.config;
  return allocate_zeros({config.num_sparse(), tokens, config.router.top_k}, at::kInt,
                        decoder.engine.device);
}

at::Tensor decode(const Decoder& decoder, const DecodeBatch& batch, const at::Tensor& cache) {
  const OpScope scope(decoder.engine.device);
  Hidden hidden = embed_tokens(decoder, batch.tokens, batch.positions);
  for (int64_t i = 0; i < decoder.config.num_layers(); ++i) {
    const Attend attend = [&](const QkvInput& qkv) {
      return attend_cached(decoder.engine, qkv, cache[i], batch.page_table, batch.scratch);
    };
    hidden = advance(decoder, decoder.layers[i], hidden, batch.positions, attend, batch.experts);
  }
  const ProfileRange range("minite::head");
  return multiply(decoder.head, final_norm(decoder, hidden));
}

}  // namespace minite
