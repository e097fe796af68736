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
  Builder(const Recipe& recipe, Copies copies, c10::Device device)
      : recipe_(recipe), copies_(copies), device_(device), unused_(recipe.patterns()) {}

  void start_block() { blocks_.emplace_back(); }
  void add(Slot slot) { blocks_.back().push_back(std::move(slot)); }

  void add_tensor(at::Tensor& tensor, const std::string& name, const std::vector<int64_t>& shape) {
    use_patterns(name);
    tensor = allocate(shape, at::kBFloat16, device_);
    add({.parts = {{name + ".weight", shape}}, .tensor = tensor});
  }

  void add_linear(Linear& linear, const std::vector<Part>& parts, int64_t k, bool has_bias) {
    const std::string& name = parts.front().layer_name;
    LinearPolicy policy = recipe_.policy_for(name);
    Slot weights{.parts = {}, .linear = &linear};
    Slot biases{.parts = {}};
    int64_t n = 0;
    for (const auto& [layer_name, rows] : parts) {
      use_patterns(layer_name);
      TORCH_CHECK_VALUE(recipe_.policy_for(layer_name) == policy, name, " and ", layer_name,
                        " run as one GEMM, so the recipe must treat them alike: use a pattern "
                        "that matches both, such as [qkv]_proj or mlp");
      weights.parts.push_back({layer_name + ".weight", {rows, k}});
      biases.parts.push_back({layer_name + ".bias", {rows}});
      n += rows;
    }
    linear = make(name, policy, {n, k}, has_bias);
    biases.tensor = linear.bias;
    add(std::move(weights));
    if (has_bias) add(std::move(biases));
  }

  void add_experts(Linear& linear, const std::string& name, LinearShape shape) {
    use_patterns(name);
    linear = make(name, recipe_.policy_for(name), shape, false);
    add({.parts = {{name, linear.shape()}}, .linear = &linear});
  }

  void add_router(Linear& linear, const std::string& name, LinearShape shape) {
    use_patterns(name);
    linear = make(name, {.backend = recipe_.backend()}, shape, false);
    add({.parts = {{name + ".weight", linear.shape()}}, .linear = &linear});
  }

  // A back end that has no BF16 GEMM of its own leaves the BF16 layers to the device's default.
  [[nodiscard]] std::string bf16_backend(const std::string& backend) const {
    const c10::DeviceGuard guard(device_);
    for (const Backend* candidate : backends_for(device_)) {
      if (backend == candidate->name && !candidate->gemm.refusal({}).empty()) return "auto";
    }
    return backend;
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
  [[nodiscard]] Linear make(const std::string& name, LinearPolicy policy, LinearShape shape,
                            bool has_bias) const {
    if (policy.weights == NumberType::kBf16) policy.backend = bf16_backend(policy.backend);
    return make_linear(name, policy, shape, has_bias, copies_, device_);
  }

  const Recipe& recipe_;
  Copies copies_;
  c10::Device device_;
  std::vector<std::string> unused_;
  std::vector<Block> blocks_;
};

void add_layer(Builder& builder, const DecoderConfig& config, Layer& layer) {
  const int64_t dim = config.attention.head_dim;
  const int64_t queries = config.attention.heads * dim;
  const int64_t keys = config.attention.kv_heads * dim;
  const std::string attention = layer.name + "self_attn.";
  const std::string mlp = layer.name + "mlp.";
  builder.start_block();
  builder.add_tensor(layer.attention.gain, layer.name + "input_layernorm", {config.hidden});
  builder.add_linear(
      layer.attention.qkv,
      {{attention + "q_proj", queries}, {attention + "k_proj", keys}, {attention + "v_proj", keys}},
      config.hidden, config.qkv_bias);
  if (config.qk_norm) {
    builder.add_tensor(layer.attention.q_gain, attention + "q_norm", {dim});
    builder.add_tensor(layer.attention.k_gain, attention + "k_norm", {dim});
  }
  builder.add_linear(layer.attention.out, {{attention + "o_proj", config.hidden}}, queries,
                     config.out_bias);
  builder.add_tensor(layer.mlp.gain, layer.name + "post_attention_layernorm", {config.hidden});
  if (layer.mlp.sparse()) {
    const int64_t experts = config.router.num_experts;
    builder.add_experts(layer.mlp.gate_up, mlp + "experts.gate_up_proj",
                        {2 * config.expert_intermediate, config.hidden, experts});
    builder.add_experts(layer.mlp.down, mlp + "experts.down_proj",
                        {config.hidden, config.expert_intermediate, experts});
    builder.add_router(layer.mlp.router, mlp + "gate", {experts, config.hidden});
    return;
  }
  builder.add_linear(
      layer.mlp.gate_up,
      {{mlp + "gate_proj", config.intermediate}, {mlp + "up_proj", config.intermediate}},
      config.hidden, config.mlp_bias);
  builder.add_linear(layer.mlp.down, {{mlp + "down_proj", config.hidden}}, config.intermediate,
                     config.mlp_bias);
}

}  // namespace

std::vector<Block> allocate_weights(Decoder& decoder, const Recipe& recipe, Copies copies) {
  const DecoderConfig& config = decoder.config;
  const c10::Device device = decoder.rope.device();
  Builder builder(recipe, copies, device);
  decoder.engine = select_engine(builder.bf16_backend(recipe.backend()), device);

  const std::string embeddings = "model.embed_tokens";
  builder.start_block();
  builder.add_tensor(decoder.embeddings, embeddings, {config.vocab, config.hidden});

  decoder.layers.resize(config.layers);
  for (int64_t i = 0; i < std::ssize(config.sparse_layers); ++i) {
    check_router_shape(config.router);
    decoder.layers.at(config.sparse_layers[i]).mlp.sparse_index = i;
  }
  for (int64_t i = 0; i < config.layers; ++i) {
    decoder.layers[i].name = "model.layers." + std::to_string(i) + ".";
    add_layer(builder, config, decoder.layers[i]);
  }

  builder.start_block();
  builder.add_tensor(decoder.final_gain, "model.norm", {config.hidden});
  builder.use_patterns("lm_head");
  decoder.head = {.engine = decoder.engine,
                  .n = config.vocab,
                  .k = config.hidden,
                  .weight = config.tied
                                ? decoder.embeddings
                                : allocate(decoder.embeddings.sizes(), at::kBFloat16, device)};
  builder.add({.parts = {{(config.tied ? embeddings : "lm_head") + ".weight",
                          {config.vocab, config.hidden}}},
               .linear = &decoder.head,
               .borrowed = config.tied});
  return builder.finish();
}

}  // namespace minite
