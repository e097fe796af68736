#include "model/parameters.h"

#include <algorithm>

namespace minite {
namespace {

struct Part {
  std::string layer_name;
  int64_t rows;
};

class Builder {
 public:
  Builder(const Recipe& recipe, bool offset_gains)
      : recipe_(recipe), offset_gains_(offset_gains), unused_(recipe.patterns()) {}

  void start_block() { blocks_.emplace_back(); }
  void add(Slot slot) { blocks_.back().push_back(std::move(slot)); }

  void add_tensor(at::Tensor& tensor, const std::string& name, const std::vector<int64_t>& shape) {
    use_patterns(name);
    add({.parts = {{name + ".weight", shape}}, .tensor = &tensor});
  }

  void add_gain(at::Tensor& gain, const std::string& name, int64_t width) {
    add_tensor(gain, name, {width});
    blocks_.back().back().offset = offset_gains_;
  }

  void add_linear(Linear& linear, const std::vector<Part>& parts, int64_t k, bool has_bias) {
    const std::string& name = parts.front().layer_name;
    linear.policy = recipe_.policy_for(name);
    Slot weights{.parts = {}, .linear = &linear};
    Slot biases{.parts = {}, .tensor = &linear.bias};
    for (const auto& [layer_name, rows] : parts) {
      use_patterns(layer_name);
      TORCH_CHECK_VALUE(recipe_.policy_for(layer_name) == linear.policy, name, " and ", layer_name,
                        " run as one GEMM, so the recipe must treat them alike: use a pattern "
                        "that matches both, such as [qkv]_proj or mlp");
      weights.parts.push_back({layer_name + ".weight", {rows, k}});
      biases.parts.push_back({layer_name + ".bias", {rows}});
    }
    add(std::move(weights));
    if (has_bias) add(std::move(biases));
  }

  void add_experts(Linear& linear, const std::string& name, const std::vector<int64_t>& shape) {
    use_patterns(name);
    linear.policy = recipe_.policy_for(name);
    add({.parts = {{name, shape}}, .linear = &linear});
  }

  void add_router(Linear& linear, const std::string& name, const std::vector<int64_t>& shape) {
    use_patterns(name);
    linear.policy = {.backend = recipe_.backend()};
    add({.parts = {{name + ".weight", shape}}, .linear = &linear});
  }

  void add_adapters(const Layer& layer, const AdapterConfig& config) {
    for (Slot& slot : blocks_.back()) {
      const Linear* linear = slot.linear;
      const bool in_attention = linear == &layer.attention.qkv || linear == &layer.attention.out;
      const bool in_mlp = linear == &layer.mlp.gate_up || linear == &layer.mlp.down;
      if (!(in_attention && config.attention) && !(in_mlp && config.mlp)) continue;
      slot.adapter_scale = config.scale;
      for (const ParameterSpec& part : slot.parts) {
        ParameterSpec a{part.layer_name() + "_lora_A", part.shape};
        ParameterSpec b{part.layer_name() + "_lora_B", part.shape};
        a.shape.end()[-2] = b.shape.back() = config.rank;
        slot.factors.insert(slot.factors.end(), {a, b});
      }
    }
  }

  void use_patterns(const std::string& name) {
    std::erase_if(unused_, [&](const std::string& pattern) { return name_matches(pattern, name); });
  }

  std::vector<Block> finish() {
    TORCH_CHECK_VALUE(unused_.empty(), "the recipe's pattern '", unused_.front(),
                      "' matches no layer. Layers have names like model.layers.0.mlp.down_proj");
    return std::move(blocks_);
  }

