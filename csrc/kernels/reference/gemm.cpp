// Packed weights are the standard codes followed by the standard block scales. A quantised operand
// holds each value without its multiplier, as BF16, in which E4M3 and code * scale are both exact.
#include <algorithm>
#include <vector>

#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

std::vector<Bf16> run_row_op(const PrepareArgs& args, int64_t row) {
  const int64_t k = args.k;
  const Bf16* x = args.x + row * k * (is_gated(args.op) ? 2 : 1);
  std::vector<Bf16> values(x, x + k);
  if (is_gated(args.op)) {
    for (int64_t i = 0; i < k; ++i) {
      const float gate = to_float(x[i]);
      const float logit = args.op == RowOp::kGeGlu ? gelu_logit(gate) : gate;
      values[i] = to_bf16((gate * sigmoid(logit)) * to_float(x[k + i]));
    }
  } else if (args.op == RowOp::kNorm) {
    for (int64_t i = 0; args.addend != nullptr && i < k; ++i) {
      values[i] = to_bf16(to_float(x[i]) + to_float(args.addend[row * k + i]));
      args.sum[row * k + i] = values[i];
    }
    const float scale = inverse_rms(values.data(), k, args.epsilon);
    for (int64_t i = 0; i < k; ++i)
      values[i] = to_bf16((to_float(values[i]) * scale) * to_float(args.gain[i]));
  }
  return values;
}

// Writes the row's rounded values and returns their multiplier.
float quantize_row(const PrepareArgs& args, int64_t row, const std::vector<Bf16>& values) {
  Bf16* out = static_cast<Bf16*>(args.operand.data) + row * args.k;
  float own_amax = 0;
  for (const Bf16 value : values) own_amax = max_magnitude(own_amax, to_float(value));
  const float amax = args.amax != nullptr && std::isfinite(own_amax)
                         ? args.amax[row * args.amax_stride]
                         : own_amax;
  if (args.format.activations == NumberFormat::kFp8) {
    const float encode = fp8_encode_scale(amax);
    for (int64_t i = 0; i < args.k; ++i)
      out[i] = to_bf16(decode_e4m3(encode_e4m3(to_float(values[i]) * encode)));
    return fp8_row_multiplier(amax, own_amax);
  }
  const Rule rule = args.format.rule;
  const OuterScale outer = outer_scale(rule, amax);
  for (int64_t first = 0; first < args.k; first += kBlockSize) {
    float block[kBlockSize];
    for (int i = 0; i < kBlockSize; ++i) block[i] = to_float(values[first + i]);
    const uint8_t scale = choose_block_scale(rule, block, outer);
    const uint64_t codes = encode_block(rule, block, scale, outer);
    for (int i = 0; i < kBlockSize; ++i)
      out[first + i] = to_bf16(decode_e2m1((codes >> (4 * i)) & 0xFU) * decode_e4m3(scale));
  }
  return outer_multiplier(rule, amax);
}

float weight_at(const GemmArgs& args, int64_t index) {
  if (args.format.weights == NumberFormat::kBf16)
    return to_float(static_cast<const Bf16*>(args.weight)[index]);
  const auto* codes = static_cast<const uint8_t*>(args.weight);
  if (args.format.weights == NumberFormat::kFp8) return decode_e4m3(codes[index]);
  const uint8_t* scales = codes + args.n * args.k / 2;
  return decode_e2m1((codes[index / 2] >> (4 * (index % 2))) & 0xFU) *
         decode_e4m3(scales[index / kBlockSize]);
}

// Sums in K order. With NVFP4 on both sides the unit is a block, whose own sum is exact in FP32.
float dot(const GemmArgs& args, const Bf16* x, const float* weights) {
  float sum = 0;
  if (args.format.activations != NumberFormat::kNvfp4) {
    for (int64_t i = 0; i < args.k; ++i) sum = std::fma(to_float(x[i]), weights[i], sum);
    return sum;
  }
  for (int64_t first = 0; first < args.k; first += kBlockSize) {
    float block = 0;
    for (int64_t i = first; i < first + kBlockSize; ++i) block += to_float(x[i]) * weights[i];
    sum += block;
  }
  return sum;
}

