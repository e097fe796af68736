// QK-norm, RoPE, the cache's rounding and the cache write, for whole sequences.
#include "kernels/cuda/attention/entries.h"
#include "kernels/cuda/attention/page.cuh"
#include "kernels/cuda/attention/rope.cuh"

namespace minite::cuda {
namespace {

constexpr int kThreads = 64;

// A block takes one token, and loads each round of heads while it works on the round before.
template <KvFormat kFormat, int kDim>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const __grid_constant__ RotateArgs args) {
  using Turn = Rope<kDim>;
  constexpr int kHeadsAtOnce = kThreads / Turn::kLanes;
  const QkvArgs& input = args.input;
  const int queries = input.shape.heads;
  const int kv_heads = input.shape.kv_heads;
  const int heads = queries + 2 * kv_heads;
  const int64_t row = blockIdx.x;
  const int mine = threadIdx.x / Turn::kLanes;
  Block16 next = Turn::load(input, row, min(mine, heads - 1));
  const int position = input.positions[row];
  const Turn rope(input, position);

  for (int first = 0; first < heads; first += kHeadsAtOnce) {
    const int head = first + mine;
    const Block16 x = next;
    if (head + kHeadsAtOnce < heads) next = Turn::load(input, row, head + kHeadsAtOnce);
    const Block16 turned = rope.turn(input, head, x, Turn::gain(input, head));
    if (head < queries) turned.store(args.q + (row * queries + head) * kDim + Turn::column());
    if (first + kHeadsAtOnce <= queries) continue;

    CachedBlock<kFormat, kDim> cached;
    cached.encode(turned);
    if (head < queries || head >= heads) continue;
    const bool values = head >= queries + kv_heads;
    const int kv_head = head - queries - (values ? kv_heads : 0);
    cached.rounded.store((values ? args.v : args.k) + (row * kv_heads + kv_head) * kDim +
                         Turn::column());
    if (args.cache == nullptr) continue;
    cached.store(*find_piece<kFormat, kDim>(args.cache, kv_heads, args.pages[row], kv_head, values),
                 values, position % kPageTokens);
  }
}

}  // namespace

void rotate(const RotateArgs& args, Stream stream) {
  with_layout(args.input.shape, [&]<KvFormat kFormat, int kDim>() {
    launch("rotate", rotate_kernel<kFormat, kDim>,
           {.grid = dim3(args.input.rows), .block = kThreads}, stream, args);
  });
}

}  // namespace minite::cuda
