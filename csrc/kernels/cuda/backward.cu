// The row-wise steps of the backward pass. Each reads and writes its tensors once.
#include <cuda_fp8.h>

#include "format/fp8.h"
#include "kernels/cuda/families.h"
#include "kernels/cuda/log_softmax.cuh"

namespace minite::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kNormThreads = 512;
constexpr int kWideNormOctets = 4;

// A thread keeps the same columns for all of its block's rows, so the gain's gradient stays in
// registers until the end.
template <int kOctets>
__global__ void __launch_bounds__(kNormThreads, kOctets == 1 ? 2 : 1)
    norm_backward(NormBackwardArgs args) {
  const int k = static_cast<int>(args.k);
  const auto column = [](int j) { return static_cast<int>(j * blockDim.x + threadIdx.x) * kOctet; };
  const auto load = [&](const Bf16* row, int j) {
    return column(j) < k ? load_octet(row + column(j)) : uint4{};
  };
  constexpr int kWarps = kNormThreads / kWarpLanes;
  __shared__ float2 of_warps[2][kWarps];  // for even and odd turns, which saves a barrier
  const unsigned lane = threadIdx.x % kWarpLanes;
  Floats8 grad_gain[kOctets] = {};
  int turn = 0;
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x, turn ^= 1) {
    uint4 xs[kOctets];
    uint4 grads[kOctets];
    uint4 residuals[kOctets] = {};
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      xs[j] = load(args.x + row * k, j);
      grads[j] = load(args.grad_values + row * k, j);
      if (args.grad_residual != nullptr) residuals[j] = load(args.grad_residual + row * k, j);
      if (row + gridDim.x >= args.rows || column(j) >= k) continue;
      const int64_t next = (row + gridDim.x) * k + column(j);
      prefetch_sector(args.x + next);
      prefetch_sector(args.grad_values + next);
      if (args.grad_residual != nullptr) prefetch_sector(args.grad_residual + next);
    }
    float squares = 0;
    float dot = 0;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      const Floats8 x = widen_octet(xs[j]);
      const Floats8 grad = widen_octet(grads[j]);
      const Floats8 gain = widen_octet(load(args.gain, j));
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        squares = fmaf(x[i], x[i], squares);
        dot = fmaf(grad[i] * gain[i], x[i], dot);
      }
    }
    float2 sums{sum_lanes<kWarpLanes>(squares), sum_lanes<kWarpLanes>(dot)};
    if (lane == 0) of_warps[turn][threadIdx.x / kWarpLanes] = sums;
    __syncthreads();
    sums = lane % kWarps < blockDim.x / kWarpLanes ? of_warps[turn][lane % kWarps] : float2{};
    const float inverse_k = 1.0F / static_cast<float>(k);
    const float inverse_rms = rsqrtf(fmaf(sum_lanes<kWarps>(sums.x), inverse_k, args.epsilon));
    const float along = sum_lanes<kWarps>(sums.y) * inverse_k * inverse_rms;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      const Floats8 x = widen_octet(xs[j]);
      const Floats8 grad = widen_octet(grads[j]);
      const Floats8 gain = widen_octet(load(args.gain, j));
      Floats8 out = widen_octet(residuals[j]);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float unit = x[i] * inverse_rms;
        grad_gain[j][i] = fmaf(grad[i], unit, grad_gain[j][i]);
        out[i] = fmaf(fmaf(-unit, along, grad[i] * gain[i]), inverse_rms, out[i]);
      }
      if (column(j) < k) store_octet(args.grad_x + row * k + column(j), round_octet(out));
    }
  }
  // Through shared memory, so that a warp's atomics fall on neighbouring words.
  __shared__ Floats8 staged[kNormThreads];
#pragma unroll
  for (int j = 0; j < kOctets; ++j) {
    __syncthreads();
    staged[threadIdx.x] = grad_gain[j];
    __syncthreads();
    const int first = j * blockDim.x * kOctet;
    for (int i = threadIdx.x; i < blockDim.x * kOctet && first + i < k; i += blockDim.x) {
      atomicAdd(args.grad_gain + first + i, staged[i / kOctet][i % kOctet]);
    }
  }
}

__device__ __forceinline__ float quick_sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + exp2_approx(x * -kLog2OfE));
}

