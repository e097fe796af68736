// torch.classes.minite.Sampler
#include <ATen/ops/cat.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "sampler/sampler.h"

namespace minite {
namespace {

using Self = const c10::intrusive_ptr<Sampler>&;

template <typename T>
at::Tensor to_tensor(const std::vector<T>& values) {
  at::Tensor tensor = allocate({std::ssize(values)}, c10::CppTypeToScalarType<T>::value, c10::kCPU);
  std::ranges::copy(values, pointer<T>(tensor));
  return tensor;
}

c10::intrusive_ptr<Sampler> create(c10::intrusive_ptr<PackedStore> store,
                                   std::optional<int64_t> cache_tokens, int64_t max_batch,
                                   int64_t prefill_tokens, int64_t burst_steps, bool cuda_graphs) {
  return c10::make_intrusive<Sampler>(
      std::move(store),
      SamplerOptions{cache_tokens, max_batch, prefill_tokens, burst_steps, cuda_graphs});
}

void start(Self self, std::vector<std::vector<int64_t>> prompts, int64_t n,
           std::vector<int64_t> max_new_tokens, double temperature, double top_p, int64_t top_k,
           int64_t seed, std::vector<int64_t> request_ids, std::vector<int64_t> stop_tokens,
           int64_t free_bytes) {
  self->start({std::move(prompts), n, std::move(max_new_tokens), temperature, top_p, top_k, seed,
               std::move(request_ids), std::move(stop_tokens)},
              free_bytes);
}

// Tokens, log-probs, entropy and any routes of the first answer, then of the second, and so on.
std::vector<at::Tensor> finish(Self self) {
  std::vector<at::Tensor> tensors;
  for (const Answer& answer : self->finish()) {
    tensors.insert(tensors.end(), {to_tensor(answer.tokens), to_tensor(answer.log_probs),
                                   to_tensor(answer.entropy)});
    if (!answer.routes.empty()) tensors.push_back(at::cat(answer.routes));
  }
  return tensors;
}

std::vector<int64_t> stats(Self self) {
  const SamplerStats all = self->stats();
  return {all.steps, all.prefill_tokens, all.preemptions, all.cache_tokens, all.cache_bytes};
}

TORCH_LIBRARY_FRAGMENT(minite, library) {
  register_store_class();
  library.class_<Sampler>("Sampler")
      .def_static("create", &create)
      .def("start", &start)
      .def("skip_prefill", &Sampler::skip_prefill)
      .def("keep_routes", &Sampler::keep_routes)
      .def("advance", &Sampler::advance)
      .def("finish", &finish)
      .def("release", &Sampler::release)
      .def("stats", &stats);
}

}  // namespace
}  // namespace minite
