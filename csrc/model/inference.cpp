#include "model/inference.h"

#include <algorithm>
#include <optional>

#include "model/layer.h"
#include "ops/attention/cached_sequences.h"
#include "ops/attention/ragged_sequences.h"
#include "ops/runtime/profile.h"

namespace minite {
namespace {

// So many keys and values take about the memory of one token's other activations.
constexpr int64_t kKeysPerPieceToken = 8;

Hidden advance(const Decoder& decoder, const Layer& layer, const Hidden& input,
               const at::Tensor& positions, const Attend& attend, const at::Tensor& experts) {
  const LayerResult result = run_layer(decoder, layer, input, positions, attend);
  if (experts.defined() && layer.mlp.sparse())
    experts[layer.mlp.sparse_index].copy_(result.experts);
  return result.output;
}

// `most_keys` is that of CachedSequences.
void prefill_at_once(const Decoder& decoder, std::span<const PrefillSequence> sequences,
                     const at::Tensor& cache, int64_t most_keys, const at::Tensor& experts) {
  std::vector<RaggedSequence> runs;
  std::vector<CachedSequence> cached;
  std::vector<int32_t> tokens;
  std::vector<int32_t> host_positions;
  std::vector<int32_t> host_pages;
  for (const PrefillSequence& sequence : sequences) {
    const auto length = static_cast<int32_t>(sequence.tokens.size());
    if (length == 0) continue;
    runs.push_back({.rows = length});
    cached.push_back({length, static_cast<int32_t>(sequence.start + length), sequence.pages});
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
  const RaggedSequences ragged(runs, 0, engine.device, GradientPath::kNone);
  std::optional<CachedSequences> on_cache;
  if (std::ranges::any_of(sequences, [](const PrefillSequence& one) { return one.start > 0; })) {
    on_cache.emplace(cached, most_keys, engine.device);
  }
  const at::Tensor positions = upload(host_positions, engine.device);
  const at::Tensor pages = upload(host_pages, engine.device);
  Hidden hidden = embed_tokens(decoder, upload(tokens, engine.device), positions);
  const int64_t last = decoder.config.num_layers() - 1;
  for (int64_t i = 0; i < last; ++i) {
    const Attend attend = [&](const QkvInput& qkv) {
      const Heads heads = rotate(engine, qkv, cache[i], pages);
      return on_cache ? on_cache->attend(engine, qkv.shape, heads.q, cache[i])
                      : ragged.attend(engine, qkv.shape, heads).out;
    };
    hidden = advance(decoder, decoder.layers[i], hidden, positions, attend, experts);
  }
  rotate(engine, project_qkv(decoder, decoder.layers[last], hidden, positions), cache[last], pages);
}

}  // namespace

void prefill(const Decoder& decoder, std::span<const PrefillSequence> sequences,
             const at::Tensor& cache, int64_t piece_tokens, const at::Tensor& experts) {
  const int64_t most_keys = kKeysPerPieceToken * piece_tokens;
  if (sequences.size() != 1) {
    prefill_at_once(decoder, sequences, cache, most_keys, experts);
    return;
  }
  const auto& [tokens, pages, start] = sequences[0];
  for (int64_t first = 0; first < std::ssize(tokens); first += piece_tokens) {
    const int64_t count = std::min(piece_tokens, std::ssize(tokens) - first);
    const PrefillSequence piece{tokens.subspan(first, count), pages, start + first};
    prefill_at_once(decoder, {&piece, 1}, cache, most_keys,
                    experts.defined() ? experts.narrow(1, first, count) : experts);
  }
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
