#include "model/store.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace minite {
namespace {

void pack_slot(const Slot& slot, std::span<const at::Tensor> parts,
               const at::Tensor& feedback = {}) {
  if (slot.borrowed) return;
  if (slot.linear != nullptr) {
    pack_linear(*slot.linear, parts, {}, feedback);
  } else {
    stack_rows(*slot.tensor, parts);
    if (slot.offset) slot.tensor->add_(1);
  }
}

// A slot's parts, each with its adapter added, as one.
at::Tensor merged_weight(const Slot& slot, std::span<const at::Tensor> parts,
                         std::span<const at::Tensor> factors) {
  at::Tensor merged = allocate(slot.shape(), at::kBFloat16, parts.front().device());
  const std::vector<Adapter> adapters = slot.adapters(factors);
  int64_t row = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    merge_adapter(merged.narrow(0, row, parts[i].size(0)), parts[i], adapters[i]);
    row += parts[i].size(0);
  }
  return merged;
}

void write_codes(const Checker& check, const Linear& linear, const std::vector<at::Tensor>& ready) {
  const int64_t rows = linear.total_rows();
  pack_codes(linear, checked_codes(check, linear, {ready.at(0), ready.at(1)}));
  linear.multipliers.view(-1).copy_(check.input("multipliers", ready.at(2), at::kFloat, {rows}));
}

}  // namespace

PackedStore::PackedStore(const DecoderConfig& config, const Recipe& recipe, Copies copies,
                         bool spare_memory)
    : copies_(copies), spare_memory_(spare_memory) {
  const c10::InferenceMode ordinary_tensors(false);  // later syncs write to them
  const c10::Device device = config.layers.at(0).rope.device();
  const OpScope scope(device);
  decoder_.config = config;
  decoder_.config.attention.kv_format = recipe.kv_format();
  for (LayerConfig& layer : decoder_.config.layers) {
    layer.rope = Checker("the packed store", device)
                     .input("rope", layer.rope, at::kFloat,
                            {config.max_positions, config.attention.head_dim});
  }
  blocks_ = lay_out_weights(decoder_, recipe);
  allocate_weights(decoder_, blocks_, recipe, copies, device);
  packed_.resize(blocks_.size());
  for (const LayerConfig& layer : config.layers) {
    const std::string refusal =
        decoder_.engine.kernels->attention.refusal(decoder_.config.attention_of(layer));
    TORCH_CHECK_VALUE(refusal.empty(), "the ", decoder_.engine.name(),
                      " back end cannot run this model's attention: ", refusal);
  }
  for (const Block& block : blocks_) {
    for (const Slot& slot : block) {
      if (slot.linear != nullptr && slot.linear->input_amax.defined()) {
        uncalibrated_.insert(slot.linear);
      }
    }
  }
}

const Decoder& PackedStore::decoder() const {
  TORCH_CHECK(std::ranges::count(packed_, false) == 0,
              "the model's weights were never packed: call minite.sync(model)");
  TORCH_CHECK_VALUE(uncalibrated_.empty(),
                    "activation_outer=static needs scales: call model.calibrate(sequences) first");
  return decoder_;
}

void PackedStore::check(int64_t block, std::span<const at::Tensor> parameters) const {
  TORCH_CHECK_VALUE(block >= 0 && block < std::ssize(blocks_), "the model has no block ", block);
  size_t count = 0;
  for (const Slot& slot : blocks_[block]) count += slot.parts.size() + slot.factors.size();
  TORCH_CHECK_VALUE(parameters.size() == count, "block ", block, " takes ", count,
                    " parameters, got ", parameters.size());
  const Checker check("the model", decoder_.engine.device);
  auto given = parameters.begin();
  for (const Slot& slot : blocks_[block]) {
    for (const ParameterSpec& part : slot.parts) {
      const at::Tensor& tensor = *given++;
      check.form(part.name, tensor, tensor.is_floating_point() ? tensor.scalar_type() : at::kFloat,
                 part.shape);
    }
    for (const auto& [name, shape] : slot.factors) check.form(name, *given++, at::kFloat, shape);
  }
}