 private:
  const Recipe& recipe_;
  bool offset_gains_;
  std::vector<std::string> unused_;
  std::vector<Block> blocks_;
};

void add_attention(Builder& builder, const DecoderConfig& config, Layer& layer) {
  const int64_t dim = config.attention.head_dim;
  const int64_t queries = config.attention.heads * dim;
  const int64_t keys = config.attention.kv_heads * dim;
  const std::string attention = layer.name + "self_attn.";
  builder.add_gain(layer.attention.gain, layer.name + "input_layernorm", config.hidden);
  builder.add_linear(
      layer.attention.qkv,
      {{attention + "q_proj", queries}, {attention + "k_proj", keys}, {attention + "v_proj", keys}},
      config.hidden, layer.config.qkv_bias);
  if (layer.config.qk_norm) {
    builder.add_gain(layer.attention.q_gain, attention + "q_norm", dim);
    builder.add_gain(layer.attention.k_gain, attention + "k_norm", dim);
  }
  builder.add_linear(layer.attention.out, {{attention + "o_proj", config.hidden}}, queries,
                     layer.config.out_bias);
  if (layer.config.post_norms) {
    builder.add_gain(layer.attention.post_gain, layer.name + "post_attention_layernorm",
                     config.hidden);
  }
}

void add_mlp(Builder& builder, const DecoderConfig& config, Layer& layer) {
  const std::string mlp = layer.name + "mlp.";
  builder.add_gain(layer.mlp.gain, layer.name + layer.config.mlp_norm(), config.hidden);
  if (layer.config.post_norms) {
    builder.add_gain(layer.mlp.post_gain, layer.name + "post_feedforward_layernorm", config.hidden);
  }
  if (layer.mlp.sparse()) {
    check_router_shape(config.router);
    const int64_t experts = config.router.num_experts;
    builder.add_experts(layer.mlp.gate_up, mlp + "experts.gate_up_proj",
                        {experts, 2 * config.expert_intermediate, config.hidden});
    builder.add_experts(layer.mlp.down, mlp + "experts.down_proj",
                        {experts, config.hidden, config.expert_intermediate});
    builder.add_router(layer.mlp.router, mlp + "gate", {experts, config.hidden});
    return;
  }
  builder.add_linear(
      layer.mlp.gate_up,
      {{mlp + "gate_proj", config.intermediate}, {mlp + "up_proj", config.intermediate}},
      config.hidden, layer.config.mlp_bias);
  builder.add_linear(layer.mlp.down, {{mlp + "down_proj", config.hidden}}, config.intermediate,
                     layer.config.mlp_bias);
}

// A back end that has no BF16 GEMM of its own leaves the BF16 layers to the device's default.
std::string bf16_backend(const std::string& backend, c10::Device device) {
  const c10::DeviceGuard guard(device);
  for (const Backend* candidate : backends_for(device)) {
    if (backend == candidate->name && !candidate->gemm.refusal({}).empty()) return "auto";
  }
  return backend;
}

void allocate_slot(Decoder& decoder, const Slot& slot, Copies copies) {
  const c10::Device device = decoder.engine.device;
  const std::vector<int64_t> shape = slot.shape();
  if (slot.linear == nullptr) {
    *slot.tensor = allocate(shape, at::kBFloat16, device);
  } else if (slot.linear == &decoder.head) {
    decoder.head = {
        .engine = decoder.engine,
        .n = shape[0],
        .k = shape[1],
        .weight = slot.borrowed ? decoder.embeddings : allocate(shape, at::kBFloat16, device)};
  } else {
    LinearPolicy policy = slot.linear->policy;
    if (policy.weights == NumberType::kBf16) policy.backend = bf16_backend(policy.backend, device);
    // A bias has the next slot.
    *slot.linear = make_linear(slot.parts.front().layer_name(), policy, LinearShape::of(shape),
                               /*has_bias=*/false, copies, device);
  }
}

}  // namespace

std::vector<int64_t> Slot::shape() const {
  std::vector<int64_t> stacked = parts.front().shape;
  for (size_t i = 1; i < parts.size(); ++i) stacked[0] += parts[i].shape[0];
  return stacked;
}

std::vector<Adapter> Slot::adapters(std::span<const at::Tensor> tensors) const {
  std::vector<Adapter> pairs;
  for (size_t i = 0; i < factors.size(); i += 2) {
    pairs.push_back({tensors[i], tensors[i + 1], adapter_scale});
  }
  return pairs;
}

std::vector<Block> lay_out_weights(Decoder& decoder, const Recipe& recipe) {
  const DecoderConfig& config = decoder.config;
  Builder builder(recipe, config.offset_gains);
  const std::string embeddings = "model.embed_tokens";
  builder.start_block();
  builder.add_tensor(decoder.embeddings, embeddings, {config.vocab, config.hidden});

  decoder.layers.resize(config.num_layers());
  int64_t num_sparse = 0;
  for (int64_t i = 0; i < config.num_layers(); ++i) {
    Layer& layer = decoder.layers[i];
    layer.name = "model.layers." + std::to_string(i) + ".";
    layer.config = config.layers[i];
    if (layer.config.sparse) layer.mlp.sparse_index = num_sparse++;
    builder.start_block();
    add_attention(builder, config, layer);
    add_mlp(builder, config, layer);
    builder.add_adapters(layer, config.adapters);
  }

  builder.start_block();
  builder.add_gain(decoder.final_gain, "model.norm", config.hidden);
  builder.use_patterns("lm_head");
  builder.add({.parts = {{(config.tied ? embeddings : "lm_head") + ".weight",
                          {config.vocab, config.hidden}}},
               .linear = &decoder.head,
               .borrowed = config.tied});
  return builder.finish();
}

void allocate_weights(Decoder& decoder, const std::vector<Block>& blocks, const Recipe& recipe,
                      Copies copies, c10::Device device) {
  decoder.engine = select_engine(bf16_backend(recipe.backend(), device), device);
  for (const Block& block : blocks) {
    for (const Slot& slot : block) allocate_slot(decoder, slot, copies);
  }
}

}  // namespace minite
