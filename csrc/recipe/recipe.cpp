#include "recipe/recipe.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace minite {
namespace {

// Each list is in the order of its enumerators.
template <size_t kCount>
using Names = std::array<std::string_view, kCount>;
constexpr Names<3> kNumberTypes{"bf16", "fp8", "nvfp4"};
constexpr Names<3> kRules{"max", "four_over_six", "fp8_exact"};
constexpr Names<2> kBlocks{"1d", "2d"};
constexpr Names<3> kOuters{"row", "tensor", "static"};
constexpr Names<4> kBackwardModes{"bf16", "dequantized", "fp8", "nvfp4"};

template <typename Value, size_t kCount>
Value parse(std::string_view field, std::string_view text, const Names<kCount>& names) {
  const auto found = std::ranges::find(names, text);
  if (found != names.end()) return static_cast<Value>(found - names.begin());
  std::string message = std::string(field) + " must be one of ";
  for (const std::string_view name : names) message.append(name).append(", ");
  throw std::invalid_argument(message.append("got '").append(text).append("'"));
}

template <typename Value, size_t kCount>
std::string spell(Value value, const Names<kCount>& names) {
  return std::string(names[static_cast<size_t>(value)]);
}

void set_field(LinearPolicy& policy, const std::string& field, const std::string& text) {
  if (field == "weights") {
    policy.weights = parse_number_type(field, text);
  } else if (field == "activations") {
    policy.activations = parse_number_type(field, text);
  } else if (field == "rule") {
    policy.rule = parse_rule(field, text);
  } else if (field == "weight_block") {
    policy.weight_tiles = parse_tiles(field, text);
  } else if (field == "weight_outer") {
    policy.weight_outer = parse_weight_outer(field, text);
  } else if (field == "activation_outer") {
    policy.activation_outer = parse<Outer>(field, text, kOuters);
  } else if (field == "backward") {
    policy.backward = parse<BackwardMode>(field, text, kBackwardModes);
  } else if (field == "backend") {
    policy.backend = text;
  } else {
    throw std::invalid_argument("'" + field + "' is not a field of a linear layer");
  }
}

void set_fields(LinearPolicy& policy, const Fields& fields) {
  for (const auto& [field, text] : fields) set_field(policy, field, text);
  if (policy.weights != NumberType::kNvfp4) {
    if (!fields.contains("activations")) policy.activations = policy.weights;
    if (policy.activations != policy.weights) {
      const std::string type = spell(policy.weights, kNumberTypes);
      throw std::invalid_argument("weights=" + type + " needs activations=" + type +
                                  ", got activations=" + spell(policy.activations, kNumberTypes));
    }
  }
  if (policy.weight_tiles && policy.weight_outer == Outer::kRow) {
    throw std::invalid_argument("weight_block=2d needs weight_outer=tensor, got row");
  }
  if (policy.backend == "vendor" && policy.weights != NumberType::kBf16) {
    throw std::invalid_argument("backend=vendor runs BF16 only: use it with the bf16 recipe");
  }
}

std::string gap_reason_of(const LinearPolicy& policy) {
  if (policy.backend == "vendor") return "torch's GEMMs and attention change bits with the batch";
  if (policy.activations != NumberType::kBf16 && policy.activation_outer == Outer::kTensor) {
    return "one activation scale covers the batch, so a token's codes depend on the other tokens";
  }
  return {};
}

}  // namespace

Recipe::Recipe(const std::vector<Fields>& entries) {
  if (entries.empty()) return;
  Fields own = entries.front();
  if (const auto cache = own.extract("kv_cache")) {
    kv_format_ = parse_kv_format(cache.key(), cache.mapped());
  }
  set_fields(base_, own);
  for (size_t i = 1; i < entries.size(); ++i) {
    Fields fields = entries[i];
    const auto pattern = fields.extract("pattern");
    if (!pattern || pattern.mapped().empty()) {
      throw std::invalid_argument("an override needs a pattern of layer names");
    }
    LinearPolicy trial = base_;
    set_fields(trial, fields);
    overrides_.push_back({pattern.mapped(), std::move(fields)});
  }
}

LinearPolicy Recipe::policy_for(const std::string& layer_name) const {
  LinearPolicy policy = base_;
  for (const Override& change : overrides_) {
    if (name_matches(change.pattern, layer_name)) set_fields(policy, change.fields);
  }
  if (policy.weights == NumberType::kFp8) {  // it has no blocks, and a scale for each row
    policy.weight_tiles = false;
    policy.weight_outer = Outer::kRow;
  }
  return policy;
}

std::vector<std::string> Recipe::patterns() const {
  std::vector<std::string> patterns;
  patterns.reserve(overrides_.size());
  for (const Override& change : overrides_) patterns.push_back(change.pattern);
  return patterns;
}

std::string Recipe::gap_reason() const {
  // Overrides can stack on one layer, so one may quantise what another scales by the batch.
  LinearPolicy worst = base_;
  for (const Override& change : overrides_) {
    LinearPolicy policy = base_;
    set_fields(policy, change.fields);
    if (policy.backend == "vendor") worst.backend = policy.backend;
    if (policy.activations != NumberType::kBf16) worst.activations = policy.activations;
    if (policy.activation_outer == Outer::kTensor) worst.activation_outer = Outer::kTensor;
  }
  return gap_reason_of(worst);
}

bool name_matches(const std::string& pattern, const std::string& name) {
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + name + ".").c_str(), 0) == 0;
}

NumberType parse_number_type(std::string_view field, std::string_view text) {
  return parse<NumberType>(field, text, kNumberTypes);
}

Rule parse_rule(std::string_view field, std::string_view text) {
  return parse<Rule>(field, text, kRules);
}

Outer parse_weight_outer(std::string_view field, std::string_view text) {
  // Each expert counts as a tensor, so the last two are one policy.
  return parse<int>(field, text, Names<3>{"row", "tensor", "expert"}) == 0 ? Outer::kRow
                                                                           : Outer::kTensor;
}

bool parse_tiles(std::string_view field, std::string_view text) {
  return parse<bool>(field, text, kBlocks);
}

KvFormat parse_kv_format(std::string_view field, std::string_view text) {
  return parse<KvFormat>(field, text, kNumberTypes);
}

Fields fields_of(const LinearPolicy& policy) {
  return {{"weights", spell(policy.weights, kNumberTypes)},
          {"activations", spell(policy.activations, kNumberTypes)},
          {"rule", spell(policy.rule, kRules)},
          {"weight_block", spell(policy.weight_tiles, kBlocks)},
          {"weight_outer", spell(policy.weight_outer, kOuters)},
          {"activation_outer", spell(policy.activation_outer, kOuters)},
          {"backward", spell(policy.backward, kBackwardModes)},
          {"backend", policy.backend}};
}

}  // namespace minite
