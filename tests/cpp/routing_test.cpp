// Choosing experts, sorting rows by expert, and adding the experts' outputs.
#include "kernel_fixture.h"

namespace minite::testing {
namespace {

MINITE_FOR_EACH_ISA(Routing);

using Ids = std::vector<int32_t>;

struct Routes {
  Ids experts;
  std::vector<float> weights;
  Ids offsets;
  Ids rows;
  Ids sources;
};

Routes route(const Backend& backend, const Values& logits, int32_t num_experts, int32_t top_k,
             bool normalize, const Ids& given = {}) {
  const int64_t tokens = std::ssize(logits) / num_experts;
  const int64_t choices = tokens * top_k;
  Routes out{given.empty() ? Ids(choices) : given, std::vector<float>(choices),
             Ids(num_experts + 1), Ids(choices), Ids(choices)};
  backend.routing.route(
      {tokens, num_experts, top_k, normalize, !given.empty(), logits.data(), out.experts.data(),
       out.weights.data(), out.offsets.data(), out.rows.data(), out.sources.data()},
      nullptr);
  return out;
}

Values rounded(const std::vector<float>& values) {
  Values out;
  for (const float value : values) out.push_back(to_bf16(value));
  return out;
}

TEST_P(Routing, ties_go_to_the_lower_expert_and_rows_sort_by_expert) {
  const Values logits = rounded({-0.0F, 0, -1, 0, /**/ 0, 1, -1, 2, /**/ 3, 3, 3, 3});
  const Routes routes = route(tuned(), logits, 4, 2, true);
  EXPECT_EQ(routes.experts, (Ids{0, 1, 3, 1, 0, 1}));
  EXPECT_EQ(routes.offsets, (Ids{0, 2, 5, 5, 6}));
  EXPECT_EQ(routes.rows, (Ids{0, 2, 5, 3, 1, 4}));
  EXPECT_EQ(routes.sources, (Ids{0, 2, 0, 1, 2, 1}));
  EXPECT_TRUE(close(routes.weights, {0.5F, 0.5F, 0.7310586F, 0.2689414F, 0.5F, 0.5F}, 1e-6F));
  EXPECT_EQ(route(tuned(), logits, 4, 2, false).weights.back(), 0.25F);
}

TEST_P(Routing, weights_do_not_depend_on_threads_or_on_replay) {
  const Values logits = gaussian(int64_t{70} * 24, 1);
  for (const bool normalize : {false, true}) {
    const Routes expected = route(reference(), logits, 24, 5, normalize);
    for (const Ids& given : {Ids{}, expected.experts}) {
      const Routes actual =
          with_threads(3, [&] { return route(tuned(), logits, 24, 5, normalize, given); });
      EXPECT_EQ(actual.rows, expected.rows);
      EXPECT_TRUE(same_bits(actual.weights, expected.weights));
    }
  }
}

TEST_P(Routing, a_nan_logit_spoils_only_its_tokens_weights) {
  const Values logits = rounded({1, 2, NAN, /**/ 1, 2, 3});
  for (const Ids& given : {Ids{}, Ids{0, 1, 0, 1}}) {
    const Routes routes = route(tuned(), logits, 3, 2, true, given);
    EXPECT_NE(routes.experts[0], routes.experts[1]);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(std::isnan(routes.weights[i]), i < 2) << i;
  }
}

TEST_P(Routing, combining_and_its_gradient_match_the_reference) {
  constexpr int64_t kTokens = 90;
  constexpr int32_t kTopK = 3;
  constexpr int64_t kWidth = 144;
  const Routes routes = route(reference(), gaussian(kTokens * 8, 2), 8, kTopK, false);
  const Values x = gaussian(kTokens * kTopK * kWidth, 3);
  const Values other = gaussian(kTokens * kWidth, 4);
  const CombineArgs plain{kTokens, kTopK, kWidth, x.data(), routes.rows.data()};
  CombineArgs weighted = plain;
  weighted.weights = routes.weights.data();
  weighted.addend = other.data();
  for (CombineArgs args : {plain, weighted}) {
    const auto run = [&](const Backend& backend) {
      Values out(kTokens * kWidth, kNan);
      args.out = out.data();
      backend.routing.combine(args, nullptr);
      return out;
    };
    EXPECT_TRUE(same_bits(run_everywhere(run), run(reference())));
  }

  // The weights' gradient, then the amax, then the rows' gradient.
  const auto backward = [&](const Backend& backend) {
    Values grad_x = x;
    weighted.x = grad_x.data();
    std::vector<float> out(kTokens * kTopK + 1);
    backend.routing.combine_backward(
        {weighted, other.data(), grad_x.data(), out.data(), &out.back()}, nullptr);
    for (const Bf16 value : grad_x) out.push_back(to_float(value));
    return out;
  };
  EXPECT_TRUE(close(run_everywhere(backward), backward(reference()), 1e-5F));
}

}  // namespace
}  // namespace minite::testing
