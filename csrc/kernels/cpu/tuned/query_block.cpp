#include "kernels/cpu/tuned/query_block.h"

MINITE_SIMD_BEGIN
namespace {

// Vector `index` of the blocks at rows[0] + at, rows[1] + at, ..., as if they were side by side.
MINITE_SIMD Words gather_blocks(const Bf16* const* rows, int64_t at, int index) {
  const int first = index * 2 * kWidth;
  const Bf16* source = rows[first / kBlockSize] + at + first % kBlockSize;
#if MINITE_VECTOR_BYTES == 64
  return join(source, rows[first / kBlockSize + 1] + at);
#else
  return read<Words>(source);
#endif
}

}  // namespace

QueryBlock::QueryBlock(AttentionShape shape, int64_t most_tokens)
    : group_(shape.heads / shape.kv_heads),
      dim_(shape.head_dim),
      window_(shape.window),
      keys_(dim_ * kPageTokens),
      queries_(most_tokens * group_ * dim_),
      weights_(most_tokens * group_ * kPageTokens),
      sums_(most_tokens * group_ * dim_),
      totals_(most_tokens * group_ * kSumLanes),
      largest_(most_tokens * group_) {}

void QueryBlock::start(Strided<const Bf16> queries, int64_t tokens, int64_t position) {
  tokens_ = tokens;
  position_ = position;
  const int64_t width = group_ * dim_;
  const float scale = 1.0F / std::sqrt(static_cast<float>(dim_));
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t i = 0; i < width; i += kWidth)
      store(queries_.at(token * width + i), load(queries.row(token) + i) * scale);
  }
  std::fill_n(sums_.at(), tokens * width, 0.0F);
  std::fill_n(totals_.at(), tokens * group_ * kSumLanes, 0.0F);
  std::fill_n(largest_.at(), tokens * group_, -kInfinity);
}

// Columns from `count` to `padded` repeat the last key, so that no unwritten slot is read.
void QueryBlock::transpose_keys(Strided<const Bf16> keys, int64_t count, int64_t padded) {
  constexpr int kPairs = kBlockSize / 2;
  for (int64_t first = 0; first < padded; first += kWidth) {
    const Bf16* rows[kWidth];
    for (int i = 0; i < kWidth; ++i) rows[i] = keys.row(std::min(first + i, count - 1));
    for (int64_t at = 0; at < dim_; at += kBlockSize) {
      Words pairs[kPairs];
#pragma GCC unroll 8
      for (int i = 0; i < kPairs; ++i) pairs[i] = gather_blocks(rows, at, i);
      deinterleave(pairs);
      float* out = keys_.at(at * kPageTokens + first);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kPairs; ++i) {
        store(out + 2 * i * kPageTokens, first_of_pair(pairs[i]));
        store(out + (2 * i + 1) * kPageTokens, second_of_pair(pairs[i]));
      }
    }
  }
}

// Turns a row's scores into weights, and brings its earlier sums to the same largest score.
// It sees the tile's keys from `hidden` up to `visible`.
void QueryBlock::weigh(int64_t row, int64_t hidden, int64_t visible) {
  float* weights = weights_.at(row * kPageTokens);
  float* totals = totals_.at(row * kSumLanes);
  const int64_t last = (visible - 1) / kWidth * kWidth;
  const Ints inside = lane_numbers() < static_cast<int32_t>(visible - last);
  store(weights + last, inside ? load(weights + last) : splat(-kInfinity));
  std::fill_n(weights, hidden, -kInfinity);

  const float before = *largest_.at(row);
  Floats lanes = splat(before);
  for (int64_t i = 0; i < visible; i += kWidth) lanes = max(lanes, load(weights + i));
  const float largest = max_lane(lanes);
  *largest_.at(row) = largest;
  if (largest != before && before != -kInfinity) {
    const Floats shrink = exp(splat(before - largest));
    float* sums = sums_.at(row * dim_);
    for (int64_t i = 0; i < dim_; i += kWidth) store(sums + i, load(sums + i) * shrink);
    for (int i = 0; i < kSumLanes; i += kWidth) store(totals + i, load(totals + i) * shrink);
  }
  for (int64_t i = 0; i < visible; i += kWidth) {
    const Floats weight = exp(load(weights + i) - largest);
    store(weights + i, weight);
    store(totals + i % kSumLanes, load(totals + i % kSumLanes) + weight);
  }
}

void QueryBlock::add_tile(int64_t first_key, Strided<const Bf16> keys, Strided<const Bf16> values) {
  const int64_t count = tile_keys(first_key);
  const int64_t padded = round_up(count, kWidth);
  const auto visible = [&](int64_t token) {
    return std::min(count, position_ + token + 1 - first_key);
  };
  const auto hidden = [&](int64_t token) {
    return std::max<int64_t>(0, first_visible(window_, position_ + token) - first_key);
  };
  const int64_t first_token = std::max<int64_t>(0, first_key - position_);
  int64_t end_token = tokens_;
  while (hidden(end_token - 1) >= count) --end_token;
  const int64_t first_row = first_token * group_;
  const int64_t rows = end_token * group_ - first_row;

  transpose_keys(keys, count, padded);
  multiply({rows, padded, dim_, false}, {queries_.at(first_row * dim_), dim_},
           Strided<const float>{keys_.at(), kPageTokens},
           {weights_.at(first_row * kPageTokens), kPageTokens});
  for (int64_t token = first_token; token < end_token; ++token) {
    for (int64_t head = 0; head < group_; ++head)
      weigh(token * group_ + head, hidden(token), visible(token));
  }

  // Each token takes just its own keys, in order: a zero weight would not hide another's NaN.
  const auto add_values = [&](int64_t token, int64_t tokens, int64_t begin, int64_t end) {
    if (begin >= end) return;
    multiply({tokens * group_, dim_, end - begin, true},
             Strided<const float>{weights_.at(token * group_ * kPageTokens + begin), kPageTokens},
             values.from(begin, 0), {sums_.at(token * group_ * dim_), dim_});
  };
  const int64_t shared_begin = hidden(end_token - 1);
  const int64_t shared_end = std::max(shared_begin, visible(first_token));
  for (int64_t token = first_token; token < end_token; ++token)
    add_values(token, 1, hidden(token), std::min(shared_begin, visible(token)));
  add_values(first_token, end_token - first_token, shared_begin, shared_end);
  for (int64_t token = first_token; token < end_token; ++token)
    add_values(token, 1, shared_end, visible(token));
}

void QueryBlock::finish(Strided<Bf16> out, Strided<float> log_sum_exp) const {
  for (int64_t token = 0; token < tokens_; ++token) {
    for (int64_t head = 0; head < group_; ++head) {
      const int64_t row = token * group_ + head;
      const float weight =
          sum_over(kSumLanes, [&](int64_t i) { return load(totals_.at(row * kSumLanes + i)); });
      for (int64_t i = 0; i < dim_; i += kWidth)
        store(out.row(token) + head * dim_ + i, load(sums_.at(row * dim_ + i)) * (1.0F / weight));
      if (log_sum_exp.data != nullptr)
        log_sum_exp.row(head)[token] = *largest_.at(row) + std::log(weight);
    }
  }
}

MINITE_SIMD_END
