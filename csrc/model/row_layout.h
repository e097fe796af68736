// How prompts and responses become the rows of one forward pass.
#pragma once

#include <vector>

#include "model/decoder.h"
#include "ops/attention/ragged_sequences.h"

namespace minite {

using TokenLists = std::vector<std::vector<int64_t>>;

// A response's rows are its prompt's last token and then all its own but the last, so that each
// row scores one token. The rest of a prompt is computed once for all responses that share it.
struct RowLayout {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<RaggedSequence> sequences;
  size_t num_dense = 0;
  GradientPath gradient_path = GradientPath::kTorch;
  std::vector<int32_t> scored_rows;  // for each response token, in the order given
  std::vector<int32_t> targets;
  // For each response with tokens, in the order given: the row of every token of its prompt and
  // of itself, but the last.
  std::vector<int32_t> token_rows;
};

// Bad tokens and lengths are a ValueError. The layout changes no log-prob under a zero-gap recipe.
RowLayout lay_out_rows(const Decoder& decoder, const TokenLists& prompts,
                       const TokenLists& responses);

}  // namespace minite
