#include "model/row_layout.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <map>

namespace minite {
namespace {

enum class AttentionPath : uint8_t { kAuto, kRagged, kDense };

AttentionPath requested_path() {
  const char* text = std::getenv("MINITE_ATTENTION");
  const std::string_view name = text != nullptr && *text != '\0' ? text : "auto";
  if (name == "flash") return AttentionPath::kRagged;
  if (name == "cudnn") return AttentionPath::kDense;
  TORCH_CHECK_VALUE(name == "auto", "MINITE_ATTENTION must be one of auto, flash, cudnn, got '",
                    name, "'");
  return AttentionPath::kAuto;
}

// cuDNN compiles a plan for each length, so there are at most 16 lengths to a doubling.
int64_t padded_length(int64_t length) {
  const auto binade = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)));
  const int64_t granule = std::max<int64_t>(binade / 16, 128);
  return (length + granule - 1) / granule * granule;
}

// On Hopper, cuDNN's dense backward is much faster than flash attention's ragged one. But it needs
// padding, and its own copy of a shared prompt. Its gain grows with the square of the length, and
// at the Qwen3-4B shape is worth about length^2 / 40,000 rows.
bool goes_dense(AttentionPath path, int64_t length, int64_t shared_rows) {
  if (path != AttentionPath::kAuto) return path == AttentionPath::kDense;
  constexpr int64_t kLeastLength = 1000;
  constexpr int64_t kSquaresPerRow = 40'000;
  const int64_t extra_rows = padded_length(length) - length + shared_rows;
  return length >= kLeastLength && extra_rows * kSquaresPerRow <= length * length;
}

void check_input(const DecoderConfig& config, const TokenLists& prompts,
                 const TokenLists& responses) {
  TORCH_CHECK_VALUE(prompts.size() == responses.size(), "each response needs its prompt, got ",
                    prompts.size(), " prompts and ", responses.size(), " responses");
  int64_t total = 0;
  for (size_t i = 0; i < prompts.size(); ++i) {
    TORCH_CHECK_VALUE(!prompts[i].empty(), "prompt ", i, " is empty: it needs at least one token");
    const int64_t length = std::ssize(prompts[i]) + std::ssize(responses[i]);
    TORCH_CHECK_VALUE(length - 1 <= config.max_positions, "prompt ", i, " and its response have ",
                      length, " tokens, but the model has ", config.max_positions, " positions");
    total += padded_length(length);
    for (const auto* tokens : {&prompts[i], &responses[i]}) {
      for (const int64_t token : *tokens) {
        TORCH_CHECK_VALUE(token >= 0 && token < config.vocab,
                          tokens == &prompts[i] ? "prompt " : "response ", i, " has the token ",
                          token, ", but the model's ids are 0 to ", config.vocab - 1);
      }
    }
  }
  TORCH_CHECK_VALUE(total < std::numeric_limits<int32_t>::max(), "one pass cannot take ", total,
                    " tokens: split them into micro-batches");
}

class RowWriter {
 public:
  RowWriter(const TokenLists& prompts, const TokenLists& responses)
      : prompts_(prompts),
        responses_(responses),
        first_prefix_(prompts.size()),
        first_scored_(prompts.size()) {}

  [[nodiscard]] int32_t prefix_length(size_t i) const {
    return static_cast<int32_t>(prompts_[i].size()) - 1;
  }
  [[nodiscard]] int64_t length(size_t i) const {
    return prefix_length(i) + std::ssize(responses_[i]);
  }

  // Padding comes last and is never scored, so it reaches no log-prob and no gradient.
  void add_whole(size_t i, int64_t rows) {
    const int32_t first = next_row();
    add_prefix(i);
    add_response(i, first);
    layout_.tokens.resize(first + rows);
    layout_.positions.resize(first + rows);
    layout_.sequences.push_back({.rows = static_cast<int32_t>(rows)});
  }

