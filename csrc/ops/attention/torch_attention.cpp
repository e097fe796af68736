#include "ops/attention/torch_attention.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/arange.h>

#include <algorithm>
#include <limits>

namespace minite {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Between [batch * length, heads, head_dim] and torch's [batch, heads, length, head_dim].
at::Tensor batched(const at::Tensor& rows, int64_t batch) {
  return rows.unflatten(0, {batch, -1}).transpose(1, 2);
}

at::Tensor flat(const at::Tensor& batch) { return batch.transpose(1, 2).flatten(0, 1); }

// With one query in each sequence, flash attention takes a decoding path with another layout.
int64_t flash_max_queries(const Offsets& offsets) {
  return std::max<int64_t>(offsets.max_queries, 2);
}

// Flash attention counts the keys on each side of a query's own.
struct FlashWindow {
  std::optional<int64_t> left{};
  std::optional<int64_t> right{};
};

FlashWindow flash_window(const Offsets& offsets, int window) {
  if (window == 0 || offsets.max_keys <= window) return {};
  return {window - 1, 0};
}

// FP32 gradients, flat. `log_sum_exp` is [batch, heads, queries].
Heads cpu_backward(const AttentionBackwardInput& input, int64_t batch,
                   const at::Tensor& log_sum_exp, const at::Tensor& mask) {
  const auto wide = [&](const at::Tensor& rows) { return batched(rows.to(at::kFloat), batch); };
  const auto [q, k, v] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      wide(input.grad_out), wide(input.heads.q), wide(input.heads.k), wide(input.heads.v),
      wide(input.result.out), log_sum_exp, 0.0, /*is_causal=*/!mask.defined(),
      mask.defined() ? std::optional(mask) : std::nullopt);
  return {flat(q), flat(k), flat(v)};
}

Heads to_bf16(const Heads& heads) {
  return {heads.q.to(at::kBFloat16), heads.k.to(at::kBFloat16), heads.v.to(at::kBFloat16)};
}

int64_t prefix_of(const KeyedRows& sequence) {
  return std::ssize(sequence.key_rows) - sequence.num_queries;
}

// Padding names row 0. It adds nothing to that row's gradient, since its weights are all zero.
PaddedBatch pad(std::span<const KeyedRows> sequences, int64_t first_row) {
  const int64_t batch = std::ssize(sequences);
  const int64_t queries = sequences.front().num_queries;
  int64_t keys = 0;
  for (const KeyedRows& one : sequences) keys = std::max(keys, std::ssize(one.key_rows));
  PaddedBatch padded{allocate_zeros({batch, queries}, at::kLong, c10::kCPU),
                     allocate_zeros({batch, keys}, at::kLong, c10::kCPU),
                     allocate({batch, 1, 1, 1}, at::kLong, c10::kCPU),
                     allocate({batch, 1, queries}, at::kBool, c10::kCPU).fill_(true),
                     {}};
  if (prefix_of(sequences.front()) > 0) {
    padded.mask = allocate({batch, 1, queries, keys}, at::kFloat, c10::kCPU).fill_(-kInfinity);
  }
  for (int64_t s = 0; s < batch; ++s) {
    int64_t* key_rows = pointer<int64_t>(padded.key_rows) + s * keys;
    std::ranges::transform(sequences[s].key_rows, key_rows,
                           [&](int32_t row) { return row - first_row; });
    const int64_t prefix = prefix_of(sequences[s]);
    const int64_t count = sequences[s].num_queries;
    pointer<int64_t>(padded.prefixes)[s] = prefix;
    std::copy_n(key_rows + prefix, count, pointer<int64_t>(padded.query_rows) + s * queries);
    std::fill_n(pointer<bool>(padded.padding) + s * queries, count, false);
    for (int64_t i = 0; padded.mask.defined() && i < count; ++i) {
      std::fill_n(pointer<float>(padded.mask) + (s * queries + i) * keys, prefix + i + 1, 0.0F);
    }
  }
  return padded;
}

at::Tensor mask_for(const PaddedBatch& batch, int window) {
  const int64_t keys = batch.key_rows.size(1);
  if (window == 0 || keys <= window) return batch.mask;
  const auto count = [&](int64_t end) { return at::arange(end, batch.prefixes.options()); };
  const at::Tensor positions = batch.prefixes.add(count(batch.query_rows.size(1)).unsqueeze(1));
  const at::Tensor hidden =
      count(keys).gt(positions).logical_or_(count(keys).le(positions.sub(window)));
  return allocate_zeros(hidden.sizes(), at::kFloat, c10::kCPU).masked_fill_(hidden, -kInfinity);
}

}  // namespace

Attended cudnn_attention(const Heads& heads, int64_t batch) {
  const auto result = at::_scaled_dot_product_cudnn_attention(
      batched(heads.q, batch), batched(heads.k, batch), batched(heads.v, batch), std::nullopt,
      /*compute_log_sumexp=*/true, 0.0, /*is_causal=*/true);
  return {flat(std::get<0>(result)), std::get<1>(result).transpose(0, 1).flatten(1)};
}

