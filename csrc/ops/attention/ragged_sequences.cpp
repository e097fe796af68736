#include "ops/attention/ragged_sequences.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/embedding_bag.h>

#include <algorithm>
#include <numeric>

#include "ops/attention/key_jobs.h"
#include "ops/runtime/profile.h"

namespace minite {
namespace {

Offsets offsets_of(std::span<const RaggedSequence> sequences, c10::Device device) {
  Offsets offsets;
  std::vector<int32_t> queries{0};
  std::vector<int32_t> keys{0};
  for (const RaggedSequence& sequence : sequences) {
    const int32_t length = sequence.prefix_rows + sequence.rows;
    queries.push_back(queries.back() + sequence.rows);
    keys.push_back(keys.back() + length);
    offsets.max_queries = std::max<int64_t>(offsets.max_queries, sequence.rows);
    offsets.max_keys = std::max<int64_t>(offsets.max_keys, length);
  }
  offsets.queries = upload(queries, device);
  offsets.keys = upload(keys, device);
  return offsets;
}

std::vector<int32_t> key_rows_of(std::span<const RaggedSequence> sequences) {
  std::vector<int32_t> rows;
  int32_t next = 0;
  for (const RaggedSequence& sequence : sequences) {
    for (int32_t i = 0; i < sequence.prefix_rows; ++i) rows.push_back(sequence.prefix_first + i);
    for (int32_t i = 0; i < sequence.rows; ++i) rows.push_back(next++);
  }
  return rows;
}

// For each row from `first` to `end`, the places in `key_rows` that name it, as a bag and offsets.
std::pair<at::Tensor, at::Tensor> copies_by_row(std::span<const int32_t> key_rows, int64_t first,
                                                int64_t end, c10::Device device) {
  std::vector<int32_t> offsets(end - first + 1);
  for (const int32_t row : key_rows) ++offsets[row - first + 1];
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  offsets.pop_back();
  std::vector<int32_t> next = offsets;
  std::vector<int32_t> copies(key_rows.size());
  for (int32_t key = 0; key < std::ssize(key_rows); ++key) {
    copies[next[key_rows[key] - first]++] = key;
  }
  return {upload(copies, device), upload(offsets, device)};
}

Heads slice(const Heads& heads, int64_t first, std::optional<int64_t> end = {}) {
  return {heads.q.slice(0, first, end), heads.k.slice(0, first, end), heads.v.slice(0, first, end)};
}

AttentionBackwardInput slice(const AttentionBackwardInput& input, int64_t first,
                             std::optional<int64_t> end = {}) {
  return {slice(input.heads, first, end),
          {input.result.out.slice(0, first, end), input.result.log_sum_exp.slice(1, first, end)},
          input.grad_out.slice(0, first, end)};
}

template <typename Piece>
at::Tensor join(const std::vector<Piece>& pieces, at::Tensor Piece::*member, int64_t dim = 0) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(pieces.size());
  for (const Piece& piece : pieces) tensors.push_back(piece.*member);
  return dense(tensors.size() == 1 ? tensors[0] : at::cat(tensors, dim));
}

}  // namespace

GradientPath best_gradient_path(const Engine& engine, AttentionShape shape) {
  return engine.kernels->attend_backward != nullptr && has_gradient_jobs(shape)
             ? GradientPath::kOwn
             : GradientPath::kTorch;
}