  void add_group(const std::vector<size_t>& members) {
    const int32_t prefix = prefix_length(members.front());
    if (members.size() == 1 || prefix == 0) {
      for (const size_t i : members) add_whole(i, length(i));
      return;
    }
    const int32_t first = next_row();
    add_prefix(members.front());
    layout_.sequences.push_back({.rows = prefix});
    for (const size_t i : members) {
      add_response(i, first);
      layout_.sequences.push_back({static_cast<int32_t>(responses_[i].size()), first, prefix});
    }
  }

  RowLayout finish(size_t num_dense, GradientPath gradient_path) {
    layout_.gradient_path = gradient_path;
    layout_.num_dense = num_dense;
    for (size_t i = 0; i < responses_.size(); ++i) {
      for (int32_t at = 0; !responses_[i].empty() && at < prefix_length(i); ++at) {
        layout_.token_rows.push_back(first_prefix_[i] + at);
      }
      int32_t row = first_scored_[i];
      for (const int64_t token : responses_[i]) {
        layout_.token_rows.push_back(row);
        layout_.scored_rows.push_back(row++);
        layout_.targets.push_back(static_cast<int32_t>(token));
      }
    }
    return std::move(layout_);
  }

 private:
  [[nodiscard]] int32_t next_row() const { return static_cast<int32_t>(layout_.tokens.size()); }

  void add_row(int64_t token, int32_t position) {
    layout_.tokens.push_back(static_cast<int32_t>(token));
    layout_.positions.push_back(position);
  }

  void add_prefix(size_t i) {
    for (int32_t at = 0; at < prefix_length(i); ++at) add_row(prompts_[i][at], at);
  }

  void add_response(size_t i, int32_t first_prefix) {
    first_prefix_[i] = first_prefix;
    first_scored_[i] = next_row();
    int32_t position = prefix_length(i);
    add_row(prompts_[i].back(), position);
    for (size_t at = 0; at + 1 < responses_[i].size(); ++at) add_row(responses_[i][at], ++position);
  }

  const TokenLists& prompts_;
  const TokenLists& responses_;
  std::vector<int32_t> first_prefix_;
  std::vector<int32_t> first_scored_;
  RowLayout layout_;
};

}  // namespace

RowLayout lay_out_rows(const Decoder& decoder, const TokenLists& prompts,
                       const TokenLists& responses) {
  const DecoderConfig& config = decoder.config;
  check_input(config, prompts, responses);
  std::map<std::vector<int64_t>, std::vector<size_t>> groups;
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (!responses[i].empty()) groups[prompts[i]].push_back(i);
  }

  constexpr int kCudnnMaxHeadDim = 128;
  const bool fits_cudnn = config.attention.head_dim <= kCudnnMaxHeadDim &&
                          std::ranges::none_of(config.layers, &LayerConfig::window);
  AttentionPath path = fits_cudnn ? requested_path() : AttentionPath::kRagged;
  const GradientPath gradient_path = path == AttentionPath::kAuto
                                         ? best_gradient_path(decoder.engine, config.attention)
                                         : GradientPath::kTorch;
  // With the back end's own gradient, only a forward pass on cuDNN still gains from padding.
  if (gradient_path == GradientPath::kOwn && !decoder.engine.vendor) path = AttentionPath::kRagged;
  RowWriter writer(prompts, responses);
  std::vector<size_t> dense;
  for (auto& [prompt, members] : groups) {
    const int64_t shared_rows = members.size() > 1 ? std::ssize(prompt) - 1 : 0;
    const auto moved = std::stable_partition(members.begin(), members.end(), [&](size_t i) {
      return !goes_dense(path, writer.length(i), shared_rows);
    });
    dense.insert(dense.end(), moved, members.end());
    members.erase(moved, members.end());
  }
  std::ranges::stable_sort(dense, {}, [&](size_t i) { return writer.length(i); });
  for (const size_t i : dense) writer.add_whole(i, padded_length(writer.length(i)));
  for (const auto& [prompt, members] : groups) {
    if (!members.empty()) writer.add_group(members);
  }
  return writer.finish(dense.size(), gradient_path);
}

}  // namespace minite
