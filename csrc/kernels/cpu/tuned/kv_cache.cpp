#include "kernels/cpu/tuned/kv_cache.h"

#include "kernels/cpu/tuned/quantize.h"

MINITE_SIMD_BEGIN
namespace {

constexpr int64_t kOuterBytes = sizeof(float);

int64_t entry_size(AttentionShape shape) {
  const int64_t dim = shape.head_dim;
  if (shape.kv_format == KvFormat::kBf16) return dim * int64_t{sizeof(Bf16)};
  return (shape.kv_format == KvFormat::kFp8 ? dim : dim / 2 + dim / kBlockSize) + kOuterBytes;
}

// Values that a cache gives back are exact in BF16, so they need no rounding.
MINITE_SIMD void store_exact(Bf16* target, Floats values) {
  narrow_u16(target, bits(values) >> 16);
}

// The kWidth codes of a block from element `first` on, as decode_e2m1() gives them.
MINITE_SIMD Floats load_e2m1(const uint8_t* block, int first) {
  const Ints element = lane_numbers() + first;
  const Words eight =
      element < 8 ? Words{} + read<uint32_t>(block) : Words{} + read<uint32_t>(block + 4);
  const Words code = eight >> as<Words>((element & 7) << 2);
  const Ints index = as<Ints>(code & 7U);
  const Floats magnitude = index < 2 ? to_floats(index) * 0.5F : as<Floats>((index + 252) << 22);
  return as<Floats>(bits(magnitude) | ((code & 8U) << 28));
}

}  // namespace

KvCache::KvCache(AttentionShape shape, void* pages)
    : shape_(shape), pages_(static_cast<uint8_t*>(pages)), entry_bytes_(entry_size(shape)) {}

void KvCache::encode(const Bf16* values, uint8_t* entry) const {
  const int dim = shape_.head_dim;
  if (shape_.kv_format == KvFormat::kBf16) {
    std::memcpy(entry, values, entry_bytes_);
    return;
  }
  const float outer = kv_outer_scale(shape_.kv_format, amax_of(values, dim));
  write(entry + entry_bytes_ - kOuterBytes, outer);
  if (shape_.kv_format == KvFormat::kFp8) {
    for (int i = 0; i < dim; i += kWidth)
      narrow_u8(entry + i, e4m3_bytes(round_e4m3(load(values + i) * (1.0F / outer))));
    return;
  }
  const OuterScale scale = kv_nvfp4_scale(outer);
  for (int first = 0; first < dim; first += kGroupValues) {
    BlockGroup group;
    load_group(values + first, dim - first, group);
    const Floats scales =
        larger(choose_scales(kKvRule, &group, 1, scale), splat(decode_e4m3(kKvLeastScale)));
    store_group(encode_group(kKvRule, group, scales, scale), scales, (dim - first) / kBlockSize,
                entry + first / 2, entry + dim / 2 + first / kBlockSize);
  }
}

void KvCache::decode(const uint8_t* entry, Bf16* values) const {
  const int dim = shape_.head_dim;
  if (shape_.kv_format == KvFormat::kBf16) {
    std::memcpy(values, entry, entry_bytes_);
    return;
  }
  const auto outer = read<float>(entry + entry_bytes_ - kOuterBytes);
  if (shape_.kv_format == KvFormat::kFp8) {
    for (int i = 0; i < dim; i += kWidth) store_exact(values + i, load_e4m3(entry + i) * outer);
    return;
  }
  for (int first = 0; first < dim; first += kBlockSize) {
    const float scale = decode_e4m3(entry[dim / 2 + first / kBlockSize]) * outer;
    for (int i = 0; i < kBlockSize; i += kWidth)
      store_exact(values + first + i, load_e2m1(entry + first / 2, i) * scale);
  }
}

const Bf16* KvCache::view(int64_t page, int head, KvSide side, int64_t count, Bf16* buffer) const {
  const uint8_t* first = entry(page, head, side);
  if (shape_.kv_format == KvFormat::kBf16) return reinterpret_cast<const Bf16*>(first);
  for (int64_t i = 0; i < count; ++i)
    decode(first + i * entry_bytes_, buffer + i * shape_.head_dim);
  return buffer;
}

MINITE_SIMD_END