template <bool kGelu>
__global__ void __launch_bounds__(kThreads) swiglu_backward(SwiGluBackwardArgs args) {
  float largest = 0;
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    for (int64_t column = threadIdx.x * kOctet; column < args.k; column += kThreads * kOctet) {
      const int64_t at = 2 * row * args.k + column;
      Floats8 gate = load_floats(args.gate_up + at);
      Floats8 up = load_floats(args.gate_up + at + args.k);
      const Floats8 grad = load_floats(args.grad_values + row * args.k + column);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float sigmoid = quick_sigmoid(kGelu ? gelu_logit(gate[i]) : gate[i]);
        const float active = gate[i] * sigmoid;
        const float steep = kGelu ? active * gelu_logit_slope(gate[i]) : active;
        gate[i] = grad[i] * up[i] * fmaf(steep, 1.0F - sigmoid, sigmoid);
        up[i] = grad[i] * active;
      }
      largest = max_magnitude_of(max_magnitude_of(largest, gate), up);
      store_octet(args.grad_gate_up + at, round_octet(gate));
      store_octet(args.grad_gate_up + at + args.k, round_octet(up));
    }
  }
  // Rounding keeps order, so this is the amax of what was stored.
  if (args.amax != nullptr) raise_amax(args.amax, round_to_bf16(largest));
}

// The queries, the keys or the values of the fused projection.
struct HeadGroup {
  int first;
  int count;
  bool rotated;
  const Bf16* grad;
  const Bf16* gain;
  float* grad_gain;
};

constexpr int kPairedOctets = 2 * kOctet;
constexpr int kMaxHeadDim = kWarpLanes * kPairedOctets;

// Takes a head's gradient back through its RMS norm. The lanes of a group hold one head.
__device__ __forceinline__ void head_norm_backward(const QkvArgs& input, const Floats8 (&x)[2],
                                                   const Floats8 (&gain)[2], Floats8 (&grad)[2],
                                                   Floats8 (&grad_gain)[2]) {
  float squares = 0;
  float dot = 0;
#pragma unroll
  for (int e = 0; e < kPairedOctets; ++e) {
    const int h = e / kOctet;
    const int i = e % kOctet;
    squares = fmaf(x[h][i], x[h][i], squares);
    dot = fmaf(grad[h][i] * gain[h][i], x[h][i], dot);
  }
  const int lanes = input.shape.head_dim / kPairedOctets;
  for (int step = lanes / 2; step > 0; step /= 2) {
    squares += __shfl_xor_sync(group_mask(lanes), squares, step);
    dot += __shfl_xor_sync(group_mask(lanes), dot, step);
  }
  const float inverse_dim = 1.0F / static_cast<float>(input.shape.head_dim);
  const float inverse_rms = rsqrtf(fmaf(squares, inverse_dim, input.epsilon));
  const float along = dot * inverse_dim * inverse_rms;
#pragma unroll
  for (int e = 0; e < kPairedOctets; ++e) {
    const int h = e / kOctet;
    const int i = e % kOctet;
    const float unit = x[h][i] * inverse_rms;
    grad_gain[h][i] = fmaf(grad[h][i], unit, grad_gain[h][i]);
    grad[h][i] = fmaf(-unit, along, grad[h][i] * gain[h][i]) * inverse_rms;
  }
}