RaggedSequences::RaggedSequences(std::span<const RaggedSequence> sequences, size_t num_dense,
                                 c10::Device device, GradientPath path)
    : offsets_(offsets_of(sequences, device)) {
  for (const RaggedSequence& sequence : sequences) rows_ += sequence.rows;
  for (const RaggedSequence& sequence : sequences.first(num_dense)) {
    if (runs_.empty() || runs_.back().length != sequence.rows) {
      runs_.push_back({dense_rows_, 0, sequence.rows});
    }
    ++runs_.back().batch;
    dense_rows_ += sequence.rows;
  }
  const std::span<const RaggedSequence> ragged = sequences.subspan(num_dense);
  ragged_offsets_ = num_dense == 0 ? offsets_ : offsets_of(ragged, device);

  const std::vector<int32_t> key_rows = key_rows_of(sequences);
  if (std::ssize(key_rows) > rows_) key_rows_ = upload(key_rows, device);
  if (path == GradientPath::kOwn) key_jobs_ = plan_key_jobs(sequences, device);
  if (path != GradientPath::kTorch) return;
  const std::span<const int32_t> ragged_keys = std::span(key_rows).subspan(dense_rows_);
  if (device.is_cpu()) {
    std::vector<KeyedRows> keyed;
    size_t first = 0;
    for (const RaggedSequence& sequence : ragged) {
      keyed.push_back(
          {ragged_keys.subspan(first, sequence.prefix_rows + sequence.rows), sequence.rows});
      first += keyed.back().key_rows.size();
    }
    padded_ = pad_in_batches(std::move(keyed), dense_rows_);
  } else if (key_rows_.defined()) {
    std::tie(key_copies_, key_copy_offsets_) =
        copies_by_row(ragged_keys, dense_rows_, rows_, device);
  }
}

Heads RaggedSequences::with_prefixes(const Heads& heads) const {
  if (!key_rows_.defined()) return heads;
  const ProfileRange range("minite::attention");
  return {heads.q, heads.k.index_select(0, key_rows_), heads.v.index_select(0, key_rows_)};
}

Attended RaggedSequences::attend(const Engine& engine, AttentionShape shape,
                                 const Heads& heads) const {
  if (engine.vendor && engine.device.is_cuda())
    return vendor_attend(with_prefixes(heads), shape.window);
  return minite::attend(engine, shape, with_prefixes(heads), offsets_);
}

Attended RaggedSequences::vendor_attend(const Heads& heads, int window) const {
  const ProfileRange range("minite::attention");
  std::vector<Attended> pieces;
  pieces.reserve(runs_.size() + 1);
  for (const auto& [first, batch, length] : runs_) {
    pieces.push_back(cudnn_attention(slice(heads, first, first + batch * length), batch));
  }
  if (dense_rows_ < rows_) {
    pieces.push_back(flash_attention(slice(heads, dense_rows_), ragged_offsets_, window));
  }
  return {join(pieces, &Attended::out), join(pieces, &Attended::log_sum_exp, 1)};
}

Heads RaggedSequences::ragged_backward(const AttentionBackwardInput& input, int window) const {
  if (input.grad_out.is_cpu())
    return padded_attention_backward(slice(input, dense_rows_), padded_, window);
  Heads grad = flash_attention_backward(
      slice({with_prefixes(input.heads), input.result, input.grad_out}, dense_rows_),
      ragged_offsets_, window);
  if (!key_rows_.defined()) return grad;
  // A bag sums in FP32 and in a fixed order, which index_add on BF16 does not.
  const auto add_copies = [&](const at::Tensor& keys) {
    return std::get<0>(at::embedding_bag(keys.flatten(1), key_copies_, key_copy_offsets_))
        .view({-1, keys.size(1), keys.size(2)});
  };
  return {grad.q, add_copies(grad.k), add_copies(grad.v)};
}

Heads RaggedSequences::backward(const Engine& engine, const AttentionBackwardInput& input,
                                int window) const {
  TORCH_INTERNAL_ASSERT(window == 0 || runs_.empty());
  const ProfileRange range("minite::attention");
  if (key_jobs_.defined()) return run_key_jobs(engine, input, key_jobs_);
  std::vector<Heads> pieces;
  pieces.reserve(runs_.size() + 1);
  for (const auto& [first, batch, length] : runs_) {
    pieces.push_back(dense_attention_backward(slice(input, first, first + batch * length), batch));
  }
  if (dense_rows_ < rows_) pieces.push_back(ragged_backward(input, window));
  return {join(pieces, &Heads::q), join(pieces, &Heads::k), join(pieces, &Heads::v)};
}

}  // namespace minite
