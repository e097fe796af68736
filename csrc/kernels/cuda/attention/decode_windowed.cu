#include "kernels/cuda/attention/decode_kernel.cuh"

namespace minite::cuda {

void decode_windowed(const DecodeArgs& args, Stream stream) {
  decoding::decode_on_any_card</*kWindow=*/true>(args, stream);
}

}  // namespace minite::cuda
