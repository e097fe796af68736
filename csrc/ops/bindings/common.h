// What the operator bindings share.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "recipe/recipe.h"

namespace minite {

using OptionalTensor = std::optional<at::Tensor>;
using TextFields = c10::Dict<std::string, std::string>;

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// See Recipe's constructor.
inline Recipe read_recipe(const std::vector<TextFields>& entries) {
  std::vector<Fields> plain;
  for (const TextFields& entry : entries) {
    Fields& fields = plain.emplace_back();
    for (const auto& field : entry) fields[field.key()] = field.value();
  }
  return Recipe(plain);
}

inline LinearPolicy read_policy(const TextFields& fields) {
  return read_recipe({fields}).policy_for("");
}

inline TextFields to_text_fields(const Fields& fields) {
  TextFields text;
  for (const auto& [name, value] : fields) text.insert(name, value);
  return text;
}

}  // namespace minite
