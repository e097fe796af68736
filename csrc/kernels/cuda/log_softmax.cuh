// The log-softmax of one row of logits by one block. Scoring and sampling both call it, with the
// same block size, which is what gives them the same bits.
#pragma once

#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/octet.cuh"
#include "kernels/token_kernels.h"

namespace minite::cuda {

inline constexpr int kLogitThreads = 512;

inline constexpr float kLog2OfE = 1.4426950408889634F;

// Octet i of a row belongs to thread i % kLogitThreads, however the row is aligned.
class LogitRow {
 public:
  static constexpr int kBatch = 4;
  static constexpr int kStride = kLogitThreads * kOctet;
  static constexpr int kBatchStride = kBatch * kStride;

  struct Batch {
    uint4 octets[kBatch];
  };

  __device__ LogitRow(const Logits& logits, int64_t row)
      : values_(logits.values + row * logits.vocab),
        vocab_(static_cast<int>(logits.vocab)),
        aligned_(rows_are_aligned(logits.values, logits.vocab)) {}

  __device__ int vocab() const { return vocab_; }
  __device__ float operator[](int token) const { return to_float(values_[token]); }

  // Calls visit(first token, batch) on this thread's logits, in order. Past the end they are -inf.
  template <typename Visit>
  __device__ __forceinline__ void for_each_batch(Visit visit) const {
    int first = static_cast<int>(threadIdx.x) * kOctet;
    Batch next = load(first);
    for (; first < vocab_; first += kBatchStride) {
      const Batch batch = next;
      next = load(first + kBatchStride);
      visit(first, batch);
    }
  }

  // Calls visit(token, logit) likewise.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_batch([&](int first, const Batch& batch) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const Floats8 logits = widen_octet(batch.octets[j]);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) visit(first + j * kStride + i, logits[i]);
      }
    });
  }

 private:
  static constexpr uint32_t kMinusInfinity = 0xFF80;
  static constexpr uint32_t kPadding = kMinusInfinity * 0x10001U;

  static __device__ __noinline__ uint4 gather(const Bf16* from, int count) {
    const auto bits = [&](int i) { return i < count ? uint32_t{from[i].bits} : kMinusInfinity; };
    const auto word = [&](int i) { return bits(i) | (bits(i + 1) << 16); };
    return {word(0), word(2), word(4), word(6)};
  }

  __device__ __forceinline__ Batch load(int first) const {
    Batch batch;
    if (aligned_) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int at = first + j * kStride;
        batch.octets[j] = {kPadding, kPadding, kPadding, kPadding};
        if (at < vocab_) batch.octets[j] = load_octet(values_ + at);
      }
    } else {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int at = first + j * kStride;
        batch.octets[j] = gather(values_ + at, vocab_ - at);
      }
    }
    return batch;
  }

  const Bf16* values_;
  int vocab_;
  bool aligned_;
};

// A logit's mass is exp((logit - the row's largest) / temperature).
class LogSoftmax {
 public:
  // All threads of the block must call it. A NaN or +inf logit makes every result NaN.
  __device__ __forceinline__ LogSoftmax(const LogitRow& row, float temperature)
      : inverse_temperature_(1.0F / temperature), slope_(inverse_temperature_ * kLog2OfE) {
    row.for_each_batch([&](int, const LogitRow::Batch& batch) { add(batch); });
    own_largest_ = largest_;
    rebase(across_block(largest_, kFloor, [](float a, float b) { return fmaxf(a, b); }));
    total_ = sum_across_block(own_mass_);
    moment_ = sum_across_block(moment_);
  }

  __device__ float mass(float logit) const { return exp2_approx((logit - largest_) * slope_); }
  __device__ float total_mass() const { return total_; }
  __device__ float own_mass() const { return own_mass_; }  // of this thread's logits
  __device__ float largest() const { return largest_; }
  __device__ bool owns_largest() const { return own_largest_ == largest_; }

  __device__ float log_prob(float logit) const {
    return (logit - largest_) * inverse_temperature_ - logf(total_);
  }
  __device__ float entropy() const {
    return logf(total_) - (moment_ / total_) * inverse_temperature_;
  }
  __device__ float log_sum_exp() const { return largest_ * inverse_temperature_ + logf(total_); }

 private:
  // Stands in for -inf, whose product with a mass of zero would make the entropy NaN.
  static constexpr float kFloor = -0x1p100F;

  __device__ __forceinline__ void rebase(float largest) {
    const float shift = largest_ - largest;
    const float factor = exp2_approx(shift * slope_);
    moment_ = fmaf(own_mass_, shift, moment_) * factor;
    own_mass_ *= factor;
    largest_ = largest;
  }

  __device__ __forceinline__ void add(LogitRow::Batch batch) {
    const __nv_bfloat162 floor = __float2bfloat162_rn(kFloor);
    __nv_bfloat162 top = floor;
    const auto limit = [&](uint32_t word) {
      top = __hmax2(top, as_pair(word));
      return as_word(__hmax2_nan(floor, as_pair(word)));
    };
#pragma unroll
    for (uint4& octet : batch.octets) {
      octet = {limit(octet.x), limit(octet.y), limit(octet.z), limit(octet.w)};
    }
    rebase(fmaxf(largest_, fmaxf(__low2float(top), __high2float(top))));
#pragma unroll
    for (const uint4& octet : batch.octets) {
      const Floats8 logits = widen_octet(octet);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float weight = mass(logits[i]);
        own_mass_ += weight;
        moment_ = fmaf(weight, logits[i] - largest_, moment_);
      }
    }
  }

  float inverse_temperature_;
  float slope_;
  float largest_ = kFloor;
  float own_largest_ = kFloor;
  float own_mass_ = 0;
  float total_ = 0;
  float moment_ = 0;  // the sum of mass * (logit - largest)
};

}  // namespace minite::cuda
