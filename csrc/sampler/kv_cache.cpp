#include "sampler/kv_cache.h"

#include "model/inference.h"

namespace minite {

int64_t KvCache::page_bytes(const Decoder& decoder) {
  return decoder.config.num_layers() *
         decoder.engine.kernels->attention.page_bytes(decoder.config.attention);
}

void KvCache::grow(const Decoder& decoder, int64_t num_pages) {
  const int64_t held = this->num_pages();
  if (num_pages <= held) return;
  const int64_t layers = decoder.config.num_layers();
  const at::Tensor larger =
      allocate({layers, num_pages, page_bytes(decoder) / layers}, at::kByte, decoder.engine.device);
  for (int64_t i = 0; held > 0 && i < layers; ++i) larger[i].narrow(0, 0, held).copy_(bytes_[i]);
  bytes_ = larger;
}

void KvCache::prefill(const Decoder& decoder, std::span<const Prefill> batch, int64_t piece_tokens,
                      const at::Tensor& experts) const {
  std::vector<PrefillSequence> sequences;
  for (const Prefill& one : batch) sequences.push_back({one.tokens, one.pages, one.start});
  minite::prefill(decoder, sequences, bytes_, piece_tokens, experts);
}

// Torch copies strided tensors an element at a time, so both copies use wide elements.
void KvCache::copy_page(int64_t from, int64_t to) const {
  const at::Tensor words = bytes_.view(at::kLong);
  words.select(1, to).copy_(words.select(1, from));
}

void KvCache::fill(const Decoder& decoder) const {
  Prefill page{{}, {0}};
  for (int64_t i = 0; i < std::min<int64_t>(kPageTokens, decoder.config.max_positions); ++i) {
    page.tokens.push_back(static_cast<int32_t>(i % decoder.config.vocab));
  }
  prefill(decoder, {&page, 1}, kPageTokens);
  const at::Tensor words = bytes_.view(at::kLong);
  words.narrow(1, 1, num_pages() - 1).copy_(words.narrow(1, 0, 1));
}

}  // namespace minite
