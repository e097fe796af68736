#include "kernels/cuda/attention/decode_kernel.cuh"

namespace minite::cuda {

int64_t decode_scratch_bytes(AttentionShape shape, int64_t rows, int64_t max_pages) {
  return rows * decoding::Scratch(nullptr, shape, max_pages).row_bytes();
}

void decode_portable(const DecodeArgs& args, Stream stream) {
  decoding::decode_on_any_card</*kWindow=*/false>(args, stream);
}

}  // namespace minite::cuda
