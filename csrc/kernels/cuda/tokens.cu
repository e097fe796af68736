// Embedding look-up, scoring and token choice, one block for each row.
#include "kernels/cuda/families.h"
#include "kernels/cuda/log_softmax.cuh"

namespace minite::cuda {
namespace {

constexpr int kEmbedThreads = 256;

__global__ void __launch_bounds__(kEmbedThreads) embed_rows(EmbedArgs args) {
  release_dependents();
  const int64_t token = args.tokens[blockIdx.x];
  const Bf16* from = args.table + token * args.width;
  Bf16* to = args.out + blockIdx.x * args.width;
  if (rows_are_aligned(args.table, args.width) && rows_are_aligned(args.out, args.width)) {
    for (int64_t i = threadIdx.x * kOctet; i < args.width; i += kEmbedThreads * kOctet) {
      store_octet(to + i, token < 0 ? uint4{} : load_octet(from + i));
    }
    return;
  }
  for (int64_t i = threadIdx.x; i < args.width; i += kEmbedThreads) {
    to[i] = token < 0 ? Bf16{} : from[i];
  }
}

__global__ void __launch_bounds__(kLogitThreads, 2) score_rows(ScoreArgs args) {
  const LogitRow row(args.logits, blockIdx.x);
  const LogSoftmax softmax(row, args.temperature);
  if (threadIdx.x != 0) return;
  args.log_probs[blockIdx.x] = softmax.log_prob(row[args.tokens[blockIdx.x]]);
  args.entropy[blockIdx.x] = softmax.entropy();
  args.log_sum_exp[blockIdx.x] = softmax.log_sum_exp();
}

// A BF16 logit as 16 bits that order as the logits do, with both zeros equal.
__device__ __forceinline__ uint32_t rank_of(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0F) >> 16;
  return bits ^ (bits >= 0x8000U ? 0xFFFFU : 0x8000U);
}

// The highest rank at which the weights of the logits from there up reach wanted(total weight),
// found a byte at a time. Weights are integers, so the order of the atomics does not matter.
template <typename Weight, typename Wanted>
__device__ __forceinline__ uint32_t find_rank(const LogitRow& row, uint32_t* histogram,
                                              Weight weight, Wanted wanted) {
  constexpr uint32_t kBins = 256;
  __shared__ uint32_t bins[kBins];
  __shared__ uint32_t found_bin;
  __shared__ uint32_t still_wanted;
  const uint32_t lane = threadIdx.x % kWarpLanes;
  uint32_t prefix = 0;
  uint32_t needed = 0;
#pragma unroll 1
  for (int shift = 8; shift >= 0; shift -= 8) {
    // Each lane has its own copy of the histogram, in its own bank: most logits share a few bins.
    for (uint32_t i = threadIdx.x; i < kBins * kWarpLanes; i += kLogitThreads) histogram[i] = 0;
    __syncthreads();
    row.for_each([&](int, float logit) {
      const uint32_t bin = (rank_of(logit) >> shift) - prefix * kBins;
      if (bin < kBins) atomicAdd(&histogram[bin * kWarpLanes + lane], weight(logit));
    });
    __syncthreads();
    const uint32_t bin = threadIdx.x;
    if (bin < kBins) {
      uint32_t sum = 0;
      for (uint32_t i = 0; i < kWarpLanes; ++i) sum += histogram[bin * kWarpLanes + (i ^ lane)];
      bins[bin] = sum;
    }
    __syncthreads();
    if (bin < kBins) {
      uint32_t total = 0;
      uint32_t above = 0;
#pragma unroll 8
      for (uint32_t i = 0; i < kBins; ++i) {
        total += bins[i];
        above += i > bin ? bins[i] : 0;
      }
      if (shift > 0) needed = max(min(wanted(total), total), 1U);
      if (above < needed && (above + bins[bin] >= needed || bin == 0)) {
        found_bin = bin;
        still_wanted = needed - above;
      }
    }
    __syncthreads();
    prefix = prefix * kBins + found_bin;
    needed = still_wanted;
  }
  return prefix;
}

// The rank of the last token that top-k and then top-p keep; 0 keeps all.
__device__ __forceinline__ uint32_t lowest_kept_rank(const LogitRow& row, const LogSoftmax& softmax,
                                                     const SamplingParams& params) {
  __shared__ uint32_t histogram[256 * kWarpLanes];
  uint32_t lowest = 0;
  if (params.top_k > 0 && params.top_k < row.vocab()) {
    lowest = find_rank(
        row, histogram, [](float) { return 1U; },
        [&](uint32_t) { return static_cast<uint32_t>(params.top_k); });
  }
  if (params.top_p < 1.0F) {
    const float units = 0x1p31F / softmax.total_mass();
    lowest = find_rank(
        row, histogram,
        [&](float logit) {
          return rank_of(logit) < lowest ? 0U : __float2uint_rn(softmax.mass(logit) * units);
        },
        [&](uint32_t total) { return __float2uint_ru(params.top_p * static_cast<float>(total)); });
  }
  return lowest;
}

// A bid's top half is its strength and its bottom half names the bidder, lowest first on a tie.
__device__ __forceinline__ uint64_t make_bid(float strength, int bidder) {
  return (uint64_t{__float_as_uint(strength)} << 32) | ~static_cast<uint32_t>(bidder);
}

// The bidder with the highest bid in the block, or 0 if nobody bids.
__device__ __forceinline__ int winner(uint64_t bid) {
  bid = across_block(bid, uint64_t{0}, [](uint64_t a, uint64_t b) { return max(a, b); });
  return bid == 0 ? 0 : static_cast<int>(~static_cast<uint32_t>(bid));
}

// Mass over an exponential variate: the highest such bid is a draw in proportion to mass.
__device__ __forceinline__ uint64_t random_bid(float mass, uint64_t key, int bidder) {
  const float uniform = (static_cast<float>(draw_bits(key, bidder) >> 16) + 0.5F) * 0x1p-48F;
  return make_bid(mass / -log1pf(-fminf(uniform, 0x1.fffffep-1F)), bidder);
}

// Draws a thread by the mass of its logits, then one of those logits, so that only a few hundred
// are read again.
__device__ __forceinline__ int draw_token(const LogitRow& row, const LogSoftmax& softmax,
                                          uint32_t lowest_rank, uint64_t key) {
  const auto kept_mass = [&](float logit) {
    return rank_of(logit) < lowest_rank ? 0.0F : softmax.mass(logit);
  };
  float own_mass = softmax.own_mass();
  if (lowest_rank > 0) {
    own_mass = 0;
    row.for_each([&](int, float logit) { own_mass += kept_mass(logit); });
  }
  const int thread = static_cast<int>(threadIdx.x);
  const int owner = winner(random_bid(own_mass, draw_bits(key, 0), thread));

  uint64_t bid = 0;
  for (int token = thread / kOctet * LogitRow::kStride + owner * kOctet + thread % kOctet;
       token < row.vocab(); token += kLogitThreads / kOctet * LogitRow::kStride) {
    bid = max(bid, random_bid(kept_mass(row[token]), draw_bits(key, 1), token));
  }
  return winner(bid);
}

__device__ __forceinline__ int largest_token(const LogitRow& row, const LogSoftmax& softmax) {
  uint64_t bid = 0;
  if (softmax.owns_largest()) {
    row.for_each([&](int token, float logit) {
      if (logit == softmax.largest()) bid = max(bid, make_bid(1.0F, token));
    });
  }
  return winner(bid);
}

__global__ void __launch_bounds__(kLogitThreads) choose_tokens(ChooseArgs args) {
  wait_for_inputs();
  const int32_t position = args.positions[blockIdx.x];
  const SamplingParams params = args.params[blockIdx.x];
  const uint64_t key = draw_bits(args.keys[blockIdx.x], position);
  if (position < 0) return;

  const LogitRow row(args.logits, blockIdx.x);
  const bool greedy = params.temperature == 0.0F;
  const LogSoftmax softmax(row, greedy ? 1.0F : params.temperature);
  const int token = greedy ? largest_token(row, softmax)
                           : draw_token(row, softmax, lowest_kept_rank(row, softmax, params), key);
  // The barriers above come after every thread's read of the position, which this overwrites.
  if (threadIdx.x == 0) {
    advance_row(args, blockIdx.x, token, softmax.log_prob(row[token]), softmax.entropy());
  }
}

class CudaTokenKernels final : public TokenKernels {
 public:
  // Without overlap: this launch is the full barrier between one decode step and the next.
  void embed(const EmbedArgs& args, Stream stream) const override {
    launch("embed", embed_rows, {.grid = static_cast<unsigned>(args.rows), .block = kEmbedThreads},
           stream, args);
  }

  void score(const ScoreArgs& args, Stream stream) const override {
    launch("score", score_rows,
           {.grid = static_cast<unsigned>(args.logits.rows), .block = kLogitThreads}, stream, args);
  }

  void choose(const ChooseArgs& args, Stream stream) const override {
    launch(
        "choose", choose_tokens,
        {.grid = static_cast<unsigned>(args.logits.rows), .block = kLogitThreads, .overlap = true},
        stream, args);
  }
};

}  // namespace

const TokenKernels& token_kernels() {
  static const CudaTokenKernels kernels;
  return kernels;
}

}  // namespace minite::cuda
