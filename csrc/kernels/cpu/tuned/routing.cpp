#include "kernels/cpu/tuned/families.h"
#include "kernels/reference/families.h"

MINITE_SIMD_BEGIN
namespace {

void combine_token(const CombineArgs& args, int64_t token) {
  const Bf16* rows[kMaxTopK];
  float weights[kMaxTopK];
  for (int j = 0; j < args.top_k; ++j) {
    const int64_t choice = token * args.top_k + j;
    rows[j] = args.x + args.rows[choice] * args.width;
    weights[j] = args.weights != nullptr ? args.weights[choice] : 1.0F;
  }
  for (int64_t i = 0; i < args.width; i += kWidth) {
    const int64_t at = token * args.width + i;
    Floats sum = args.addend != nullptr ? load(args.addend + at) : Floats{};
    for (int j = 0; j < args.top_k; ++j) sum = fma(splat(weights[j]), load(rows[j] + i), sum);
    store(args.out + at, sum);
  }
}

class Routing final : public RoutingKernels {
 public:
  [[nodiscard]] int64_t route_scratch_bytes(int64_t /*tokens*/, int32_t /*num_experts*/,
                                            int32_t /*top_k*/) const override {
    return 0;
  }

  // Choosing costs little beside the experts' GEMMs, so it stays scalar.
  void route(const RouteArgs& args, Stream /*stream*/) const override {
    parallel_for(args.tokens, int64_t{20} * args.num_experts,
                 [&](int64_t begin, int64_t end) { reference::choose_experts(args, begin, end); });
    reference::sort_rows(args);
  }

  void combine(const CombineArgs& args, Stream /*stream*/) const override {
    parallel_for(args.tokens, args.top_k * args.width / 4, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) combine_token(args, token);
    });
  }

  void combine_backward(const CombineBackwardArgs& args, Stream stream) const override {
    const CombineArgs& forward = args.forward;
    const int64_t choices = forward.tokens * forward.top_k;
    const int64_t width = forward.width;
    parallel_for(choices, width / 2, [&](int64_t begin, int64_t end) {
      for (int64_t choice = begin; choice < end; ++choice) {
        const Bf16* grad = args.grad_out + choice / forward.top_k * width;
        const Bf16* x = forward.x + forward.rows[choice] * width;
        Bf16* grad_x = args.grad_x + forward.rows[choice] * width;
        const float weight = forward.weights[choice];
        args.grad_weights[choice] = sum_over(width, [&](int64_t i) {
          const Floats product = load(grad + i) * load(x + i);
          store(grad_x + i, load(grad + i) * weight);
          return product;
        });
      }
    });
    raise_amax(args.amax, {choices, width, args.grad_x}, stream);
  }
};

}  // namespace

const RoutingKernels& routing_kernels() {
  static const Routing kernels;
  return kernels;
}

MINITE_SIMD_END
