#include "model/inference.h"

#include <array>
#include <optional>

#include "model/layer.h"
#include "ops/attention/ragged_sequences.h"
#include "ops/attention/torch_attention.h"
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

// Some consecutive tokens of one sequence, between two layers.
struct Piece {
  int64_t first = 0;
  at::Tensor positions;
  at::Tensor pages;
  Offsets offsets;  // its own queries, and the keys from position 0
  Hidden hidden;
};

Piece make_piece(const Decoder& decoder, const PrefillSequence& sequence, int32_t first,
                 int32_t end) {
  const c10::Device device = decoder.engine.device;
  std::vector<int32_t> positions;
  std::vector<int32_t> pages;
  for (int32_t position = first; position < end; ++position) {
    positions.push_back(position);
    pages.push_back(sequence.pages[position / kPageTokens]);
  }
  const auto up_to = [&](int32_t count) { return upload(std::array{0, count}, device); };
  Piece piece{first,
              upload(positions, device),
              upload(pages, device),
              {up_to(end - first), up_to(end), end - first, end},
              {}};
  const at::Tensor tokens = upload(sequence.tokens.subspan(first, end - first), device);
  piece.hidden = embed_tokens(decoder, tokens, piece.positions);
  return piece;
}

// A layer takes all pieces before the next layer starts. So one layer's keys and values are enough
// to keep beside the cache, and attention is a prefill's, which is far faster than CachedAttention.
void prefill_in_pieces(const Decoder& decoder, const PrefillSequence& sequence,
                       const at::Tensor& cache, const at::Tensor& experts, int64_t piece_tokens) {
  const Engine& engine = decoder.engine;
  const OpScope scope(engine.device);
  const int64_t length = std::ssize(sequence.tokens);
  std::vector<Piece> pieces;
  for (int64_t first = 0; first < length; first += piece_tokens) {
    pieces.push_back(make_piece(decoder, sequence, static_cast<int32_t>(first),
                                static_cast<int32_t>(std::min(first + piece_tokens, length))));
  }
  const AttentionShape shape = decoder.config.attention;
  const at::Tensor keys =
      allocate({length, shape.kv_heads, shape.head_dim}, at::kBFloat16, engine.device);
  const at::Tensor values = allocate(keys.sizes(), at::kBFloat16, engine.device);
  for (int64_t i = 0; i < decoder.config.num_layers(); ++i) {
    const Layer& layer = decoder.layers[i];
    for (Piece& piece : pieces) {
      decoder.record("", "positions", piece.positions);
      if (i + 1 == decoder.config.num_layers()) {
        rotate(engine, project_qkv(decoder, layer, piece.hidden, piece.positions), cache[i],
               piece.pages);
        continue;
      }
      const int64_t end = piece.offsets.max_keys;
      const Attend attend_so_far = [&](const QkvInput& qkv) {
        const Heads own = rotate(engine, qkv, cache[i], piece.pages);
        keys.slice(0, piece.first, end).copy_(own.k);
        values.slice(0, piece.first, end).copy_(own.v);
        const Heads heads{own.q, keys.slice(0, 0, end), values.slice(0, 0, end)};
        return engine.vendor && engine.device.is_cuda()
                   ? flash_attention(heads, piece.offsets, qkv.shape.window).out
                   : attend(engine, qkv.shape, heads, piece.offsets).out;
      };
      piece.hidden = advance(decoder, layer, piece.hidden, piece.positions, attend_so_far,
                             experts.defined() ? experts.slice(1, piece.first, end) : experts);
    }
  }
}

}  // namespace

void prefill(const Decoder& decoder, std::span<const PrefillSequence> sequences,
             const at::Tensor& cache, int64_t piece_tokens, const at::Tensor& experts) {
  if (sequences.size() == 1 && sequences[0].start == 0 &&
      std::ssize(sequences[0].tokens) > piece_tokens) {
    prefill_in_pieces(decoder, sequences[0], cache, experts, piece_tokens);
    return;
  }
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
