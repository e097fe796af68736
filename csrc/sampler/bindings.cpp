// torch.classes.minite.Sampler
#include <ATen/ops/cat.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "sampler/sampler.h"

namespace minite {
namespace {

using Self = const c10::intrusive_ptr<Sampler>&;

template <typename T>
at::Tensor to_tensor(const std::vector<T>& all, int64_t first) {
  const auto values = std::span(all).subspan(std::clamp<int64_t>(first, 0, std::ssize(all)));
  at::Tensor tensor = allocate({std::ssize(values)}, c10::CppTypeToScalarType<T>::value, c10::kCPU);
  std::ranges::copy(values, pointer<T>(tensor));
  return tensor;
}

c10::intrusive_ptr<Sampler> create(c10::intrusive_ptr<PackedStore> store,
                                   std::optional<int64_t> cache_tokens, int64_t max_batch,
                                   int64_t prefill_tokens, int64_t burst_steps, bool cuda_graphs,
                                   bool open) {
  return c10::make_intrusive<Sampler>(
      std::move(store),
      SamplerOptions{cache_tokens, max_batch, prefill_tokens, burst_steps, cuda_graphs, open});
}

std::vector<int64_t> add(Self self, std::vector<std::vector<int64_t>> prompts, int64_t n,
                         std::vector<int64_t> max_new_tokens, double temperature, double top_p,
                         int64_t top_k, int64_t seed, std::vector<int64_t> request_ids,
                         int64_t first_sample, std::vector<int64_t> stop_tokens,
                         std::vector<std::vector<int64_t>> stop_sequences, bool keep_routes,
                         int64_t free_bytes) {
  return self->add({std::move(prompts), n, std::move(max_new_tokens), temperature, top_p, top_k,
                    seed, std::move(request_ids), first_sample, std::move(stop_tokens),
                    std::move(stop_sequences), keep_routes},
                   free_bytes);
}

// Its ending, then its tokens, log-probs and entropy from token `first` on, and any routes.
using AnswerTensors = std::tuple<int64_t, std::vector<at::Tensor>>;

AnswerTensors tensors_of(const Answer& answer, int64_t first) {
  return {static_cast<int64_t>(answer.ending),
          {to_tensor(answer.tokens, first), to_tensor(answer.log_probs, first),
           to_tensor(answer.entropy, first)}};
}

AnswerTensors peek(Self self, int64_t id, int64_t first) {
  return tensors_of(self->answer(id), first);
}

AnswerTensors take(Self self, int64_t id) {
  const Answer answer = self->take(id);
  AnswerTensors tensors = tensors_of(answer, 0);
  if (!answer.routes.empty()) std::get<1>(tensors).push_back(at::cat(answer.routes));
  return tensors;
}

std::vector<int64_t> load(Self self) {
  const Scheduler& scheduler = self->scheduler();
  return {scheduler.num_running(), scheduler.num_waiting(), scheduler.used_pages() * kPageTokens};
}

std::vector<int64_t> stats(Self self) {
  const SamplerStats all = self->stats();
  return {all.steps, all.prefill_tokens, all.preemptions, all.cache_tokens, all.cache_bytes};
}

TORCH_LIBRARY_FRAGMENT(minite, library) {
  register_store_class();
  library.class_<Sampler>("Sampler")
      .def_static("create", &create)
      .def("add", &add)
      .def("reserve", &Sampler::reserve)
      .def("step", &Sampler::step)
      .def("peek", &peek)
      .def("take", &take)
      .def("skip_prefill", &Sampler::skip_prefill)
      .def("clear", &Sampler::clear)
      .def("load", &load)
      .def("release", &Sampler::release)
      .def("stats", &stats);
}

}  // namespace
}  // namespace minite