// A thread holds an octet from each half of a head, so it has both sides of its RoPE pairs.
__global__ void __launch_bounds__(kThreads, 2)
    rotate_backward(QkvArgs input, HeadGroup group, Bf16* grad_qkv) {
  const int dim = input.shape.head_dim;
  const int half = dim / 2;
  const int lanes = dim / kPairedOctets;
  const int column = threadIdx.x % lanes * kOctet;
  const int row_heads = input.shape.heads + 2 * input.shape.kv_heads;
  const int64_t heads = input.rows * group.count;
  const unsigned stride = gridDim.x * (kThreads / lanes);
  const auto row_of = [&](int64_t head) -> int64_t {
    return static_cast<unsigned>(head) / group.count;
  };
  const auto start_of = [&](int64_t head) {
    return (row_of(head) * (row_heads - group.count) + group.first + head) * dim;
  };
  Floats8 grad_gain[2] = {};
  for (int64_t head = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / lanes; head < heads;
       head += stride) {
    const int64_t row = row_of(head);
    const int64_t at = start_of(head) + column;
    const Bf16* from = group.grad + head * dim + column;
    Floats8 grad[2] = {load_floats(from), load_floats(from + half)};
    uint4 x[2] = {};
    if (group.gain != nullptr) {
      x[0] = load_octet(input.qkv + at);
      x[1] = load_octet(input.qkv + at + half);
    }
    if (const int64_t next = head + stride; next < heads) {
      prefetch_sector(group.grad + next * dim + 2 * column);
      if (group.gain != nullptr) prefetch_sector(input.qkv + start_of(next) + 2 * column);
    }
    if (group.rotated) {
      const float* angles = input.rope + int64_t{input.positions[row]} * dim + column;
      const Floats8 cosine = load_floats(angles);
      const Floats8 sine = load_floats(angles + half);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float low = grad[0][i];
        grad[0][i] = fmaf(grad[1][i], sine[i], low * cosine[i]);
        grad[1][i] = fmaf(-low, sine[i], grad[1][i] * cosine[i]);
      }
    }
    if (group.gain != nullptr) {
      const Bf16* gain = group.gain + column;
      head_norm_backward(input, {widen_octet(x[0]), widen_octet(x[1])},
                         {load_floats(gain), load_floats(gain + half)}, grad, grad_gain);
    }
    store_octet(grad_qkv + at, round_octet(grad[0]));
    store_octet(grad_qkv + at + half, round_octet(grad[1]));
  }
  if (group.gain == nullptr) return;

  __shared__ float staged[kThreads * kPairedOctets];  // [heads of the block, dim]
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    staged[threadIdx.x / lanes * dim + column + i] = grad_gain[0][i];
    staged[threadIdx.x / lanes * dim + half + column + i] = grad_gain[1][i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < dim; i += kThreads) {
    float sum = 0;
    for (int j = i; j < kThreads * kPairedOctets; j += dim) sum += staged[j];
    atomicAdd(group.grad_gain + i, sum);
  }
}

constexpr int kScoreOctets = 4;
constexpr int kScoreSpan = kThreads * kScoreOctets * kOctet;

// One block for each kScoreSpan logits of a row.
__global__ void __launch_bounds__(kThreads) score_backward(ScoreBackwardArgs args) {
  const int vocab = static_cast<int>(args.logits.vocab);
  const unsigned spans = ceil_div(vocab, kScoreSpan);
  const int64_t row = blockIdx.x / spans;
  const int first = blockIdx.x % spans * kScoreSpan;
  const Bf16* logits = args.logits.values + row * vocab;
  Bf16* out = args.grad_logits + row * vocab;
  const int chosen = args.tokens[row];
  const float inverse_temperature = 1.0F / args.temperature;
  const float log_sum_exp = args.log_sum_exp[row];
  const float factor = args.grad_log_probs[row] * inverse_temperature;
  const auto gradient = [&](int token, float logit) {
    const float probability = exp2_approx((logit * inverse_temperature - log_sum_exp) * kLog2OfE);
    return ((token == chosen ? 1.0F : 0.0F) - probability) * factor;
  };

  if (!rows_are_aligned(args.logits.values, vocab) || !rows_are_aligned(args.grad_logits, vocab)) {
    for (int token = first + threadIdx.x; token < min(first + kScoreSpan, vocab);
         token += kThreads) {
      out[token] = to_bf16(gradient(token, to_float(logits[token])));
    }
    return;
  }
  const auto start = [&](int j) { return first + (j * kThreads + int(threadIdx.x)) * kOctet; };
  uint4 octets[kScoreOctets] = {};
#pragma unroll
  for (int j = 0; j < kScoreOctets; ++j) {
    if (start(j) < vocab) octets[j] = load_octet(logits + start(j));
  }
#pragma unroll
  for (int j = 0; j < kScoreOctets; ++j) {
    Floats8 values = widen_octet(octets[j]);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = gradient(start(j) + i, values[i]);
    if (start(j) < vocab) store_octet(out + start(j), round_octet(values));
  }
}

constexpr int kCastThreads = 128;
constexpr int kCastTile = 128;
constexpr int kCastRows = 16;

__device__ __forceinline__ uint32_t four_e4m3(const float* x, float scale) {
  return __nv_fp8x4_e4m3(float4{x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale}).__x;
}

