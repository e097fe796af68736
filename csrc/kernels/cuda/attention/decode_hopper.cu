// Decoding on Hopper: three kernels that spread any batch evenly over the card, or one kernel where
// that is faster. The bits are the same.
#include "kernels/cuda/attention/decode_kernel.cuh"
#include "kernels/cuda/attention/decode_merge.cuh"
#include "kernels/cuda/attention/decode_pipeline.cuh"
#include "kernels/cuda/attention/decode_rotate.cuh"

namespace minite::cuda {
namespace {

using namespace decoding;

template <KvFormat kFormat, int kDim, int kQueries>
void decode_in_tasks(const DecodeArgs& args, Stream stream) {
  using Kernel = Pipeline<kFormat, kDim, kQueries>;
  const AttentionShape shape = args.input.shape;
  const int group = shape.heads / shape.kv_heads;
  const int teams = ceil_div(group, kMaxTeamHeads);
  const int blocks = Kernel::kResident * multiprocessors();
  // When the last prefix starts, the other blocks are half through theirs, on average.
  const int64_t fine_rows = ceil_div(blocks / 2, shape.kv_heads * teams);
  const Job job{args, Scratch(args.scratch, shape, args.max_pages), group, teams,
                static_cast<int>(std::min(fine_rows, args.input.rows))};
  launch_rotate<kFormat, kDim>(job, stream);
  launch("decode", decode_pipeline_kernel<Kernel>,
         {.grid = dim3(blocks),
          .block = Kernel::kThreads,
          .shared_bytes = sizeof(typename Kernel::Memory),
          .overlap = true,
          .leaves_room = true},
         stream, job);
  launch_merge<kDim>(job, stream);
}

// A few short contexts with nothing to widen gain less from tasks than the hand-overs cost. Many
// long ones of a 4-bit cache run at the power limit, where the streams' fewer instructions count.
bool prefers_one_kernel(const DecodeArgs& args) {
  const int64_t contexts = args.input.rows * args.input.shape.kv_heads;
  const int64_t tiles = ceil_div(args.max_pages * kPageTokens, kTileKeys);
  return args.input.shape.kv_format == KvFormat::kBf16
             ? tiles <= kShortTiles && 2 * contexts <= multiprocessors()
             : tiles > 8 * kLongChunkTiles && 2 * contexts > 3 * multiprocessors();
}

}  // namespace

void decode(const DecodeArgs& args, Stream stream) {
  if (args.input.rows == 0) return;
  const AttentionShape shape = args.input.shape;
  with_layout(shape, [&]<KvFormat kFormat, int kDim>() {
    if constexpr (kDim == kSliceDim<kDim>) {
      if constexpr (kFormat != KvFormat::kFp8) {
        if (prefers_one_kernel(args))
          return launch_decode<Decode<kFormat, kDim, true, false>>(args, stream);
      }
      shape.heads <= 4 * shape.kv_heads ? decode_in_tasks<kFormat, kDim, 1>(args, stream)
                                        : decode_in_tasks<kFormat, kDim, 2>(args, stream);
    } else {
      throw std::logic_error("decode: a head of two slices needs decode_windowed");
    }
  });
}

}  // namespace minite::cuda
