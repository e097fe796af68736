// The row-wise steps of the backward pass.
#include <numeric>

#include "kernel_fixture.h"

namespace minite::testing {
namespace {

MINITE_FOR_EACH_ISA(Backward);

constexpr int64_t kRows = 37;
constexpr int64_t kWidth = 304;
constexpr float kSlack = 1e-5F;  // FP32 rounding, in terms near 10 that cancel

TEST_P(Backward, norm_matches_the_reference) {
  const Values x = gaussian(kRows * kWidth, 1);
  const Values gain = gaussian(kWidth, 2);
  const Values grad = gaussian(kRows * kWidth, 3);
  const Values residual = gaussian(kRows * kWidth, 4);
  Values grad_x(kRows * kWidth);
  const auto run = [&](const Backend& backend) {
    std::vector<float> grad_gain(kWidth, 1);
    backend.backward.norm({kRows, kWidth, x.data(), gain.data(), 1e-6F, grad.data(),
                           residual.data(), grad_x.data(), grad_gain.data()},
                          nullptr);
    return grad_gain;
  };
  const std::vector<float> expected_gain = run(reference());
  const Values expected_x = grad_x;
  EXPECT_TRUE(close(run_everywhere(run), expected_gain, kSlack));
  EXPECT_TRUE(close(grad_x, expected_x, kSlack));
}

TEST_P(Backward, swiglu_matches_the_reference) {
  const Values grad = gaussian(kRows * kWidth, 5);
  const auto run = [&](const Backend& backend) {
    Values in_place = gaussian(kRows * 2 * kWidth, 6, 4);
    float amax = 0;
    backend.backward.swiglu({kRows, kWidth, in_place.data(), grad.data(), in_place.data(), &amax},
                            nullptr);
    in_place.push_back(to_bf16(amax));
    return in_place;
  };
  EXPECT_TRUE(close(run_everywhere(run), run(reference()), kSlack));
}

TEST_P(Backward, rotate_matches_the_reference) {
  constexpr int kDim = 48;
  const Values qkv = gaussian(kRows * 8 * kDim, 7);
  const Values grad = gaussian(kRows * 8 * kDim, 8);
  const Values gains = gaussian(2 * kDim, 9);
  const std::vector<float> rope = rope_table(kRows, kDim);
  std::vector<int32_t> positions(kRows);
  std::iota(positions.rbegin(), positions.rend(), 0);
  for (const bool normed : {false, true}) {
    Values grad_qkv(qkv.size());
    const auto run = [&](const Backend& backend) {
      std::vector<float> grad_gains(2 * kDim, 1);
      const QkvArgs input{{4, 2, kDim},
                          kRows,
                          qkv.data(),
                          positions.data(),
                          rope.data(),
                          normed ? &gains[0] : nullptr,
                          normed ? &gains[kDim] : nullptr,
                          1e-6F};
      backend.backward.rotate(
          {input, &grad[0], &grad[kRows * 4 * kDim], &grad[kRows * 6 * kDim], grad_qkv.data(),
           normed ? &grad_gains[0] : nullptr, normed ? &grad_gains[kDim] : nullptr},
          nullptr);
      return grad_gains;
    };
    const std::vector<float> expected_gains = run(reference());
    const Values expected_qkv = grad_qkv;
    EXPECT_TRUE(close(run_everywhere(run), expected_gains, kSlack));
    EXPECT_TRUE(close(grad_qkv, expected_qkv, kSlack));
  }
}

TEST_P(Backward, score_matches_the_reference) {
  constexpr int64_t kVocab = 301;
  std::vector<int32_t> tokens(kRows);
  std::iota(tokens.begin(), tokens.end(), kVocab - kRows);
  const std::vector<float> log_sum_exp(kRows, 9);
  const std::vector<float> grad(kRows, -1.5F);
  const auto run = [&](const Backend& backend) {
    Values in_place = gaussian(kRows * kVocab, 10);
    backend.backward.score({{kRows, kVocab, in_place.data()},
                            0.7F,
                            tokens.data(),
                            log_sum_exp.data(),
                            grad.data(),
                            in_place.data()},
                           nullptr);
    return in_place;
  };
  EXPECT_TRUE(close(run_everywhere(run), run(reference())));
}

TEST_P(Backward, fp8_casts_give_the_reference_bytes) {
  constexpr int64_t kPadded = 64;
  const Values x = awkward(kRows, kWidth, 11);
  const float amax = 7;
  const auto run = [&](const Backend& backend, const int32_t* sources) {
    std::vector<uint8_t> bytes((kRows + kPadded) * kWidth, 0xFF);
    float multiplier = 0;
    backend.backward.cast_fp8({kRows, kWidth, x.data(), &amax, &bytes[0], &bytes[kRows * kWidth],
                               kPadded, &multiplier, sources},
                              nullptr);
    return std::pair{bytes, multiplier};
  };
  const auto in_order = run(tuned(), nullptr);
  EXPECT_EQ(in_order, run(reference(), nullptr));

  std::vector<int32_t> sources(kPadded, -1);
  for (int32_t row = 0; row < kRows; ++row) sources[row * 7 % kPadded] = row;
  const auto gathered = run(tuned(), sources.data());
  EXPECT_EQ(gathered, run(reference(), sources.data()));
  for (int64_t i = 0; i < kWidth * kPadded; ++i) {
    const int64_t source = sources[i % kPadded];
    ASSERT_EQ(gathered.first[kRows * kWidth + i],
              source < 0 ? 0 : in_order.first[source * kWidth + i / kPadded]);
  }
}

}  // namespace
}  // namespace minite::testing
