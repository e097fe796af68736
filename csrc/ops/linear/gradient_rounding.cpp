#include "ops/linear/gradient_rounding.h"

#include <ATen/ops/constant_pad_nd.h>

#include <array>
#include <bit>

#include "ops/runtime/profile.h"
#include "ops/runtime/tensors.h"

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
      .div_(encode)
      .to(at::kBFloat16);
}

at::Tensor round_to_nvfp4(const Engine& engine, const at::Tensor& x, const Rounding& rounding) {
  const ProfileRange range("minite::quantize");
  const at::Tensor amax =
      rounding.amax.defined() ? rounding.amax : amax_of(engine, x, /*per_row=*/false);
  const at::Tensor seed =
      rounding.stochastic ? allocate({1}, at::kLong, engine.device).random_() : at::Tensor();
  at::Tensor out = allocate(x.sizes(), at::kBFloat16, engine.device);
  engine.kernels->backward.round({.rows = x.size(0),
                                  .k = x.size(1),
                                  .x = pointer<Bf16>(x),
                                  .rule = rounding.rule,
                                  .down_columns = rounding.down_columns,
                                  .amax_per_row = amax.numel() > 1,
                                  .amax = pointer<float>(amax),
                                  .seed = pointer<uint64_t>(seed),
                                  .out = pointer<Bf16>(out)},
                                 engine.stream());
  return out;
}

at::Tensor mix_rows(const at::Tensor& x, at::ScalarType type) {
  const int64_t padding = (kBlockSize - x.size(0) % kBlockSize) % kBlockSize;
  const at::Tensor padded = padding == 0 ? x : at::constant_pad_nd(x, {0, 0, 0, padding});
  const at::Tensor runs = padded.to(type).view({-1, kBlockSize, x.size(1)});
  const at::Tensor mixer = hadamard(x.device()).to(type).t().expand({runs.size(0), -1, -1});
  return mixer.bmm(runs).to(at::kBFloat16).view(padded.sizes());
}

}  // namespace minite