void PackedStore::pack(int64_t block, std::span<const at::Tensor> parameters,
                       const c10::Dict<std::string, at::Tensor>& feedback) {
  check(block, parameters);
  const OpScope scope(decoder_.engine.device);
  ++version_;
  for (const Slot& slot : blocks_[block]) {
    std::span<const at::Tensor> parts = parameters.first(slot.parts.size());
    const auto factors = parameters.subspan(parts.size(), slot.factors.size());
    parameters = parameters.subspan(parts.size() + factors.size());
    const at::Tensor merged = factors.empty() ? at::Tensor() : merged_weight(slot, parts, factors);
    if (merged.defined()) parts = {&merged, 1};
    const auto table = feedback.find(slot.parts.front().name);
    pack_slot(slot, parts, table != feedback.end() ? table->value() : at::Tensor());
  }
  packed_[block] = true;
}

void PackedStore::load(int64_t block, const c10::Dict<std::string, at::Tensor>& plain,
                       const c10::Dict<std::string, std::vector<at::Tensor>>& ready) {
  TORCH_CHECK_VALUE(copies_ == Copies::kNone || copies_ == Copies::kFromMasters,
                    "a model with backward copies must be packed from its masters");
  const OpScope scope(decoder_.engine.device);
  ++version_;
  for (const Slot& slot : blocks_.at(block)) {
    const std::string& name = slot.parts.front().name;
    const Checker check(name, decoder_.engine.device);
    if (slot.linear != nullptr && slot.linear->multipliers.defined()) {
      write_codes(check, *slot.linear, ready.at(name));
    } else if (!slot.borrowed) {
      std::vector<at::Tensor> parts;
      parts.reserve(slot.parts.size());
      for (const ParameterSpec& part : slot.parts) {
        parts.push_back(check.input(part.name, plain.at(part.name), at::kBFloat16, part.shape));
      }
      pack_slot(slot, parts);
    }
  }
  packed_[block] = true;
}

void PackedStore::set_calibrating(bool calibrating) {
  ++version_;
  uncalibrated_.clear();
  for (const Block& block : blocks_) {
    for (const Slot& slot : block) {
      if (slot.linear == nullptr || !slot.linear->input_amax.defined()) continue;
      slot.linear->calibrating = calibrating;
      if (calibrating) {
        slot.linear->input_amax.zero_();
      } else if (slot.linear->input_amax.eq(0).item<bool>()) {
        uncalibrated_.insert(slot.linear);
      }
    }
  }
}

void PackedStore::set_input_amax(const std::string& layer_name, double amax) {
  const Linear& linear = find_linear(layer_name).linear;
  TORCH_CHECK_VALUE(linear.input_amax.defined(), layer_name, " has no static activation scale");
  TORCH_CHECK_VALUE(amax >= 0 && amax <= kFloatMax, layer_name,
                    ": the input's amax must be finite and not negative, got ", amax);
  ++version_;
  linear.input_amax.fill_(amax);
  uncalibrated_.erase(&linear);
}

Trace PackedStore::set_tracing(bool tracing) {
  decoder_.trace = tracing ? &trace_ : nullptr;
  return std::exchange(trace_, {});
}

PackedStore::LinearRows PackedStore::find_linear(const std::string& layer_name) const {
  for (const Block& block : blocks_) {
    for (const Slot& slot : block) {
      if (slot.linear == nullptr) continue;
      int64_t first = 0;
      for (const ParameterSpec& part : slot.parts) {
        const int64_t count = part.shape[0] * (part.shape.size() == 3 ? part.shape[1] : 1);
        if (part.layer_name() == layer_name) return {*slot.linear, first, count};
        first += count;
      }
    }
  }
  TORCH_CHECK_VALUE(false, "the model has no linear layer '", layer_name,
                    "'. Layers have names like model.layers.0.mlp.down_proj");
}

}  // namespace minite