Heads dense_attention_backward(const AttentionBackwardInput& input, int64_t batch) {
  const at::Tensor log_sum_exp = input.result.log_sum_exp.unflatten(1, {batch, -1}).transpose(0, 1);
  if (input.grad_out.is_cpu()) return to_bf16(cpu_backward(input, batch, log_sum_exp, {}));
  const int64_t length = log_sum_exp.size(2);
  const at::Tensor no_dropout = allocate({}, at::kLong, log_sum_exp.device());
  const auto [q, k, v] = at::_scaled_dot_product_cudnn_attention_backward(
      batched(input.grad_out, batch), batched(input.heads.q, batch), batched(input.heads.k, batch),
      batched(input.heads.v, batch), batched(input.result.out, batch),
      log_sum_exp.unsqueeze(3).clone(at::MemoryFormat::Contiguous), no_dropout, no_dropout, {}, {},
      {}, length, length, 0.0, /*is_causal=*/true);
  return {flat(q), flat(k), flat(v)};
}

Attended flash_attention(const Heads& heads, const Offsets& offsets, int window) {
  const auto [left, right] = flash_window(offsets, window);
  const auto result = at::_flash_attention_forward(
      heads.q, heads.k, heads.v, offsets.queries, offsets.keys, flash_max_queries(offsets),
      offsets.max_keys, 0.0, /*is_causal=*/true, /*return_debug_mask=*/false,
      /*scale=*/std::nullopt, left, right);
  return {std::get<0>(result), std::get<1>(result)};
}

Heads flash_attention_backward(const AttentionBackwardInput& input, const Offsets& offsets,
                               int window) {
  const auto [left, right] = flash_window(offsets, window);
  const c10::Device device = input.grad_out.device();
  const auto [q, k, v] = at::_flash_attention_backward(
      input.grad_out, input.heads.q, input.heads.k, input.heads.v, input.result.out,
      input.result.log_sum_exp.contiguous(), offsets.queries, offsets.keys,
      flash_max_queries(offsets), offsets.max_keys, 0.0, /*is_causal=*/true,
      allocate({2}, at::kUInt64, device), allocate({}, at::kUInt64, device), /*scale=*/std::nullopt,
      left, right);
  return {q, k, v};
}

std::vector<PaddedBatch> pad_in_batches(std::vector<KeyedRows> sequences, int64_t first_row) {
  const auto rank = [](const KeyedRows& one) {
    return std::tuple(prefix_of(one) > 0, one.num_queries, one.key_rows.size());
  };
  std::ranges::stable_sort(sequences, std::greater{}, rank);
  // A batch ends where padding would pass a quarter of a row, give or take a few tokens.
  const auto near = [](int64_t a, int64_t b) { return std::abs(a - b) <= a / 4 + 8; };
  constexpr int64_t kMaxKeys = 4096;
  std::vector<PaddedBatch> batches;
  for (auto first = sequences.begin(); first != sequences.end();) {
    int64_t keys = 0;
    const auto end = std::find_if(first + 1, sequences.end(), [&](const KeyedRows& one) {
      keys += std::ssize(one.key_rows);
      return keys > kMaxKeys || (prefix_of(one) > 0) != (prefix_of(*first) > 0) ||
             !near(first->num_queries, one.num_queries) ||
             !near(std::ssize(first->key_rows), std::ssize(one.key_rows));
    });
    batches.push_back(pad({first, end}, first_row));
    first = end;
  }
  return batches;
}

Heads padded_attention_backward(const AttentionBackwardInput& input,
                                std::span<const PaddedBatch> batches, int window) {
  const auto zeros = [](const at::Tensor& like) {
    return allocate_zeros(like.sizes(), at::kFloat, c10::kCPU);
  };
  const Heads total{zeros(input.heads.q), zeros(input.heads.k), zeros(input.heads.v)};
  for (const PaddedBatch& batch : batches) {
    const at::Tensor queries = batch.query_rows.flatten();
    const at::Tensor keys = batch.key_rows.flatten();
    const at::Tensor log_sum_exp = input.result.log_sum_exp.index_select(1, queries)
                                       .unflatten(1, batch.query_rows.sizes())
                                       .transpose(0, 1)
                                       .masked_fill(batch.padding, kInfinity);
    const Heads grad =
        cpu_backward({{input.heads.q.index_select(0, queries), input.heads.k.index_select(0, keys),
                       input.heads.v.index_select(0, keys)},
                      {.out = input.result.out.index_select(0, queries)},
                      input.grad_out.index_select(0, queries)},
                     batch.query_rows.size(0), log_sum_exp, mask_for(batch, window));
    total.q.index_add_(0, queries, grad.q);
    total.k.index_add_(0, keys, grad.k);
    total.v.index_add_(0, keys, grad.v);
  }
  return to_bf16(total);
}

}  // namespace minite
