#include "kernels/cuda/attention/decode_kernel.cuh"

namespace minite::cuda {

void decode(const DecodeArgs& args, Stream stream) { decoding::decode_with<true>(args, stream); }

}  // namespace minite::cuda
