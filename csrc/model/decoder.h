// A decoder-only model's sizes and packed weights: all that the forward pass reads.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/linear/linear.h"

namespace minite {

// What may differ from one layer to the next.
struct LayerConfig {
  at::Tensor rope{};  // FP32 [max_positions, head_dim]; layers may share one
  float epsilon = 0;  // of all its norms
  bool qk_norm = false;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool sparse = false;  // its MLP is a mixture of experts
  int window = 0;       // see AttentionShape
  RowOp gate = RowOp::kSwiGlu;
  bool post_norms = false;  // the outputs of attention and of the MLP are normalised too

  // In a checkpoint and in a trace, the name of the norm in front of the MLP.
  [[nodiscard]] const char* mlp_norm() const {
    return post_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm";
  }
};

// Which projections are a frozen base plus a low-rank adapter. See ops/linear/low_rank.h.
struct AdapterConfig {
  int64_t rank = 0;
  float scale = 1;
  bool attention = false;
  bool mlp = false;
};

struct DecoderConfig {
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t max_positions = 0;  // positions are below this
  AttentionShape attention;
  std::vector<LayerConfig> layers{};
  float final_epsilon = 0;
  bool tied = false;
  RouterShape router{};
  int64_t expert_intermediate = 0;
  float embedding_scale = 1;
  bool offset_gains = false;  // a norm's gain is 1 + its weight
  AdapterConfig adapters{};

  [[nodiscard]] AttentionShape attention_of(const LayerConfig& layer) const {
    AttentionShape shape = attention;
    shape.window = layer.window;
    return shape;
  }
  [[nodiscard]] int64_t num_layers() const { return std::ssize(layers); }
  [[nodiscard]] int64_t num_sparse() const {
    return std::ranges::count(layers, true, &LayerConfig::sparse);
  }
};

// Gains are BF16.
struct AttentionBlock {
  at::Tensor gain;
  Linear qkv;
  at::Tensor q_gain;  // with QK-norm
  at::Tensor k_gain;
  Linear out;
  at::Tensor post_gain;  // with post-norms
};

struct MlpBlock {
  at::Tensor gain;
  Linear gate_up;
  Linear down;
  at::Tensor post_gain;  // with post-norms
  // In a mixture of experts, gate_up and down hold all the experts.
  Linear router;              // BF16
  int64_t sparse_index = -1;  // its place among the sparse layers

  [[nodiscard]] bool sparse() const { return sparse_index >= 0; }
};

struct Layer {
  std::string name;
  LayerConfig config;
  AttentionBlock attention;
  MlpBlock mlp;
};

// Each step's output by name, in the order that the steps ran.
using Trace = std::vector<std::pair<std::string, at::Tensor>>;

struct Decoder {
  DecoderConfig config;
  Engine engine;          // for all but the linear layers, which have their own
  at::Tensor embeddings;  // BF16 [vocab, hidden]
  std::vector<Layer> layers;
  at::Tensor final_gain;
  Linear head;  // BF16; when tied, its weight is `embeddings`
  Trace* trace = nullptr;

  void record(std::string_view prefix, std::string_view step, const at::Tensor& output) const {
    if (trace != nullptr) trace->emplace_back(std::string(prefix).append(step), output.clone());
  }
};

}  // namespace minite
