// Torch's causal attention kernels, on our [rows, heads, head_dim] layout. They serve the backward
// pass and the vendor baseline, neither of which is bound by the zero-gap rules.
#pragma once

#include <span>
#include <vector>

#include "ops/attention/attention.h"

namespace minite {

struct AttentionBackwardInput {
  Heads heads;
  Attended result;
  at::Tensor grad_out;
};

// `batch` sequences of one length. On a GPU both use cuDNN, which compiles a plan for each shape.
Attended cudnn_attention(const Heads& heads, int64_t batch);
Heads dense_attention_backward(const AttentionBackwardInput& input, int64_t batch);

// Sequences of any lengths, on a GPU. `window` is AttentionShape's.
Attended flash_attention(const Heads& heads, const Offsets& offsets, int window);
Heads flash_attention_backward(const AttentionBackwardInput& input, const Offsets& offsets,
                               int window);

// Torch's CPU kernel takes only dense batches, so sequences of like length are padded into them.
struct PaddedBatch {
  at::Tensor query_rows;  // int64 [batch, queries]
  at::Tensor key_rows;    // int64 [batch, keys]
  at::Tensor prefixes;    // int64 [batch, 1, 1, 1]: the position of the first query
  at::Tensor padding;     // bool [batch, 1, queries]
  at::Tensor mask;        // FP32 [batch, 1, queries, keys]; undefined if the mask is plain causal
};

// A sequence by the rows of its keys. Its queries are the last of them.
struct KeyedRows {
  std::span<const int32_t> key_rows;
  int64_t num_queries;
};

// The batches count rows from `first_row`.
std::vector<PaddedBatch> pad_in_batches(std::vector<KeyedRows> sequences, int64_t first_row);
Heads padded_attention_backward(const AttentionBackwardInput& input,
                                std::span<const PaddedBatch> batches, int window);

}  // namespace minite
