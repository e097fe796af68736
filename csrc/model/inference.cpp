#include "model/inference.h"

#include "model/layer.h"
#include "ops/attention/ragged_sequences.h"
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
    for (int32_t position = 0; position < length; ++position) {
      tokens.push_back(sequence.tokens[position]);
      host_positions.push_back(position);
      host_pages.push_back(sequence.pages[position / kPageTokens]);
    }
  }
  if (runs.empty()) return;

  const Engine& engine = decoder.engine;
  const OpScope scope(engine.device);
  const RaggedSequences ragged(runs, 0, engine.device, /*for_backward=*/false);
  const at::Tensor positions = upload(host_positions, engine.device);
  const at::Tensor pages = upload(host_pages, engine.device);
  Hidden hidden = embed_tokens(decoder, upload(tokens, engine.device), positions);
  const int64_t last = decoder.config.num_layers() - 1;
  for (int64_t i = 0; i < last; ++i) {
    const Attend attend = [&](const QkvInput& qkv) {
      return ragged.attend(engine, qkv.shape, rotate(engine, qkv, cache[i], pages)).out;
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
