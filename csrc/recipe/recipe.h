// The precision policy, as plain data. Bad input throws std::invalid_argument.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "format/kv.h"

namespace minite {

enum class NumberType : uint8_t { kBf16, kFp8, kNvfp4 };
enum class Outer : uint8_t { kRow, kTensor, kStatic };
enum class BackwardMode : uint8_t { kBf16, kDequantized, kFp8, kNvfp4 };

// How one linear layer computes.
struct LinearPolicy {
  NumberType weights = NumberType::kBf16;
  NumberType activations = NumberType::kBf16;
  Rule rule = Rule::kFp8Exact;
  bool weight_tiles = false;  // 16x16 blocks
  Outer weight_outer = Outer::kTensor;
  Outer activation_outer = Outer::kRow;
  BackwardMode backward = BackwardMode::kBf16;
  std::string backend = "auto";

  bool operator==(const LinearPolicy&) const = default;
};

// Recipe fields by name, spelled as users write them.
using Fields = std::map<std::string, std::string>;

class Recipe {
 public:
  // The first entry holds the recipe's own fields. Each later one holds a "pattern" and the fields
  // that change in the layers it matches; later entries win.
  explicit Recipe(const std::vector<Fields>& entries);

  [[nodiscard]] KvFormat kv_format() const { return kv_format_; }
  [[nodiscard]] const std::string& backend() const { return base_.backend; }
  [[nodiscard]] LinearPolicy policy_for(const std::string& layer_name) const;
  [[nodiscard]] std::vector<std::string> patterns() const;
  // Empty if sampler and learner agree bit for bit under this recipe; otherwise why they may not.
  [[nodiscard]] std::string gap_reason() const;

 private:
  struct Override {
    std::string pattern;
    Fields fields;
  };

  LinearPolicy base_;
  KvFormat kv_format_ = KvFormat::kBf16;
  std::vector<Override> overrides_;
};

// Whether a shell-style pattern matches a run of whole parts of a dotted name: "layers.3" and
// "*_proj" both match "model.layers.3.mlp.up_proj".
bool name_matches(const std::string& pattern, const std::string& name);

// `field` is the name that an error message gives the value.
NumberType parse_number_type(std::string_view field, std::string_view text);
Rule parse_rule(std::string_view field, std::string_view text);
Outer parse_weight_outer(std::string_view field, std::string_view text);
bool parse_tiles(std::string_view field, std::string_view text);
KvFormat parse_kv_format(std::string_view field, std::string_view text);

// Every field of a policy, as users write it.
Fields fields_of(const LinearPolicy& policy);

}  // namespace minite
