// The packed store and the scoring pass as torch classes.
#include <c10/util/accumulate.h>
#include <torch/custom_class.h>

#include "model/scoring.h"
#include "ops/bindings/common.h"
#include "ops/linear/linear_backward.h"

namespace minite {
namespace {

using Store = c10::intrusive_ptr<PackedStore>;
using Pass = c10::intrusive_ptr<ScoringPass>;
using Tensors = std::vector<at::Tensor>;
using Numbers = c10::Dict<std::string, int64_t>;

// The fields of ModelConfig and LayerConfig in src/minite/model/config.py. A flag is 0 or 1.
using Settings = c10::Dict<std::string, double>;

DecoderConfig read_config(const Settings& model, const std::vector<Settings>& layers) {
  const auto size = [&](const char* name, int least = 1) {
    const double value = model.at(name);
    TORCH_CHECK_VALUE(value >= least && value <= INT32_MAX, name, " must be positive, got ", value);
    return static_cast<int>(value);
  };
  TORCH_CHECK_VALUE(!layers.empty(), "num_layers must be positive, got 0");
  DecoderConfig config{
      .vocab = size("vocab_size"),
      .hidden = size("hidden_size"),
      .intermediate = size("intermediate_size"),
      .max_positions = size("max_positions"),
      .attention = {size("num_heads"), size("num_kv_heads"), size("head_dim")},
      .final_epsilon = static_cast<float>(model.at("epsilon")),
      .tied = model.at("tied") != 0,
      .router = {size("num_experts", 0), size("top_k", 0), model.at("normalize_top_k") != 0},
      .expert_intermediate = size("expert_size", 0),
      .embedding_scale = static_cast<float>(model.at("embedding_scale")),
      .offset_gains = model.at("offset_gains") != 0};
  if (model.contains("lora_rank")) {
    config.adapters = {size("lora_rank"), static_cast<float>(model.at("lora_scale")),
                       model.at("lora_attention") != 0, model.at("lora_mlp") != 0};
  }
  for (const Settings& layer : layers) {
    config.layers.push_back({.epsilon = static_cast<float>(layer.at("epsilon")),
                             .qk_norm = layer.at("qk_norm") != 0,
                             .qkv_bias = layer.at("qkv_bias") != 0,
                             .out_bias = layer.at("out_bias") != 0,
                             .mlp_bias = layer.at("mlp_bias") != 0,
                             .sparse = layer.at("sparse") != 0,
                             .window = static_cast<int>(layer.at("window")),
                             .gate = layer.at("gelu") != 0 ? RowOp::kGeGlu : RowOp::kSwiGlu,
                             .post_norms = layer.at("post_norms") != 0});
  }
  return config;
}

Copies copies_for(const DecoderConfig& config, bool trainable, bool sharded, bool spare_memory) {
  if (!trainable) return Copies::kNone;
  // A base is in BF16 already, and lacks its adapter, which the other modes' copies must hold.
  if (config.adapters.rank > 0) return Copies::kNeeded;
  if (sharded) return Copies::kFromMasters;
  return spare_memory ? Copies::kAll : Copies::kNeeded;
}

Store create_store(const Settings& model, const std::vector<Settings>& layers, const Tensors& ropes,
                   const std::vector<TextFields>& recipe, bool trainable, bool sharded,
                   bool spare_memory) {
  DecoderConfig config = read_config(model, layers);
  for (size_t i = 0; i < layers.size(); ++i) config.layers[i].rope = ropes.at(i);
  return c10::make_intrusive<PackedStore>(config, read_recipe(recipe),
                                          copies_for(config, trainable, sharded, spare_memory),
                                          spare_memory);
}

// A slot's parameters with their shapes, its policy if it is a linear layer, the bytes of its copy
// for the backward pass, whether another slot fills it, and its adapters' parameters.
using Shapes = c10::Dict<std::string, std::vector<int64_t>>;
using SlotFacts = std::tuple<Shapes, TextFields, int64_t, bool, Shapes>;

// The slots of each block of a store that would be created so, without allocating it.
std::vector<std::vector<SlotFacts>> plan_store(const Settings& model,
                                               const std::vector<Settings>& layers,
                                               const std::vector<TextFields>& recipe,
                                               bool trainable, bool sharded, bool spare_memory) {
  Decoder decoder;
  decoder.config = read_config(model, layers);
  const Copies copies = copies_for(decoder.config, trainable, sharded, spare_memory);
  std::vector<std::vector<SlotFacts>> blocks;
  for (const Block& block : lay_out_weights(decoder, read_recipe(recipe))) {
    std::vector<SlotFacts>& slots = blocks.emplace_back();
    for (const Slot& slot : block) {
      auto& [shapes, policy, copy_bytes, borrowed, factors] = slots.emplace_back();
      for (const ParameterSpec& part : slot.parts) shapes.insert(part.name, part.shape);
      for (const ParameterSpec& part : slot.factors) factors.insert(part.name, part.shape);
      borrowed = slot.borrowed;
      if (slot.linear == nullptr) continue;
      policy = to_text_fields(fields_of(slot.linear->policy));
      copy_bytes =
          c10::multiply_integers(slot.shape()) * backward_copy_width(slot.linear->policy, copies);
    }
  }
  return blocks;
}

// For each linear layer: its policy, the back end that runs it, and on what units.
c10::Dict<std::string, TextFields> linear_layers(const Store& store) {
  const Decoder& decoder = store->unchecked_decoder();
  const c10::DeviceGuard guard(decoder.engine.device);
  c10::Dict<std::string, TextFields> layers;
  for (const Block& block : store->blocks()) {
    for (const Slot& slot : block) {
      if (slot.linear == nullptr) continue;
      Fields fields = fields_of(slot.linear->policy);
      fields["backend"] = slot.linear->engine.name();
      fields["units"] = describe_units(*slot.linear);
      for (const ParameterSpec& part : slot.parts) {
        layers.insert(slot.linear == &decoder.head ? "lm_head" : part.layer_name(),
                      to_text_fields(fields));
      }
    }
  }
  return layers;
}

Numbers memory(const Store& store) {
  const auto bytes = [](const at::Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); };
  std::map<std::string, int64_t> totals{
      {"packed_bytes", 0}, {"packed_elements", 0}, {"bf16_bytes", 0}, {"learner_copy_bytes", 0}};
  for (const Block& block : store->blocks()) {
    for (const Slot& slot : block) {
      const Linear* linear = slot.linear;
      if (linear != nullptr) totals["learner_copy_bytes"] += linear->learner_bytes();
      if (linear != nullptr && linear->multipliers.defined()) {
        totals["packed_bytes"] += bytes(linear->weight) + bytes(linear->multipliers);
        totals["packed_elements"] += linear->total_rows() * linear->k;
      } else if (!slot.borrowed) {
        totals["bf16_bytes"] += bytes(slot.weight());
      }
    }
  }
  Numbers result;
  for (const auto& [name, total] : totals) result.insert(name, total);
  return result;
}

// A layer's codes, block scales and row multipliers, in the standard layout.
Tensors read_codes(const Store& store, const std::string& layer_name) {
  const auto [linear, first, count] = store->find_linear(layer_name);
  TORCH_CHECK_VALUE(linear.multipliers.defined(), layer_name, " is not quantised by this recipe");
  const OpScope scope(linear.engine.device);
  const Codes codes = unpack_codes(linear);
  return {codes.codes.narrow(0, first, count), codes.block_scales.narrow(0, first, count),
          linear.multipliers.flatten().narrow(0, first, count).clone()};
}

void register_pass_class() {
  torch::class_<ScoringPass>("minite", "ScoringPass")
      .def_static("create",
                  [](Store store, const TokenLists& prompts, const TokenLists& responses,
                     double temperature, bool recompute, bool keep_attention) {
                    const Keep few = keep_attention ? Keep::kAttention : Keep::kInput;
                    return c10::make_intrusive<ScoringPass>(std::move(store), prompts, responses,
                                                            temperature,
                                                            recompute ? few : Keep::kSteps);
                  })
      .def("num_scored", &ScoringPass::num_scored)
      .def("replay", &ScoringPass::replay)
      .def("choices", &ScoringPass::choices)
      .def("scored_choices", &ScoringPass::scored_choices)
      .def("embed", &ScoringPass::embed)
      .def("layer",
           [](const Pass& pass, int64_t index, const at::Tensor& x, const OptionalTensor& addend,
              const Tensors& masters) {
             const Hidden out = pass->layer(index, {x, addend.value_or(at::Tensor())}, masters);
             return Tensors{out.x, out.addend};
           })
      .def("states",
           [](const Pass& pass, const at::Tensor& x, const at::Tensor& addend,
              const Tensors& masters) {
             return pass->states({x, addend}, masters);
           })
      .def("logits",
           [](const Pass& pass, const at::Tensor& x, const at::Tensor& addend) {
             return pass->logits({x, addend});
           })
      .def("head", [](const Pass& pass, const at::Tensor& x, const at::Tensor& addend,
                      const Tensors& masters, bool entropy_gradient) {
        return pass->head({x, addend}, masters, entropy_gradient);
      });
}

void define_store_class() {
  torch::class_<PackedStore>("minite", "PackedStore")
      .def_static("create", &create_store)
      .def_static("plan", &plan_store)
      .def("pack",
           [](const Store& store, int64_t block, const Tensors& parameters,
              const c10::Dict<std::string, at::Tensor>& feedback) {
             store->pack(block, parameters, feedback);
           })
      .def("head", [](const Store& store) { return store->decoder().head.weight; })
      .def("load", &PackedStore::load)
      .def("version", &PackedStore::version)
      .def("linear_layers", [](const Store& store) { return linear_layers(store); })
      .def("memory", [](const Store& store) { return memory(store); })
      .def("read_codes",
           [](const Store& store, const std::string& name) { return read_codes(store, name); })
      .def("set_calibrating", &PackedStore::set_calibrating)
      .def("input_amax",
           [](const Store& store, const std::string& layer_name) {
             return if_defined(store->find_linear(layer_name).linear.input_amax);
           })
      .def("set_input_amax", &PackedStore::set_input_amax)
      .def("set_tracing", [](const Store& store, bool tracing) {
        std::vector<std::tuple<std::string, at::Tensor>> steps;
        for (const auto& step : store->set_tracing(tracing)) steps.emplace_back(step);
        return steps;
      });
}

[[maybe_unused]] const bool kRegistered = [] {
  register_store_class();
  register_pass_class();
  return true;
}();

}  // namespace

void register_store_class() {
  [[maybe_unused]] static const bool done = (define_store_class(), true);
}

}  // namespace minite
