// Quantising, the row-wise steps and the GEMMs.
#include <cstring>

#include "kernel_fixture.h"

namespace minite::testing {
namespace {

MINITE_FOR_EACH_ISA(Quantize);
MINITE_FOR_EACH_ISA(Prepare);
MINITE_FOR_EACH_ISA(Gemm);

constexpr LinearFormat kW4A4{NumberFormat::kNvfp4, NumberFormat::kNvfp4, Rule::kFp8Exact};
constexpr LinearFormat kW4A8{NumberFormat::kNvfp4, NumberFormat::kFp8, Rule::kMax};
constexpr LinearFormat kW4A16{NumberFormat::kNvfp4, NumberFormat::kBf16, Rule::kMax};
constexpr LinearFormat kBf16{};
constexpr LinearFormat kQuantizedFormats[] = {
    kW4A4,
    {NumberFormat::kNvfp4, NumberFormat::kNvfp4, Rule::kMax},
    {NumberFormat::kNvfp4, NumberFormat::kNvfp4, Rule::kFourOverSix},
    kW4A8,
    {NumberFormat::kFp8, NumberFormat::kFp8},
    kW4A16};

struct Shape {
  int64_t rows;
  int64_t n;
  int64_t k;
};

// Partial strips, groups and panels, and depths that are odd multiples of 16.
constexpr Shape kShapes[] = {{1, 1, 16}, {3, 130, 48}, {7, 33, 304}, {53, 70, 80}, {2, 64, 576}};

struct Quantized {
  std::vector<float> amax;
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
};

Quantized quantize(const Backend& backend, Matrix x, Rule rule, bool per_row, bool tiles) {
  Quantized out{std::vector<float>(per_row ? x.rows : 1), std::vector<uint8_t>(x.rows * x.k / 2),
                std::vector<uint8_t>(x.rows * x.k / kBlockSize)};
  backend.format.amax(x, per_row, out.amax.data(), nullptr);
  backend.format.quantize(
      {x, rule, tiles, per_row, out.amax.data(), out.codes.data(), out.scales.data()}, nullptr);
  return out;
}

// The weights of `count` layers of one shape, with block scales over the whole range.
class Weights {
 public:
  Weights(const Backend& backend, LinearFormat format, int64_t n, int64_t k, int count = 1)
      : stride(backend.gemm.weight_bytes(format, n, k)), bytes_(count * stride) {
    for (int i = 0; i < count; ++i) {
      if (format.weights == NumberFormat::kBf16) {
        std::memcpy(at(i), gaussian(n * k, 1 + i).data(), stride);
        continue;
      }
      if (format.weights == NumberFormat::kFp8) {
        pack_fp8(backend, format, {n, k, awkward(n, k, 1 + i).data()}, at(i));
        continue;
      }
      Quantized q =
          quantize(backend, {n, k, awkward(n, k, 1 + i).data()}, format.rule, true, false);
      backend.gemm.pack_weight({format, n, k, q.codes.data(), q.scales.data(), at(i)}, nullptr);
      for (const float amax : q.amax) multipliers_.push_back(outer_multiplier(format.rule, amax));
    }
  }

  [[nodiscard]] void* at(int index) const {
    return static_cast<uint8_t*>(bytes_.data()) + index * stride;
  }

  [[nodiscard]] const float* multipliers(int64_t first = 0) const {
    return multipliers_.empty() ? nullptr : &multipliers_[first];
  }

  const int64_t stride;

 private:
  void pack_fp8(const Backend& backend, LinearFormat format, Matrix x, void* packed) {
    std::vector<float> amax(x.rows);
    std::vector<uint8_t> codes(x.rows * x.k);
    backend.format.amax(x, true, amax.data(), nullptr);
    backend.format.quantize_fp8(x, amax.data(), codes.data(), nullptr);
    backend.gemm.pack_weight({format, x.rows, x.k, codes.data(), nullptr, packed}, nullptr);
    for (const float largest : amax) multipliers_.push_back(largest / kE4M3Max);
  }

  Workspace bytes_;
  std::vector<float> multipliers_;
};

class Activations {
 public:
  Activations(const Backend& backend, LinearFormat format, int64_t k, const Values& x,
              const float* amax = nullptr)
      : multipliers_(x.size() / k),
        bytes_(backend.gemm.operand_bytes(format, std::ssize(multipliers_), k)) {
    PrepareArgs prepare;
    prepare.rows = std::ssize(multipliers_);
    prepare.k = k;
    prepare.x = x.data();
    prepare.format = format;
    prepare.amax = amax;
    operand.data = bytes_.data();
    if (format.activations == NumberFormat::kBf16) {
      prepare.values = static_cast<Bf16*>(operand.data);
    } else {
      operand.multipliers = multipliers_.data();
      prepare.operand = operand;
    }
    backend.gemm.prepare(prepare, nullptr);
  }

  Operand operand;

