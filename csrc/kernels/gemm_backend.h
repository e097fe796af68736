// What a back end must provide to run a linear layer. Pointers, shapes and a stream; no torch.
//
// The contract behind zero gap: a row's output bits depend on that row and the weight alone, never
// on the number of rows, the row's place among them, or the thread count.
#pragma once

#include <cstdint>
#include <string>

#include "format/nvfp4.h"

namespace minite {

using Stream = void*;  // a cudaStream_t, or null on the CPU

enum class NumberFormat : uint8_t { kBf16, kFp8, kNvfp4 };

// The operand types of one linear layer. BF16 and FP8 weights take activations of their own type.
struct LinearFormat {
  NumberFormat weights = NumberFormat::kBf16;
  NumberFormat activations = NumberFormat::kBf16;  // kFp8: E4M3, with amax mapped to 448
  Rule rule = Rule::kFp8Exact;
  bool grouped = false;  // for grouped_gemm(), whose operands a back end may lay out differently
};

// Rows ready for a GEMM. BF16 activations are plain [rows, k] with null `multipliers`; quantised
// ones are in the back end's own layout.
struct Operand {
  void* data = nullptr;          // operand_bytes() long, 64-byte aligned
  float* multipliers = nullptr;  // [rows]; not finite if the row is not
};

// The row-wise step in front of a linear layer. Each computes in FP32 and rounds once to BF16.
enum class RowOp : uint8_t {
  kCopy,    // values = x
  kNorm,    // sum = bf16(x + addend); values = sum * gain * rsqrt(mean(sum^2) + epsilon)
  kSwiGlu,  // x is [rows, 2k], gate then up; values = silu(gate) * up
  kGeGlu,   // the same, with gelu(gate)
};

constexpr bool is_gated(RowOp op) { return op == RowOp::kSwiGlu || op == RowOp::kGeGlu; }

// GELU in its tanh form is x * sigmoid(gelu_logit(x)), as SiLU is x * sigmoid(x).
inline constexpr float kGeluLinear = 1.59576912F;  // sqrt(8 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

MINITE_INLINE float gelu_logit(float x) { return x * (kGeluLinear + kGeluCubic * (x * x)); }
MINITE_INLINE float gelu_logit_slope(float x) { return kGeluLinear + 3 * kGeluCubic * (x * x); }

// Runs a RowOp and quantises its BF16 result in the same pass.
struct PrepareArgs {
  RowOp op = RowOp::kCopy;
  int64_t rows = 0;
  int64_t k = 0;  // a multiple of 16
  const Bf16* x = nullptr;
  const Bf16* addend = nullptr;  // kNorm, optional
  Bf16* sum = nullptr;           // kNorm, with addend; may be x
  const Bf16* gain = nullptr;    // kNorm, [k]
  float epsilon = 0;
  Bf16* values = nullptr;  // [rows, k]; optional when the activations are quantised
  LinearFormat format;
  const float* amax = nullptr;  // larger values saturate; null: each row's own
  Operand operand;              // written when the activations are quantised
  int64_t amax_stride = 0;      // 0: one amax for all rows; 1: one for each
};

// out = bf16(fma(sum, x multiplier * weight multiplier, bias)); an absent multiplier is 1.
struct GemmArgs {
  LinearFormat format;
  int64_t rows = 0;
  int64_t n = 0;
  int64_t k = 0;  // a multiple of 16
  Operand x;
  const void* weight = nullptr;               // from pack_weight(), or plain BF16 [n, k]
  const float* weight_multipliers = nullptr;  // [n]; null for BF16
  const Bf16* bias = nullptr;                 // [n], optional
  Bf16* out = nullptr;                        // [rows, n]
};

// One GEMM for each expert, over rows sorted by expert. Any expert may have no rows, or all. A
// row's bits depend on that row and its expert's weight alone; they need not be those of gemm().
struct GroupedGemmArgs {
  // `rows` counts all experts' rows, `n` and `k` are one expert's, `weight` is the first expert's
  // and `weight_multipliers` is [num_experts, n]. There is no bias.
  GemmArgs gemm;
  int32_t num_experts = 0;
  int64_t weight_stride = 0;  // bytes: weight_bytes(), rounded up to 256 if the weights are packed
  const int32_t* offsets = nullptr;  // [num_experts + 1] on the device, rising from 0 to gemm.rows
  // With `sources`, gemm.x holds `tokens` rows, and output row r multiplies its row sources[r].
  const int32_t* sources = nullptr;  // optional [gemm.rows]
  int64_t tokens = 0;
  Operand
      gathered;  // with `sources`: scratch for gemm.rows rows, if the back end copies them first
};

// What `count` quantised weights take in the standard layout.
constexpr int64_t code_bytes(NumberFormat format, int64_t count) {
  return format == NumberFormat::kFp8 ? count : count / 2;
}
constexpr int64_t scale_bytes(NumberFormat format, int64_t count) {
  return format == NumberFormat::kFp8 ? 0 : count / kBlockSize;
}

// A quantised matrix in the standard layout, beside the same matrix in a back end's layout.
struct PackArgs {
  LinearFormat format;
  int64_t n = 0;
  int64_t k = 0;
  uint8_t* codes = nullptr;         // [n, k / 2], or FP8's [n, k]
  uint8_t* block_scales = nullptr;  // [n, k / 16]; FP8 has none
  void* packed = nullptr;           // weight_bytes() long, 64-byte aligned
};

class GemmBackend {
 public:
  GemmBackend() = default;
  GemmBackend(const GemmBackend&) = delete;
  GemmBackend& operator=(const GemmBackend&) = delete;
  virtual ~GemmBackend() = default;

  // For the user: the units that would run this format, such as "FP8 tensor cores" or "AVX2".
  [[nodiscard]] virtual std::string describe(LinearFormat format) const = 0;
  // Empty if this back end runs the format on this machine; otherwise why not.
  [[nodiscard]] virtual std::string refusal(LinearFormat format) const = 0;

  [[nodiscard]] virtual int64_t weight_bytes(LinearFormat format, int64_t n, int64_t k) const = 0;
  virtual void pack_weight(const PackArgs& args, Stream stream) const = 0;
  virtual void unpack_weight(const PackArgs& args, Stream stream) const = 0;

  [[nodiscard]] virtual int64_t operand_bytes(LinearFormat format, int64_t rows,
                                              int64_t k) const = 0;
  virtual void prepare(const PrepareArgs& args, Stream stream) const = 0;
  virtual void gemm(const GemmArgs& args, Stream stream) const = 0;
  virtual void grouped_gemm(const GroupedGemmArgs& args, Stream stream) const = 0;
};

}  // namespace minite
