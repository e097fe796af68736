#include "ops/attention/key_jobs.h"

#include <algorithm>
#include <vector>

namespace minite {

// A job's queries lie within one span of rows. Jobs then take about equally long, and those that
// run together find their queries in the L2 cache.
at::Tensor plan_key_jobs(std::span<const RaggedSequence> sequences, c10::Device device) {
  constexpr int32_t kSpanRows = 1024;
  std::vector<KeyJob> jobs;
  int32_t first = 0;
  for (auto sequence = sequences.begin(); sequence != sequences.end(); ++sequence) {
    const int32_t end_key = first + sequence->rows;
    int32_t end_row = end_key;
    for (auto next = sequence + 1;
         next != sequences.end() && next->prefix_rows > 0 && next->prefix_first == first; ++next) {
      end_row += next->rows;
    }
    for (int32_t key = first; key < end_key; key += kJobKeys) {
      for (int32_t row = key / kJobRowStep * kJobRowStep; row < end_row;
           row = jobs.back().end_row) {
        jobs.push_back({key, std::min(key + kJobKeys, end_key), row,
                        std::min((row / kSpanRows + 1) * kSpanRows, end_row)});
      }
    }
    first = end_key;
  }
  std::ranges::stable_sort(jobs, {}, [](const KeyJob& job) { return job.first_row / kSpanRows; });
  std::vector<int32_t> fields;
  fields.reserve(4 * jobs.size());
  for (const KeyJob& job : jobs) {
    fields.insert(fields.end(), {job.first_key, job.end_key, job.first_row, job.end_row});
  }
  return upload(fields, device).view({std::ssize(jobs), 4});
}

Heads run_key_jobs(const Engine& engine, const AttentionBackwardInput& input,
                   const at::Tensor& jobs) {
  const auto& [q, k, v] = input.heads;
  const int64_t rows = q.size(0);
  const AttentionShape shape{static_cast<int>(q.size(1)), static_cast<int>(k.size(1)),
                             static_cast<int>(q.size(2))};
  const at::Tensor scratch =
      allocate({gradient_scratch_floats(shape, rows)}, at::kFloat, engine.device);
  const at::Tensor grad_q = allocate(q.sizes(), at::kBFloat16, engine.device);
  const at::Tensor sums =
      allocate_zeros({2, rows, shape.kv_heads, shape.head_dim}, at::kFloat, engine.device);
  engine.kernels->attend_backward({.shape = shape,
                                   .rows = rows,
                                   .num_jobs = jobs.size(0),
                                   .jobs = pointer<KeyJob>(jobs),
                                   .q = pointer<Bf16>(q),
                                   .k = pointer<Bf16>(k),
                                   .v = pointer<Bf16>(v),
                                   .out = pointer<Bf16>(input.result.out),
                                   .log_sum_exp = pointer<float>(input.result.log_sum_exp),
                                   .grad_out = pointer<Bf16>(input.grad_out),
                                   .scratch = pointer<float>(scratch),
                                   .grad_q = pointer<Bf16>(grad_q),
                                   .grad_k = pointer<float>(sums[0]),
                                   .grad_v = pointer<float>(sums[1])},
                                  engine.stream());
  const at::Tensor rounded = sums.to(at::kBFloat16);
  return {grad_q, rounded[0], rounded[1]};
}

}  // namespace minite
