// What the kernel tests share: seeded inputs, comparisons, and a fixture that runs a test once for
// each instruction set.
#pragma once

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/scratch.h"

namespace minite::testing {

inline constexpr Bf16 kNan{0x7FC0};
inline constexpr Bf16 kInfinity{0x7F80};
inline constexpr Rule kRules[] = {Rule::kMax, Rule::kFourOverSix, Rule::kFp8Exact};

using Values = std::vector<Bf16>;

Values gaussian(int64_t count, int seed, float deviation = 1);

// Rows that meet the format's edges: outliers, tiny and zero blocks, ties, -0 and extreme sizes.
Values awkward(int64_t rows, int64_t k, int seed);

template <typename T>
std::vector<T> slice(const std::vector<T>& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

// [positions, dim]: cosines, then sines.
std::vector<float> rope_table(int positions, int dim);

// Memory as a kernel may find it: aligned, and full of NaN.
class Workspace {
 public:
  explicit Workspace(int64_t bytes) : bytes_(bytes) { std::fill_n(bytes_.at(), bytes, 0xFF); }
  [[nodiscard]] void* data() const { return bytes_.at(); }

 private:
  cpu::Scratch<uint8_t> bytes_;
};

::testing::AssertionResult same_bits(const Values& actual, const Values& expected);
::testing::AssertionResult same_bits(const std::vector<float>& actual,
                                     const std::vector<float>& expected);

// Within one BF16 step of each other, plus `slack` for sums that cancel.
::testing::AssertionResult close(const Values& actual, const Values& expected, float slack = 0);
// Within tolerance * max(1, |expected|).
::testing::AssertionResult close(const std::vector<float>& actual,
                                 const std::vector<float>& expected, float tolerance);

template <typename Run>
auto with_threads(int threads, Run run) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(threads);
  auto result = run();
  omp_set_num_threads(before);
  return result;
}

class KernelTest : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  void SetUp() override {
    if (!GetParam().supported) GTEST_SKIP() << "this processor lacks " << GetParam().name;
    omp_set_num_threads(1);
  }

  static const Backend& tuned() { return GetParam().backend(); }
  static const Backend& reference() { return reference_backend(); }

  // run(backend) on the instruction set under test, checked to give the bits of the portable path
  // and of three threads.
  template <typename Run>
  static auto run_everywhere(Run run) {
    auto result = run(tuned());
    EXPECT_TRUE(same_bits(result, run(cpu::select_isa("portable").backend()))) << "portable";
    EXPECT_TRUE(same_bits(result, with_threads(3, [&] { return run(tuned()); }))) << "3 threads";
    return result;
  }
};

#define MINITE_FOR_EACH_ISA(Suite)                                                         \
  class Suite : public KernelTest {};                                                      \
  INSTANTIATE_TEST_SUITE_P(                                                                \
      Cpu, Suite,                                                                          \
      ::testing::ValuesIn(cpu::instruction_sets().begin(), cpu::instruction_sets().end()), \
      [](const auto& test) { return std::string(test.param.name); })

}  // namespace minite::testing
