// The packed store and the scoring pass as torch classes.
#include <torch/custom_class.h>

#include "model/scoring.h"
#include "ops/binding.h"

namespace minite {
namespace {

using Store = c10::intrusive_ptr<PackedStore>;
using Pass = c10::intrusive_ptr<ScoringPass>;
using Tensors = std::vector<at::Tensor>;
using Numbers = c10::Dict<std::string, int64_t>;

Store create_store(const Numbers& sizes, const std::vector<int64_t>& sparse_layers, double epsilon,
                   const std::vector<TextFields>& recipe, const at::Tensor& rope, bool trainable,
                   bool sharded, bool roomy) {
  const auto size = [&](const char* name) {
    const int64_t value = sizes.at(name);
    TORCH_CHECK_VALUE(value > 0 && value <= INT32_MAX, name, " must be positive, got ", value);
    return static_cast<int>(value);
  };
  const auto flag = [&](const char* name) { return sizes.at(name) != 0; };
  const DecoderConfig config{
      .vocab = size("vocab_size"),
      .hidden = size("hidden_size"),
      .intermediate = size("intermediate_size"),
      .layers = size("num_layers"),
      .max_positions = size("max_positions"),
      .attention = {size("num_heads"), size("num_kv_heads"), size("head_dim")},
      .epsilon = static_cast<float>(epsilon),
      .qk_norm = flag("qk_norm"),
      .qkv_bias = flag("qkv_bias"),
      .out_bias = flag("out_bias"),
      .mlp_bias = flag("mlp_bias"),
      .tied = flag("tied"),
      .sparse_layers = sparse_layers,
      .router = {sizes.at("num_experts"), sizes.at("top_k"), flag("normalize_top_k")},
      .expert_intermediate = sizes.at("expert_size")};
  const Copies cached = roomy ? Copies::kAll : Copies::kNeeded;
  const Copies copies = !trainable ? Copies::kNone : sharded ? Copies::kFromMasters : cached;
  return c10::make_intrusive<PackedStore>(config, read_recipe(recipe), rope, copies, roomy);
}

// Each block's parameters in the order that `pack` takes them, with their shapes.
std::vector<c10::Dict<std::string, std::vector<int64_t>>> parameter_shapes(const Store& store) {
  std::vector<c10::Dict<std::string, std::vector<int64_t>>> blocks;
  for (const Block& block : store->blocks()) {
    auto& shapes = blocks.emplace_back();
    for (const Slot& slot : block) {
      for (const ParameterSpec& part : slot.parts) shapes.insert(part.name, part.shape);
    }
  }
  return blocks;
}

// For each slot of a block: its parameters, and its policy if it is a linear layer. A slot that
// another one fills has neither.
std::vector<std::tuple<std::vector<std::string>, TextFields>> slots(const Store& store,
                                                                    int64_t block) {
  std::vector<std::tuple<std::vector<std::string>, TextFields>> found;
  for (const Slot& slot : store->blocks().at(block)) {
    auto& [names, policy] = found.emplace_back();
    if (slot.borrowed) continue;
    for (const ParameterSpec& part : slot.parts) names.push_back(part.name);
    if (slot.linear != nullptr) policy = to_text_fields(fields_of(slot.linear->policy));
  }
  return found;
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
                     double temperature, bool recompute) {
                    return c10::make_intrusive<ScoringPass>(std::move(store), prompts, responses,
                                                            temperature, recompute);
                  })
      .def("num_scored", &ScoringPass::num_scored)
      .def("scored_rows", &ScoringPass::scored_rows)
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
      .def("logits",
           [](const Pass& pass, const at::Tensor& x, const at::Tensor& addend) {
             return pass->logits({x, addend});
           })
      .def("head", [](const Pass& pass, const at::Tensor& x, const at::Tensor& addend,
                      const Tensors& masters) {
        const auto [log_probs, entropy] = pass->head({x, addend}, masters);
        return Tensors{log_probs, entropy};
      });
}

void define_store_class() {
  torch::class_<PackedStore>("minite", "PackedStore")
      .def_static("create", &create_store)
      .def("parameter_shapes", [](const Store& store) { return parameter_shapes(store); })
      .def("pack", [](const Store& store, int64_t block,
                      const Tensors& parameters) { store->pack(block, parameters); })
      .def("load", &PackedStore::load)
      .def("slots", [](const Store& store, int64_t block) { return slots(store, block); })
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
