#include <vector>

#include "format/fp8.h"
#include "kernels/cpu/tuned/quantize.h"
#include "kernels/reference/families.h"

MINITE_SIMD_BEGIN
namespace {

// Calls body(begin, end, sums) on groups of rows, and totals the `width` sums that each adds to.
// Rows are grouped by number, not by thread, so that the thread count cannot change a gradient.
template <typename Body>
std::vector<float> sum_over_rows(int64_t rows, int64_t width, int64_t cycles_each, Body body) {
  constexpr int64_t kGroupRows = 16;
  const int64_t groups = ceil_div(rows, kGroupRows);
  std::vector<float> sums(std::max<int64_t>(groups, 1) * width);
  parallel_for(groups, kGroupRows * cycles_each, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      body(group * kGroupRows, std::min(rows, (group + 1) * kGroupRows),
           sums.data() + group * width);
    }
  });
  for (int64_t group = 1; group < groups; ++group) {
    for (int64_t i = 0; i < width; ++i) sums[i] += sums[group * width + i];
  }
  sums.resize(width);
  return sums;
}

void add_to(float* target, const float* values, int64_t count) {
  for (int64_t i = 0; target != nullptr && i < count; ++i) target[i] += values[i];
}

// Turns the gradient of a norm's output into that of its input, in place.
void norm_backward(const Bf16* x, const Bf16* gain, int64_t k, float epsilon, float* grad,
                   float* grad_gain) {
  const float scale = inverse_rms(x, k, epsilon);
  const float along_x = sum_over(k, [&](int64_t i) {
    const Floats unit = load(x + i) * scale;
    const Floats gained = load(grad + i) * load(gain + i);
    store(grad_gain + i, fma(load(grad + i), unit, load(grad_gain + i)));
    store(grad + i, gained);
    return gained * unit;
  });
  const float removed = scale * (along_x / static_cast<float>(k));
  for (int64_t i = 0; i < k; i += kWidth)
    store(grad + i, (load(grad + i) - load(x + i) * removed) * scale);
}

// `head` counts queries, then keys. `grad` is working space.
void rotate_head_backward(const RotateBackwardArgs& args, int64_t row, int head, float* grad,
                          float* grad_gains) {
  const QkvArgs& input = args.input;
  const auto [heads, kv_heads, dim, format, window] = input.shape;
  const int half = dim / 2;
  const bool query = head < heads;
  const Bf16* grad_out = query ? args.grad_q + (row * heads + head) * dim
                               : args.grad_k + (row * kv_heads + head - heads) * dim;
  const float* angles = input.rope + int64_t{input.positions[row]} * dim;
  for (int i = 0; i < half; i += kWidth) {
    const int left = half - i;
    const Floats low = load(grad_out + i, left);
    const Floats high = load(grad_out + half + i, left);
    const Floats cosine = load(angles + i, left);
    const Floats sine = load(angles + half + i, left);
    store(grad + i, low * cosine + high * sine, left);
    store(grad + half + i, high * cosine - low * sine, left);
  }
  const int64_t at = (row * (heads + 2 * kv_heads) + head) * dim;
  if (const Bf16* gain = query ? input.q_gain : input.k_gain; gain != nullptr)
    norm_backward(input.qkv + at, gain, dim, input.epsilon, grad, grad_gains + (query ? 0 : dim));
  for (int i = 0; i < dim; i += kWidth) store(args.grad_qkv + at + i, load(grad + i));
}

// Casts kBlockSize rows, from `first_row` on.
void cast_band(const Fp8CastArgs& args, float encode, int64_t first_row) {
  for (int64_t column = 0; column < args.k; column += kWidth) {
    uint8_t bytes[kBlockSize][kWidth] = {};
    for (int64_t row = 0; row < kBlockSize; ++row) {
      const int64_t source = reference::cast_source(args, first_row + row);
      if (source < 0) continue;
      const int64_t at = source * args.k + column;
      const Bf16* x = args.x + at + (args.swiglu ? source * args.k : 0);
      Floats value = load(x);
      if (args.swiglu) value = (value * sigmoid(value)) * load(x + args.k);
      narrow_u8(bytes[row], e4m3_bytes(round_e4m3(value * encode)));
      if (args.plain != nullptr) std::memcpy(args.plain + at, bytes[row], kWidth);
    }
    for (int i = 0; args.transposed != nullptr && i < kWidth; ++i) {
      uint8_t* out = args.transposed + (column + i) * args.padded_rows + first_row;
      for (int row = 0; row < kBlockSize; ++row) out[row] = bytes[row][i];
    }
  }
}

