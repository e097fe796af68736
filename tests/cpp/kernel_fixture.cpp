#include "kernel_fixture.h"

namespace minite::testing {
namespace {

template <typename T, typename Agree>
::testing::AssertionResult compare(const std::vector<T>& actual, const std::vector<T>& expected,
                                   Agree agree) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  size_t differing = 0;
  size_t first = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!agree(to_float(actual[i]), to_float(expected[i])) && differing++ == 0) first = i;
  }
  if (differing == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << differing << " of " << actual.size() << " differ; at " << first << ": "
         << to_float(actual[first]) << ", not " << to_float(expected[first]);
}

bool identical(float a, float b) {
  return float_bits(a) == float_bits(b) || (std::isnan(a) && std::isnan(b));
}

}  // namespace

Values gaussian(int64_t count, int seed, float deviation) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  Values values(count);
  for (Bf16& value : values) value = to_bf16(normal(random));
  return values;
}

Values awkward(int64_t rows, int64_t k, int seed) {
  std::mt19937 random(seed);
  Values values = gaussian(rows * k, seed);
  for (int64_t first = 0; first < rows * k; first += kBlockSize) {
    const int64_t kind = first / k % 8;
    const int exponent = kind == 1   ? -static_cast<int>(random() % 24)
                         : kind == 2 ? -130
                         : kind == 3 ? 40
                                     : 0;
    const bool zero = kind == 4 || random() % 16 == 0;
    for (Bf16& value : std::span(values).subspan(first, kBlockSize)) {
      float changed = std::ldexp(to_float(value), exponent);
      if (kind == 5) changed = std::clamp(std::round(changed * 12) / 4, -6.0F, 6.0F);
      if (kind == 6 && random() % 64 == 0) changed *= 1000;
      value = to_bf16(zero ? changed * 0.0F : changed);
    }
  }
  return values;
}

std::vector<float> rope_table(int positions, int dim) {
  std::vector<float> table;
  for (int position = 0; position < positions; ++position) {
    for (int i = 0; i < dim; ++i) {
      const double angle = position * std::pow(1e4, -2.0 * (i % (dim / 2)) / dim);
      table.push_back(static_cast<float>(i < dim / 2 ? std::cos(angle) : std::sin(angle)));
    }
  }
  return table;
}

::testing::AssertionResult same_bits(const Values& actual, const Values& expected) {
  return compare(actual, expected, identical);
}

::testing::AssertionResult same_bits(const std::vector<float>& actual,
                                     const std::vector<float>& expected) {
  return compare(actual, expected, identical);
}

::testing::AssertionResult close(const Values& actual, const Values& expected, float slack) {
  return compare(actual, expected, [&](float a, float b) {
    return identical(a, b) || std::abs(a - b) <= std::abs(b) * 0x1p-7F + slack;
  });
}

::testing::AssertionResult close(const std::vector<float>& actual,
                                 const std::vector<float>& expected, float tolerance) {
  return compare(actual, expected, [&](float a, float b) {
    return identical(a, b) || std::abs(a - b) <= tolerance * std::max(1.0F, std::abs(b));
  });
}

}  // namespace minite::testing
