// A decoder-only model's sizes and packed weights: all that the forward pass reads.
#pragma once

#include <vector>

#include "ops/linear.h"

namespace minite {

struct DecoderConfig {
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t max_positions = 0;  // positions are below this
  AttentionShape attention;
  float epsilon = 0;
  bool qk_norm = false;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool tied = false;
  std::vector<int64_t> sparse_layers{};  // rising; their MLP is a mixture of experts
  RouterShape router{};
  int64_t expert_intermediate = 0;
};

// Gains are BF16.
struct AttentionBlock {
  at::Tensor gain;
  Linear qkv;
  at::Tensor q_gain;  // with QK-norm
  at::Tensor k_gain;
  Linear out;
};

struct MlpBlock {
  at::Tensor gain;
  Linear gate_up;
  Linear down;
  // In a mixture of experts, gate_up and down hold all the experts.
  Linear router;              // BF16
  int64_t sparse_index = -1;  // its place in DecoderConfig::sparse_layers

  [[nodiscard]] bool sparse() const { return sparse_index >= 0; }
};

struct Layer {
  std::string name;
  AttentionBlock attention;
  MlpBlock mlp;
};

// Each step's output by name, in the order that the steps ran.
using Trace = std::vector<std::pair<std::string, at::Tensor>>;

struct Decoder {
  DecoderConfig config;
  Engine engine;          // for all but the linear layers, which have their own
  at::Tensor rope;        // FP32 [max_positions, head_dim]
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
