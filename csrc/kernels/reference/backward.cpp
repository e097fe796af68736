#include <algorithm>
#include <vector>

#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

// Turns the gradient of a norm's output into that of its input, in place.
void norm_backward(const Bf16* x, const Bf16* gain, float epsilon, std::vector<float>& grad,
                   float* grad_gain) {
  const int64_t k = std::ssize(grad);
  const float scale = inverse_rms(x, k, epsilon);
  double along_x = 0;
  for (int64_t i = 0; i < k; ++i) {
    const float unit = to_float(x[i]) * scale;
    grad_gain[i] += grad[i] * unit;
    grad[i] *= to_float(gain[i]);
    along_x += grad[i] * unit;
  }
  const auto mean = static_cast<float>(along_x / static_cast<double>(k));
  for (int64_t i = 0; i < k; ++i) grad[i] = (grad[i] - to_float(x[i]) * scale * mean) * scale;
}

// `at` is the head's offset in qkv and in its gradient.
void rotate_head_backward(const RotateBackwardArgs& args, int64_t row, int64_t at,
                          const Bf16* grad_out, const Bf16* gain, float* grad_gain) {
  const int dim = args.input.shape.head_dim;
  const int half = dim / 2;
  const float* cosines = args.input.rope + int64_t{args.input.positions[row]} * dim;
  const float* sines = cosines + half;
  std::vector<float> grad(dim);
  for (int i = 0; i < half; ++i) {
    grad[i] = to_float(grad_out[i]) * cosines[i] + to_float(grad_out[half + i]) * sines[i];
    grad[half + i] = to_float(grad_out[half + i]) * cosines[i] - to_float(grad_out[i]) * sines[i];
  }
  if (gain != nullptr)
    norm_backward(args.input.qkv + at, gain, args.input.epsilon, grad, grad_gain);
  std::ranges::transform(grad, args.grad_qkv + at, to_bf16);
}

class Backward final : public BackwardKernels {
 public:
  void norm(const NormBackwardArgs& args, Stream /*stream*/) const override {
    std::vector<float> grad(args.k);
    for (int64_t at = 0; at < args.rows * args.k; at += args.k) {
      for (int64_t i = 0; i < args.k; ++i) grad[i] = to_float(args.grad_values[at + i]);
      norm_backward(args.x + at, args.gain, args.epsilon, grad, args.grad_gain);
      for (int64_t i = 0; i < args.k; ++i) {
        const float residual =
            args.grad_residual != nullptr ? to_float(args.grad_residual[at + i]) : 0.0F;
        args.grad_x[at + i] = to_bf16(grad[i] + residual);
      }
    }
  }

  void swiglu(const SwiGluBackwardArgs& args, Stream /*stream*/) const override {
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int64_t i = 0; i < args.k; ++i) {
        const int64_t at = 2 * row * args.k + i;
        const float gate = to_float(args.gate_up[at]);
        const float up = to_float(args.gate_up[at + args.k]);
        const float grad = to_float(args.grad_values[row * args.k + i]);
        const float open = sigmoid(args.gelu ? gelu_logit(gate) : gate);
        const float steep = args.gelu ? gate * gelu_logit_slope(gate) : gate;
        args.grad_gate_up[at] = to_bf16(grad * up * open * (1.0F + steep * (1.0F - open)));
        args.grad_gate_up[at + args.k] = to_bf16(grad * gate * open);
      }
    }
    for (int64_t i = 0; args.amax != nullptr && i < 2 * args.rows * args.k; ++i) {
      *args.amax = max_magnitude(*args.amax, to_float(args.grad_gate_up[i]));
    }
  }

  void rotate(const RotateBackwardArgs& args, Stream /*stream*/) const override {
    const QkvArgs& input = args.input;
    const int dim = input.shape.head_dim;
    const int64_t q_width = int64_t{input.shape.heads} * dim;
    const int64_t kv_width = int64_t{input.shape.kv_heads} * dim;
    for (int64_t row = 0; row < input.rows; ++row) {
      const int64_t at = row * (q_width + 2 * kv_width);
      for (int64_t i = 0; i < q_width; i += dim) {
        rotate_head_backward(args, row, at + i, args.grad_q + row * q_width + i, input.q_gain,
                             args.grad_q_gain);
      }
      for (int64_t i = 0; i < kv_width; i += dim) {
        rotate_head_backward(args, row, at + q_width + i, args.grad_k + row * kv_width + i,
                             input.k_gain, args.grad_k_gain);
      }
      std::copy_n(args.grad_v + row * kv_width, kv_width, args.grad_qkv + at + q_width + kv_width);
    }
  }

  void score(const ScoreBackwardArgs& args, Stream /*stream*/) const override {
    const int64_t vocab = args.logits.vocab;
    for (int64_t row = 0; row < args.logits.rows; ++row) {
      for (int64_t i = 0; i < vocab; ++i) {
        const float logit = to_float(args.logits.values[row * vocab + i]);
        const float prob = std::exp(logit / args.temperature - args.log_sum_exp[row]);
        const float chosen = i == args.tokens[row] ? 1.0F : 0.0F;
        args.grad_logits[row * vocab + i] =
            to_bf16((chosen - prob) * (args.grad_log_probs[row] / args.temperature));
      }
    }
  }

  void widen(const WidenArgs& args, Stream /*stream*/) const override {
    for (int64_t i = 0; i < args.count; ++i)
      args.out[i] = to_float(args.x[i]) + (args.add ? args.out[i] : 0.0F);
  }

  void round(const RoundArgs& args, Stream /*stream*/) const override {
    for (int64_t block = 0; block < args.rows * args.k / kBlockSize; ++block)
      round_block(args, block);
  }

  void cast_fp8(const Fp8CastArgs& args, Stream /*stream*/) const override {
    const float encode = fp8_encode_scale(*args.amax);
    *args.multiplier = fp8_multiplier(*args.amax);
    if (args.transposed != nullptr) std::fill_n(args.transposed, args.k * args.padded_rows, 0);
    for (int64_t row = 0; row < cast_rows(args); ++row) {
      const int64_t source = cast_source(args, row);
      for (int64_t i = 0; source >= 0 && i < args.k; ++i) {
        const Bf16* x = args.x + source * args.k * (args.swiglu ? 2 : 1) + i;
        float value = to_float(*x);
        if (args.swiglu) value = (value * sigmoid(value)) * to_float(x[args.k]);
        const uint8_t byte = encode_e4m3(value * encode);
        if (args.plain != nullptr) args.plain[source * args.k + i] = byte;
        if (args.transposed != nullptr) args.transposed[i * args.padded_rows + row] = byte;
      }
    }
  }
};

}  // namespace

const BackwardKernels& backward_kernels() {
  static const Backward kernels;
  return kernels;
}

}  // namespace minite::reference