class Gemm final : public GemmBackend {
 public:
  [[nodiscard]] std::string describe(LinearFormat /*format*/) const override {
    return "scalar loops";
  }

  [[nodiscard]] std::string refusal(LinearFormat format) const override {
    if (format.weights != NumberFormat::kNvfp4 && format.activations != format.weights) {
      return "bf16 and fp8 weights take activations of their own type only";
    }
    return {};
  }

  [[nodiscard]] int64_t weight_bytes(LinearFormat format, int64_t n, int64_t k) const override {
    if (format.weights == NumberFormat::kBf16) return 2 * n * k;
    return code_bytes(format.weights, n * k) + scale_bytes(format.weights, n * k);
  }

  void pack_weight(const PackArgs& args, Stream /*stream*/) const override {
    const int64_t codes = code_bytes(args.format.weights, args.n * args.k);
    auto* packed = static_cast<uint8_t*>(args.packed);
    std::copy_n(args.codes, codes, packed);
    std::copy_n(args.block_scales, scale_bytes(args.format.weights, args.n * args.k),
                packed + codes);
  }

  void unpack_weight(const PackArgs& args, Stream /*stream*/) const override {
    const int64_t codes = code_bytes(args.format.weights, args.n * args.k);
    const auto* packed = static_cast<const uint8_t*>(args.packed);
    std::copy_n(packed, codes, args.codes);
    std::copy_n(packed + codes, scale_bytes(args.format.weights, args.n * args.k),
                args.block_scales);
  }

  [[nodiscard]] int64_t operand_bytes(LinearFormat /*format*/, int64_t rows,
                                      int64_t k) const override {
    return 2 * rows * k;
  }

  void prepare(const PrepareArgs& args, Stream /*stream*/) const override {
    for (int64_t row = 0; row < args.rows; ++row) {
      const std::vector<Bf16> values = run_row_op(args, row);
      if (args.values != nullptr) std::ranges::copy(values, args.values + row * args.k);
      if (args.format.activations == NumberFormat::kBf16) continue;
      args.operand.multipliers[row] = quantize_row(args, row, values);
    }
  }

  void gemm(const GemmArgs& args, Stream /*stream*/) const override {
    std::vector<float> weights(args.k);
    for (int64_t column = 0; column < args.n; ++column) {
      for (int64_t i = 0; i < args.k; ++i) weights[i] = weight_at(args, column * args.k + i);
      const float weight_multiplier =
          args.weight_multipliers != nullptr ? args.weight_multipliers[column] : 1.0F;
      const float bias = args.bias != nullptr ? to_float(args.bias[column]) : 0.0F;
      for (int64_t row = 0; row < args.rows; ++row) {
        const float sum =
            dot(args, static_cast<const Bf16*>(args.x.data) + row * args.k, weights.data());
        const float x_multiplier = args.x.multipliers != nullptr ? args.x.multipliers[row] : 1.0F;
        args.out[row * args.n + column] =
            to_bf16(std::fma(sum, x_multiplier * weight_multiplier, bias));
      }
    }
  }

  void grouped_gemm(const GroupedGemmArgs& args, Stream stream) const override {
    const Operand& x = args.gemm.x;
    for (int32_t expert = 0; expert < args.num_experts; ++expert) {
      for (int64_t row = args.offsets[expert]; row < args.offsets[expert + 1]; ++row) {
        const int64_t source = args.sources != nullptr ? args.sources[row] : row;
        GemmArgs part = expert_gemm(args, expert, row, 1);
        part.x = {static_cast<Bf16*>(x.data) + source * part.k,
                  x.multipliers != nullptr ? x.multipliers + source : nullptr};
        gemm(part, stream);
      }
    }
  }
};

}  // namespace

GemmArgs expert_gemm(const GroupedGemmArgs& args, int32_t expert, int64_t first_row, int64_t rows) {
  GemmArgs part = args.gemm;
  part.rows = rows;
  part.weight = static_cast<const uint8_t*>(part.weight) + expert * args.weight_stride;
  if (part.weight_multipliers != nullptr) part.weight_multipliers += expert * part.n;
  part.out += first_row * part.n;
  return part;
}

const GemmBackend& gemm_backend() {
  static const Gemm backend;
  return backend;
}

}  // namespace minite::reference
