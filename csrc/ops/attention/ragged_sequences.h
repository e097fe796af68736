// Causal attention, forward and backward, over sequences whose rows follow one another.
#pragma once

#include <span>
#include <vector>

#include "ops/attention/attention.h"
#include "ops/attention/torch_attention.h"

namespace minite {

// A run of rows. It may continue an earlier run, its prefix, whose keys it then attends to.
struct RaggedSequence {
  int32_t rows = 0;
  int32_t prefix_first = 0;
  int32_t prefix_rows = 0;
};

// Which kernel is to make the gradient.
enum class GradientPath : uint8_t { kNone, kTorch, kOwn };

// kOwn if the back end has a kernel for this shape, and else kTorch.
GradientPath best_gradient_path(const Engine& engine, AttentionShape shape);

class RaggedSequences {
 public:
  // The first `num_dense` sequences neither have nor are a prefix. Equal neighbours among them
  // reach torch as one dense batch, which is the form that cuDNN takes. It takes no window.
  RaggedSequences(std::span<const RaggedSequence> sequences, size_t num_dense, c10::Device device,
                  GradientPath path);

  [[nodiscard]] Attended attend(const Engine& engine, AttentionShape shape,
                                const Heads& heads) const;
  [[nodiscard]] Heads backward(const Engine& engine, const AttentionBackwardInput& input,
                               int window) const;

 private:
  struct DenseRun {
    int64_t first;
    int64_t batch;
    int64_t length;
  };

  [[nodiscard]] Heads with_prefixes(const Heads& heads) const;
  [[nodiscard]] Attended vendor_attend(const Heads& heads, int window) const;
  [[nodiscard]] Heads ragged_backward(const AttentionBackwardInput& input, int window) const;

  int64_t rows_ = 0;
  int64_t dense_rows_ = 0;
  std::vector<DenseRun> runs_;
  Offsets offsets_;
  Offsets ragged_offsets_;  // of the sequences after the dense ones, counted from the first of them
  at::Tensor key_rows_;     // with prefixes: the row that each key is a copy of
  at::Tensor key_copies_;   // the ragged keys, sorted by that row
  at::Tensor key_copy_offsets_;
  std::vector<PaddedBatch> padded_;  // the ragged sequences, on the CPU
  at::Tensor key_jobs_;              // under kOwn
};

}  // namespace minite
