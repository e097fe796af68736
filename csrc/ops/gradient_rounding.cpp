#include "ops/gradient_rounding.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/rand_like.h>

#include <array>
#include <bit>

#include "ops/tensors.h"

namespace minite {
namespace {

// diag(signs) * H / 4, with Sylvester's Hadamard matrix H.
at::Tensor hadamard(c10::Device device) {
  constexpr std::string_view kSigns = "+++-+------+-+--";
  std::array<int32_t, size_t{kBlockSize} * kBlockSize> entries{};
  for (unsigned i = 0; i < kBlockSize; ++i) {
    for (unsigned j = 0; j < kBlockSize; ++j) {
      entries[i * kBlockSize + j] = (kSigns[i] == '+') == (std::popcount(i & j) % 2 == 0) ? 1 : -1;
    }
  }
  return upload(entries, device).view({kBlockSize, kBlockSize}).to(at::kFloat).mul_(0.25);
}

}  // namespace

at::Tensor round_to_fp8(const at::Tensor& x, const at::Tensor& amax) {
  const at::Tensor limit = amax.masked_fill(amax.eq(0), kE4M3Max).unsqueeze(1);
  const at::Tensor encode = limit.new_full(limit.sizes(), kE4M3Max).div_(limit);
  return x.to(at::kFloat)
      .mul(encode)
      .clamp_(-kE4M3Max, kE4M3Max)
      .to(at::kFloat8_e4m3fn)
      .to(at::kFloat)
      .div_(encode);
}

at::Tensor round_to_nvfp4(const Engine& engine, const at::Tensor& x, const at::Tensor& amax,
                          Rule rule) {
  return dequantize(quantize(engine, x, amax, rule, /*tiles=*/false), amax, rule);
}

at::Tensor round_stochastically(const Engine& engine, const at::Tensor& x) {
  const at::Tensor amax = amax_of(engine, x, /*per_row=*/false);
  const at::Tensor scales =
      decode_block_scales(quantize(engine, x, amax, Rule::kMax, false).block_scales)
          .mul_(amax)
          .div_(rule_range(Rule::kMax));
  const at::Tensor scaled = x.view({x.size(0), x.size(1) / kBlockSize, kBlockSize})
                                .div(scales.masked_fill(scales.eq(0), 1))
                                .clamp_(-kE2M1Max, kE2M1Max);
  // E2M1 values are half a binade apart, and 0.5 apart below 1.
  const at::Tensor step =
      scaled.abs().clamp_min_(1).view(at::kInt).bitwise_and_(0x7F800000).view(at::kFloat).mul_(0.5);
  const at::Tensor steps = scaled.div_(step);
  const at::Tensor below = steps.floor();
  // A comparison, because adding the draw and flooring could round an exact value up.
  return below.add_(at::rand_like(steps).lt_(steps.sub(below))).mul_(step).mul_(scales).flatten(1);
}

at::Tensor mix_tokens(const at::Tensor& x) {
  const int64_t padding = (kBlockSize - x.size(0) % kBlockSize) % kBlockSize;
  const at::Tensor padded = at::constant_pad_nd(x.t(), {0, padding}).to(at::kFloat);
  return padded.reshape({-1, kBlockSize}).mm(hadamard(x.device())).view(padded.sizes());
}

}  // namespace minite