// Byte `index` of each of four words.
__device__ __forceinline__ uint32_t gather_bytes(const uint32_t* words, int index) {
  const unsigned selector = index < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(words[0], words[1], selector),
                     __byte_perm(words[2], words[3], selector), index % 2 == 0 ? 0x5410 : 0x7632);
}

// A thread turns 16 rows of 8 values over in its registers. A warp is 8 threads wide and 4 high,
// so both copies are written in runs of 64 bytes.
template <bool kSwiGlu>
__global__ void __launch_bounds__(kCastThreads) cast_tiles(Fp8CastArgs args, unsigned row_tiles) {
  const float amax = *args.amax;
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.multiplier = fp8_multiplier(amax);
  const unsigned lane = threadIdx.x % kWarpLanes;
  const unsigned warp = threadIdx.x / kWarpLanes;
  const int64_t column =
      int64_t{blockIdx.x % row_tiles} * kCastTile + (warp % 2 * 8 + lane % 8) * kOctet;
  const int64_t top =
      int64_t{blockIdx.x / row_tiles} * kCastTile + (warp / 2 * 4 + lane / 8) * kCastRows;
  if (column >= args.k) return;

  // The row of x behind each of this thread's 16, or -1.
  int sources[kCastRows];
#pragma unroll
  for (int r = 0; r < kCastRows; ++r) {
    if (args.sources != nullptr) {
      sources[r] = top < args.padded_rows ? args.sources[top + r] : -1;
    } else {
      sources[r] = top + r < args.rows ? static_cast<int>(top) + r : -1;
    }
  }
  uint4 octets[kCastRows] = {};
  uint4 ups[kCastRows] = {};
#pragma unroll
  for (int r = 0; r < kCastRows; ++r) {
    const Bf16* x = args.x + sources[r] * args.k * (kSwiGlu ? 2 : 1) + column;
    if (sources[r] >= 0) octets[r] = load_octet(x);
    if (kSwiGlu && sources[r] >= 0) ups[r] = load_octet(x + args.k);
  }
  const float scale = fp8_encode_scale(amax);
  uint32_t words[2][kCastRows];
#pragma unroll
  for (int r = 0; r < kCastRows; ++r) {
    Floats8 x = widen_octet(octets[r]);
    if constexpr (kSwiGlu) {
      const Floats8 up = widen_octet(ups[r]);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) x[i] = x[i] * quick_sigmoid(x[i]) * up[i];
    }
    words[0][r] = four_e4m3(x.values, scale);
    words[1][r] = four_e4m3(x.values + 4, scale);
    if (args.plain != nullptr && sources[r] >= 0) {
      *reinterpret_cast<uint2*>(args.plain + sources[r] * args.k + column) = {words[0][r],
                                                                              words[1][r]};
    }
  }
  if (args.transposed == nullptr || top >= args.padded_rows) return;
#pragma unroll
  for (int c = 0; c < kOctet; ++c) {
    const uint32_t* down = words[c / 4];
    *reinterpret_cast<uint4*>(args.transposed + (column + c) * args.padded_rows + top) = {
        gather_bytes(down, c % 4), gather_bytes(down + 4, c % 4), gather_bytes(down + 8, c % 4),
        gather_bytes(down + 12, c % 4)};
  }
}

constexpr int kWidenQuads = 4;

// A thread takes fours of values, so that a warp's stores are one run.
__global__ void __launch_bounds__(kThreads) widen_values(WidenArgs args) {
  const auto place = [](int j) {
    return (int64_t{blockIdx.x} * kWidenQuads + j) * kThreads + threadIdx.x;
  };
  auto* out = reinterpret_cast<float4*>(args.out);
  uint2 parts[kWidenQuads] = {};
  float4 totals[kWidenQuads] = {};
#pragma unroll
  for (int j = 0; j < kWidenQuads; ++j) {
    if (4 * place(j) >= args.count) continue;
    parts[j] = reinterpret_cast<const uint2*>(args.x)[place(j)];
    if (args.add) totals[j] = out[place(j)];
  }
#pragma unroll
  for (int j = 0; j < kWidenQuads; ++j) {
    if (4 * place(j) >= args.count) continue;
    const Floats8 x = widen_octet({parts[j].x, parts[j].y, 0, 0});
    out[place(j)] = {totals[j].x + x[0], totals[j].y + x[1], totals[j].z + x[2],
                     totals[j].w + x[3]};
  }
}

