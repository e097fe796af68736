// The kernel families that the CUDA back ends are made of.
#pragma once

#include "kernels/backend.h"

namespace minite::cuda {

const GemmBackend& hopper_gemm();
const GemmBackend& tensor_core_gemm();
const GemmBackend& blackwell_gemm();
const FormatKernels& format_kernels();
const AttentionKernels& hopper_attention();
const AttentionKernels& portable_attention();
const TokenKernels& token_kernels();
const BackwardKernels& backward_kernels();
const RoutingKernels& routing_kernels();
const ExpertGradientKernels& hopper_expert_gradients();
void attend_backward(const AttendBackwardArgs& args, Stream stream);  // for Hopper

// FormatKernels::quantize, for arguments with a feedback table.
void quantize_with_feedback(const QuantizeArgs& args, Stream stream);

// How quantised activations reach the tensor cores: code * block scale (or the E4M3 value), widened
// without loss. kBf16 is plain [rows, k]. kE4M3 pads each row with zeros to a multiple of 64 bytes,
// and within each 64 stores the four-byte word j of block t at word 4 * j + t.
enum class Widened : uint8_t { kE4M3, kBf16 };

// Where kE4M3 stores a word of a row.
MINITE_INLINE int e4m3_word_place(int word) { return word / 16 * 16 + word % 4 * 4 + word / 4 % 4; }

// GemmBackend::prepare for every CUDA back end.
void prepare_rows(const PrepareArgs& args, Widened widened, Stream stream);

// The same product without `sources`, after copying the rows that they name into `gathered`. For
// operands whose rows are contiguous and `row_bytes` long, a multiple of 16.
GroupedGemmArgs gather_operand(GroupedGemmArgs args, int64_t row_bytes, Stream stream);

}  // namespace minite::cuda
