// Quantising to the standard NVFP4 layout, and to FP8. Every implementation gives the same bytes.
#pragma once

#include "format/feedback.h"
#include "kernels/gemm_backend.h"

namespace minite {

// A contiguous [rows, k] matrix. Exactly one of the two pointers is set.
struct Matrix {
  int64_t rows = 0;
  int64_t k = 0;
  const Bf16* bf16 = nullptr;
  const float* fp32 = nullptr;
};

struct QuantizeArgs {
  Matrix x;
  Rule rule = Rule::kMax;
  bool tiles = false;           // 16x16 blocks; needs a multiple of 16 rows, each 16 with one amax
  bool amax_per_row = false;    // amax is [rows], not [1]
  const float* amax = nullptr;  // given by the caller
  uint8_t* codes = nullptr;     // [rows, k / 2]
  uint8_t* block_scales = nullptr;
  FeedbackTable feedback{};  // optional; needs BF16 values and 1D blocks
};

class FormatKernels {
 public:
  FormatKernels() = default;
  FormatKernels(const FormatKernels&) = delete;
  FormatKernels& operator=(const FormatKernels&) = delete;
  virtual ~FormatKernels() = default;

  // Writes the largest magnitude of each row, or of the matrix. A NaN in the input gives NaN.
  virtual void amax(const Matrix& x, bool per_row, float* out, Stream stream) const = 0;
  virtual void quantize(const QuantizeArgs& args, Stream stream) const = 0;
  // Writes E4M3 bytes [rows, k], with each row's `amax` mapped to 448. `x` is BF16.
  virtual void quantize_fp8(const Matrix& x, const float* amax, uint8_t* out,
                            Stream stream) const = 0;
};

}  // namespace minite