constexpr int kRoundThreads = 128;

__global__ void __launch_bounds__(kRoundThreads) round_blocks(RoundArgs args) {
  const int64_t block = int64_t{blockIdx.x} * kRoundThreads + threadIdx.x;
  if (block < args.rows * args.k / kBlockSize) round_block(args, block);
}

class CudaBackwardKernels final : public BackwardKernels {
 public:
  void norm(const NormBackwardArgs& args, Stream stream) const override {
    constexpr int kNarrow = kNormThreads * kOctet;
    if (args.k > kNarrow * kWideNormOctets) {
      throw std::runtime_error("norm backward: CUDA takes widths up to " +
                               std::to_string(kNarrow * kWideNormOctets) + ", got " +
                               std::to_string(args.k));
    }
    const bool wide = args.k > kNarrow;
    const auto kernel = wide ? norm_backward<kWideNormOctets> : norm_backward<1>;
    const int warps =
        ceil_div(static_cast<int>(args.k), (wide ? kWideNormOctets : 1) * kOctet * kWarpLanes);
    launch("norm backward", kernel, one_wave(kernel, warps * kWarpLanes, args.rows), stream, args);
  }

  void swiglu(const SwiGluBackwardArgs& args, Stream stream) const override {
    const auto kernel = args.gelu ? swiglu_backward<true> : swiglu_backward<false>;
    launch("swiglu backward", kernel, one_wave(kernel, kThreads, args.rows), stream, args);
  }

  void rotate(const RotateBackwardArgs& args, Stream stream) const override {
    const QkvArgs& input = args.input;
    const auto [heads, kv_heads, dim, kv_format, window] = input.shape;
    if (dim < kPairedOctets || kMaxHeadDim % dim != 0) {
      throw std::runtime_error(
          "rotate backward: CUDA takes head sizes that are powers of two from 16 to 512, got " +
          std::to_string(dim));
    }
    for (const HeadGroup& group :
         {HeadGroup{0, heads, true, args.grad_q, input.q_gain, args.grad_q_gain},
          HeadGroup{heads, kv_heads, true, args.grad_k, input.k_gain, args.grad_k_gain},
          HeadGroup{heads + kv_heads, kv_heads, false, args.grad_v, nullptr, nullptr}}) {
      const int64_t blocks = ceil_div(input.rows * group.count * dim, kThreads * kPairedOctets);
      launch("rotate backward", rotate_backward, one_wave(rotate_backward, kThreads, blocks),
             stream, input, group, args.grad_qkv);
    }
  }

  void score(const ScoreBackwardArgs& args, Stream stream) const override {
    const int64_t blocks = args.logits.rows * ceil_div(args.logits.vocab, kScoreSpan);
    launch("score backward", score_backward,
           {.grid = static_cast<unsigned>(blocks), .block = kThreads}, stream, args);
  }

  void widen(const WidenArgs& args, Stream stream) const override {
    const int64_t grid = ceil_div(args.count, 4 * kWidenQuads * kThreads);
    launch("widen", widen_values, {.grid = static_cast<unsigned>(grid), .block = kThreads}, stream,
           args);
  }

  void round(const RoundArgs& args, Stream stream) const override {
    const int64_t grid = ceil_div(args.rows * args.k / kBlockSize, kRoundThreads);
    launch("round", round_blocks, {.grid = static_cast<unsigned>(grid), .block = kRoundThreads},
           stream, args);
  }

  void cast_fp8(const Fp8CastArgs& args, Stream stream) const override {
    // At least one tile, which writes the multiplier.
    const int64_t rows = std::max({args.rows, args.padded_rows, int64_t{1}});
    const auto row_tiles = static_cast<unsigned>(ceil_div(args.k, kCastTile));
    const auto blocks = static_cast<unsigned>(ceil_div(rows, kCastTile) * row_tiles);
    launch("cast_fp8", args.swiglu ? cast_tiles<true> : cast_tiles<false>,
           {.grid = blocks, .block = kCastThreads}, stream, args, row_tiles);
  }
};

}  // namespace

const BackwardKernels& backward_kernels() {
  static const CudaBackwardKernels kernels;
  return kernels;
}

}  // namespace minite::cuda
