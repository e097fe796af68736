#include <algorithm>

#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

constexpr int kDim = kGradientHeadDim;

float dot(const Bf16* a, const Bf16* b) {
  float sum = 0;
  for (int i = 0; i < kDim; ++i) sum += to_float(a[i]) * to_float(b[i]);
  return sum;
}

void add_pair(const AttendBackwardArgs& args, int64_t key, int64_t row, int head) {
  const AttentionShape shape = args.shape;
  const int64_t q = (row * shape.heads + head) * kDim;
  const int64_t k = (key * shape.kv_heads + head / (shape.heads / shape.kv_heads)) * kDim;
  const float scale = 1.0F / std::sqrt(float{kDim});
  const float weight =
      std::exp(scale * dot(args.q + q, args.k + k) - args.log_sum_exp[head * args.rows + row]);
  const float grad_score =
      scale * weight * (dot(args.grad_out + q, args.v + k) - dot(args.grad_out + q, args.out + q));
  for (int i = 0; i < kDim; ++i) {
    args.scratch[q + i] += grad_score * to_float(args.k[k + i]);
    args.grad_k[k + i] += grad_score * to_float(args.q[q + i]);
    args.grad_v[k + i] += weight * to_float(args.grad_out[q + i]);
  }
}

}  // namespace

void attend_backward(const AttendBackwardArgs& args, Stream /*stream*/) {
  const int64_t size = args.rows * args.shape.heads * kDim;
  std::fill_n(args.scratch, size, 0.0F);
  for (const KeyJob* job = args.jobs; job != args.jobs + args.num_jobs; ++job) {
    for (int32_t key = job->first_key; key < job->end_key; ++key) {
      for (int32_t row = std::max(key, job->first_row); row < job->end_row; ++row) {
        for (int head = 0; head < args.shape.heads; ++head) add_pair(args, key, row, head);
      }
    }
  }
  std::transform(args.scratch, args.scratch + size, args.grad_q,
                 [](float sum) { return to_bf16(sum); });
}

}  // namespace minite::reference