 private:
  std::vector<float> multipliers_;
  Workspace bytes_;
};

// A layer with a bias.
Values linear(const Backend& backend, LinearFormat format, Shape shape, const Values& x,
              const float* amax = nullptr) {
  const auto [rows, n, k] = shape;
  const Weights weights(backend, format, n, k);
  const Activations input(backend, format, k, x, amax);
  const Values bias = gaussian(n, 2, 0.01F);
  Values out(rows * n, kNan);
  backend.gemm.gemm({format, rows, n, k, input.operand, weights.at(0), weights.multipliers(),
                     bias.data(), out.data()},
                    nullptr);
  return out;
}

TEST_P(Quantize, gives_the_reference_bytes) {
  for (const int64_t k : {16, 304}) {
    const Values values = awkward(32, k, 3);
    const Values plain = gaussian(32 * k, 4);
    std::vector<float> wide;
    for (const Bf16 value : plain) wide.push_back(to_float(value) * 1.2345F);
    for (const Matrix x : {Matrix{32, k, values.data()}, Matrix{32, k, nullptr, wide.data()}}) {
      for (const Rule rule : kRules) {
        for (const auto& [per_row, tiles] :
             {std::pair{true, false}, {false, false}, {false, true}}) {
          const auto run = [&, per_row = per_row, tiles = tiles](const Backend& backend) {
            return quantize(backend, x, rule, per_row, tiles);
          };
          const Quantized expected = run(reference());
          const Quantized actual = with_threads(3, [&] { return run(tuned()); });
          EXPECT_EQ(actual.amax, expected.amax);
          EXPECT_EQ(actual.scales, expected.scales);
          EXPECT_EQ(actual.codes, expected.codes);
        }
      }
    }
  }
}

TEST_P(Quantize, amax_keeps_nan) {
  Values values = gaussian(3 * 48, 5);
  values[70] = kNan;
  float amax[3];
  tuned().format.amax({3, 48, values.data()}, true, amax, nullptr);
  EXPECT_TRUE(std::isfinite(amax[0]) && std::isnan(amax[1]) && std::isfinite(amax[2]));
  tuned().format.amax({3, 48, values.data()}, false, amax, nullptr);
  EXPECT_TRUE(std::isnan(amax[0]));
}

TEST_P(Prepare, norm_and_swiglu_match_the_reference) {
  for (const RowOp op : {RowOp::kNorm, RowOp::kSwiGlu}) {
    for (const int64_t k : {16, 1040}) {
      constexpr int64_t kRows = 19;
      Values x = gaussian(kRows * 2 * k, 6, 8);
      x[0] = to_bf16(-1e30F);
      const Values addend = gaussian(kRows * k, 7);
      const Values gain = gaussian(k, 8);
      const auto run = [&](const Backend& backend) {
        Values out = x;  // the sums in place, then the values
        PrepareArgs args;
        args.op = op;
        args.rows = kRows;
        args.k = k;
        args.x = op == RowOp::kNorm ? out.data() : x.data();
        args.values = out.data() + kRows * k;
        if (op == RowOp::kNorm) {
          out[0] = Bf16{0};
          args.addend = addend.data();
          args.sum = out.data();
          args.gain = gain.data();
          args.epsilon = 1e-6F;
        }
        backend.gemm.prepare(args, nullptr);
        return out;
      };
      EXPECT_TRUE(close(run_everywhere(run), run(reference()))) << "k " << k;
    }
  }
}

TEST_P(Gemm, packing_round_trips) {
  const Values weight = awkward(130, 48, 9);
  Quantized q = quantize(tuned(), {130, 48, weight.data()}, Rule::kMax, true, false);
  Quantized back{{}, std::vector<uint8_t>(q.codes.size()), std::vector<uint8_t>(q.scales.size())};
  const GemmBackend& gemm = tuned().gemm;
  const Workspace packed(gemm.weight_bytes(kW4A4, 130, 48));
  gemm.pack_weight({kW4A4, 130, 48, q.codes.data(), q.scales.data(), packed.data()}, nullptr);
  gemm.unpack_weight({kW4A4, 130, 48, back.codes.data(), back.scales.data(), packed.data()},
                     nullptr);
  EXPECT_EQ(back.codes, q.codes);
  EXPECT_EQ(back.scales, q.scales);
}

TEST_P(Gemm, packed_weights_give_the_reference_bits) {
  for (const LinearFormat format : kQuantizedFormats) {
    for (const Shape shape : kShapes) {
      const Values x = awkward(shape.rows, shape.k, 10);
      const Values actual = with_threads(3, [&] { return linear(tuned(), format, shape, x); });
      EXPECT_TRUE(same_bits(actual, linear(reference(), format, shape, x)))
          << "activations " << static_cast<int>(format.activations) << ", n " << shape.n;
    }
  }
}

TEST_P(Gemm, a_given_amax_saturates_as_in_the_reference) {
  constexpr Shape kShape{9, 20, 64};
  const Values x = awkward(kShape.rows, kShape.k, 11);
  const float amax = 1.5F;
  for (const LinearFormat format : kQuantizedFormats) {
    EXPECT_TRUE(same_bits(linear(tuned(), format, kShape, x, &amax),
                          linear(reference(), format, kShape, x, &amax)));
  }
}

TEST_P(Gemm, bf16_matches_the_reference) {
  for (const Shape shape : kShapes) {
    const Values x = gaussian(shape.rows * shape.k, 12);
    const auto run = [&](const Backend& backend) { return linear(backend, kBf16, shape, x); };
    EXPECT_TRUE(close(run_everywhere(run), run(reference()), 1e-4F)) << "n " << shape.n;
  }
}

TEST_P(Gemm, a_row_has_the_same_bits_in_any_batch) {
  constexpr Shape kShape{51, 18, 2064};  // two panels in every kernel
  const Values x = awkward(kShape.rows, kShape.k, 13);
  for (const LinearFormat format : {kBf16, kW4A4, kW4A8, kW4A16}) {
    const Values whole = linear(tuned(), format, kShape, x);
    for (const auto& [first, rows] : {std::pair{50, 1}, {1, 2}, {26, 3}, {44, 7}}) {
      const Values part = linear(tuned(), format, {rows, kShape.n, kShape.k},
                                 slice(x, first * kShape.k, rows * kShape.k));
      EXPECT_TRUE(same_bits(part, slice(whole, first * kShape.n, rows * kShape.n))) << rows;
    }
  }
}

TEST_P(Gemm, a_non_finite_row_spoils_only_itself) {
  constexpr Shape kShape{3, 20, 48};
  const float amax = 4;
  for (const LinearFormat format : {kBf16, kW4A4, kW4A8, kW4A16}) {
    for (const Bf16 fault : {kNan, kInfinity}) {
      for (const float* given : {static_cast<const float*>(nullptr), &amax}) {
        Values x = gaussian(kShape.rows * kShape.k, 14);
        x[kShape.k + 5] = fault;
        const Values out = linear(tuned(), format, kShape, x, given);
        for (int64_t i = 0; i < std::ssize(out); ++i)
          ASSERT_EQ(std::isfinite(to_float(out[i])), i / kShape.n != 1) << i;
      }
    }
  }
}

TEST_P(Gemm, a_grouped_row_has_the_bits_of_its_expert_alone) {
  constexpr int64_t kN = 20;
  constexpr int64_t kK = 48;
  constexpr int64_t kRows = 110;
  const Values x = awkward(kRows, kK, 15);
  std::vector<int32_t> sources(kRows);
  for (int32_t row = 0; row < kRows; ++row) sources[row] = row * 7 % 53;
  // Experts without rows, one with all, and enough panels for each thread to take its own.
  const std::vector<int32_t> spread{0, 0, 1, 3, 4, 5, 6, 8, 9, 10, 11, 11, 60, 61, 62, 110, 110};
  for (const std::vector<int32_t>& offsets : {spread, {0, 0, 110, 110}}) {
    const int experts = static_cast<int>(offsets.size()) - 1;
    for (const LinearFormat format : {kBf16, kW4A4, kW4A8, kW4A16}) {
      for (const int64_t tokens : {0, 53}) {
        const auto run = [&](const Backend& backend) {
          const Weights weights(backend, format, kN, kK, experts);
          const Activations input(backend, format, kK, tokens > 0 ? slice(x, 0, tokens * kK) : x);
          Values out(kRows * kN, kNan);
          backend.gemm.grouped_gemm({{format, kRows, kN, kK, input.operand, weights.at(0),
                                      weights.multipliers(), nullptr, out.data()},
                                     experts,
                                     weights.stride,
                                     offsets.data(),
                                     tokens > 0 ? sources.data() : nullptr,
                                     tokens,
                                     {}},
                                    nullptr);
          Values alone(kRows * kN);
          for (int expert = 0; expert < experts; ++expert) {
            for (int64_t row = offsets[expert]; row < offsets[expert + 1]; ++row) {
              const int64_t source = tokens > 0 ? sources[row] : row;
              const Activations one(backend, format, kK, slice(x, source * kK, kK));
              backend.gemm.gemm({format, 1, kN, kK, one.operand, weights.at(expert),
                                 weights.multipliers(expert * kN), nullptr, &alone[row * kN]},
                                nullptr);
            }
          }
          EXPECT_TRUE(same_bits(out, alone)) << backend.name;
          return out;
        };
        const Values actual = run_everywhere(run);
        const Values expected = run(reference());
        EXPECT_TRUE(format.weights == NumberFormat::kBf16 || same_bits(actual, expected));
      }
    }
  }
}

TEST(Isa, a_bad_name_is_refused_with_the_choices) {
  EXPECT_TRUE(cpu::select_isa("").supported);
  EXPECT_EQ(cpu::select_isa("portable").name, "portable");
  try {
    cpu::select_isa("sse1");
    FAIL() << "accepted";
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find("MINITE_CPU_ISA='sse1'"), std::string::npos);
    EXPECT_NE(message.find("portable"), std::string::npos);
  }
}

}  // namespace
}  // namespace minite::testing