class Backward final : public BackwardKernels {
 public:
  void norm(const NormBackwardArgs& args, Stream /*stream*/) const override {
    const int64_t k = args.k;
    const auto run = [&](int64_t begin, int64_t end, float* grad_gain) {
      const Scratch<float> grad(k);
      for (int64_t at = begin * k; at < end * k; at += k) {
        for (int64_t i = 0; i < k; i += kWidth) store(grad.at(i), load(args.grad_values + at + i));
        norm_backward(args.x + at, args.gain, k, args.epsilon, grad.at(), grad_gain);
        for (int64_t i = 0; i < k; i += kWidth) {
          const Floats residual =
              args.grad_residual != nullptr ? load(args.grad_residual + at + i) : Floats{};
          store(args.grad_x + at + i, load(grad.at(i)) + residual);
        }
      }
    };
    add_to(args.grad_gain, sum_over_rows(args.rows, k, k, run).data(), k);
  }

  void swiglu(const SwiGluBackwardArgs& args, Stream stream) const override {
    const int64_t k = args.k;
    parallel_for(args.rows, k, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t i = 0; i < k; i += kWidth) {
          const int64_t at = 2 * row * k + i;
          const Floats gate = load(args.gate_up + at);
          const Floats up = load(args.gate_up + at + k);
          const Floats grad = load(args.grad_values + row * k + i);
          const Floats open = sigmoid(args.gelu ? gelu_logits(gate) : gate);
          const Floats steep =
              args.gelu ? gate * (kGeluLinear + 3 * kGeluCubic * (gate * gate)) : gate;
          store(args.grad_gate_up + at, grad * up * open * (1.0F + steep * (1.0F - open)));
          store(args.grad_gate_up + at + k, grad * gate * open);
        }
      }
    });
    raise_amax(args.amax, {args.rows, 2 * k, args.grad_gate_up}, stream);
  }

  void rotate(const RotateBackwardArgs& args, Stream /*stream*/) const override {
    const AttentionShape shape = args.input.shape;
    const int64_t dim = shape.head_dim;
    const int64_t kv_width = shape.kv_heads * dim;
    const int64_t width = shape.heads * dim + 2 * kv_width;
    const auto run = [&](int64_t begin, int64_t end, float* grad_gains) {
      const Scratch<float> grad(dim);
      for (int64_t row = begin; row < end; ++row) {
        for (int head = 0; head < shape.heads + shape.kv_heads; ++head)
          rotate_head_backward(args, row, head, grad.at(), grad_gains);
        std::copy_n(args.grad_v + row * kv_width, kv_width,
                    args.grad_qkv + (row + 1) * width - kv_width);
      }
    };
    const std::vector<float> grad_gains = sum_over_rows(args.input.rows, 2 * dim, width, run);
    add_to(args.grad_q_gain, grad_gains.data(), dim);
    add_to(args.grad_k_gain, grad_gains.data() + dim, dim);
  }

  void score(const ScoreBackwardArgs& args, Stream /*stream*/) const override {
    const int64_t vocab = args.logits.vocab;
    const Floats inverse_temperature = splat(1.0F / args.temperature);
    parallel_for(args.logits.rows, vocab, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Bf16* logits = args.logits.values + row * vocab;
        Bf16* out = args.grad_logits + row * vocab;
        const Floats shift = splat(-args.log_sum_exp[row]);
        const float grad = args.grad_log_probs[row] / args.temperature;
        const int32_t token = args.tokens[row];
        for (int32_t i = 0; i < vocab; i += kWidth) {
          const Floats prob = exp(fma(load(logits + i, vocab - i), inverse_temperature, shift));
          const Floats chosen = lane_numbers() == token - i ? splat(1) : Floats{};
          store(out + i, (chosen - prob) * grad, vocab - i);
        }
      }
    });
  }

  void widen(const WidenArgs& args, Stream /*stream*/) const override {
    parallel_for(args.count / kWidth, 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * kWidth; i < end * kWidth; i += kWidth)
        store(args.out + i, load(args.x + i) + (args.add ? load(args.out + i) : Floats{}));
    });
  }

  void round(const RoundArgs& args, Stream /*stream*/) const override {
    parallel_for(args.rows * args.k / kBlockSize, 200, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) round_block(args, block);
    });
  }

  void cast_fp8(const Fp8CastArgs& args, Stream /*stream*/) const override {
    const float encode = fp8_encode_scale(*args.amax);
    *args.multiplier = fp8_multiplier(*args.amax);
    const int64_t rows = reference::cast_rows(args);
    parallel_for(ceil_div(rows, kBlockSize), kBlockSize * args.k, [&](int64_t begin, int64_t end) {
      for (int64_t band = begin; band < end; ++band) cast_band(args, encode, band * kBlockSize);
    });
  }
};

}  // namespace

const BackwardKernels& backward_kernels() {
  static const Backward kernels;
  return kernels;
}

MINITE_SIMD_END
