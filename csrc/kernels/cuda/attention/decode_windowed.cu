#include "kernels/cuda/attention/decode_kernel.cuh"

namespace minite::cuda {

void decode_windowed(const DecodeArgs& args, Stream stream) {
  decoding::decode_with</*kBulk=*/false, /*kWindow=*/true>(args, stream);
}

}  // namespace minite::cuda
