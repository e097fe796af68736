#include "sampler/burst_runner.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <bit>

#include "model/inference.h"
#include "ops/runtime/profile.h"
#include "sampler/scheduler.h"

namespace minite {
namespace {

template <typename T>
T* at_offset(const at::Tensor& bytes, int64_t offset) {
  return reinterpret_cast<T*>(pointer<uint8_t>(bytes) + offset);
}

// Attention launches blocks for the table's whole width, so the width follows the longest row. It
// grows in few steps, because each width needs graphs of its own.
int64_t table_width(std::span<const BurstRow> rows) {
  size_t pages = kLeastTablePages;
  for (const BurstRow& row : rows) pages = std::max(pages, row.pages.size());
  return static_cast<int64_t>(std::bit_ceil(pages));
}

}  // namespace

// Byte offsets into the state. The host writes up to `out_tokens` and reads from `counts` on.
struct BurstRunner::Layout {
  Layout(int64_t num_rows, int64_t width, int64_t steps) : rows(num_rows), pages(width) {
    const auto take = [this](int64_t num_bytes) {
      constexpr int64_t kAlignment = 64;
      return std::exchange(end, end + (num_bytes + kAlignment - 1) / kAlignment * kAlignment);
    };
    const int64_t column = rows * int64_t{sizeof(int32_t)};
    params = take(rows * int64_t{sizeof(SamplingParams)});
    stop_tokens = take(column * kRowStopTokens);
    keys = take(rows * int64_t{sizeof(uint64_t)});
    last_positions = take(column);
    page_table = take(column * pages);
    tokens = take(column);
    positions = take(column);
    counts = take(column);
    out_tokens = take(column * steps);
    out_log_probs = take(column * steps);
    out_entropy = take(column * steps);
  }

  int64_t rows, pages;
  int64_t params, stop_tokens, keys, last_positions, page_table, tokens, positions, counts;
  int64_t out_tokens, out_log_probs, out_entropy;
  int64_t end = 0;
};

BurstRunner::BurstRunner(const Decoder& decoder, BurstLimits limits, bool use_graphs)
    : decoder_(decoder),
      limits_(limits),
      graphs_(use_graphs ? make_graph_set(decoder.engine.device) : nullptr) {
  const c10::Device device = decoder.engine.device;
  routes_ = allocate_routes(decoder, limits.rows);
  scratch_ = allocate({decoder.engine.kernels->attention.decode_scratch_bytes(
                          decoder.config.attention, limits.rows, limits.pages)},
                      at::kByte, device);
  state_ = allocate_zeros({Layout(limits.rows, limits.pages, limits.steps).end}, at::kByte, device);
  host_state_ = device.is_cpu()
                    ? state_
                    : at::empty(state_.sizes(), at::dtype(at::kByte).pinned_memory(true)).zero_();
}

std::vector<BurstOutput> BurstRunner::run(std::span<const BurstRow> rows, int64_t steps,
                                          const at::Tensor& cache) {
  const Layout layout(graphs_ ? bucket_for(std::ssize(rows)) : std::ssize(rows),
                      std::min(table_width(rows), limits_.pages), limits_.steps);
  const bool remote = !state_.is_cpu();
  write_rows(layout, rows);
  if (remote) {
    state_.slice(0, 0, layout.out_tokens)
        .copy_(host_state_.slice(0, 0, layout.out_tokens), /*non_blocking=*/true);
  }
  const std::vector<at::Tensor> routes = launch_steps(layout, steps, cache);
  if (remote) {
    // This waits for the stream, so the next burst may write the pinned memory again.
    host_state_.slice(0, layout.counts, layout.end)
        .copy_(state_.slice(0, layout.counts, layout.end));
  }
  std::vector<BurstOutput> outputs = read_rows(layout, std::ssize(rows));
  if (routes.empty()) return outputs;
  const at::Tensor all = at::stack(routes).cpu();
  for (int64_t i = 0; i < std::ssize(outputs); ++i) {
    outputs[i].routes = all.select(2, i).narrow(0, 0, std::ssize(outputs[i].tokens));
  }
  return outputs;
}

void BurstRunner::write_rows(const Layout& layout, std::span<const BurstRow> rows) const {
  const auto column = [&](int64_t offset) { return at_offset<int32_t>(host_state_, offset); };
  // Unused entries name page 0, so that a kernel may fetch ahead of a row's end.
  std::fill_n(column(layout.page_table), layout.rows * layout.pages, 0);
  for (int64_t i = 0; i < layout.rows; ++i) {
    const BurstRow row = i < std::ssize(rows) ? rows[i] : BurstRow{-1, -1, -1, 0, {}};
    SamplingParams& params = at_offset<SamplingParams>(host_state_, layout.params)[i];
    params = row.params;
    params.num_stop_tokens =
        static_cast<int32_t>(std::min(kRowStopTokens, std::ssize(row.stop_tokens)));
    params.first_stop_token = static_cast<int32_t>(i * kRowStopTokens);
    std::copy_n(row.stop_tokens.begin(), params.num_stop_tokens,
                column(layout.stop_tokens) + params.first_stop_token);
    at_offset<uint64_t>(host_state_, layout.keys)[i] = row.key;
    column(layout.last_positions)[i] = row.last_position;
    column(layout.tokens)[i] = row.token;
    column(layout.positions)[i] = row.position;
    column(layout.counts)[i] = 0;
    std::ranges::copy(row.pages, column(layout.page_table) + i * layout.pages);
  }
}

std::vector<at::Tensor> BurstRunner::launch_steps(const Layout& layout, int64_t steps,
                                                  const at::Tensor& cache) {
  const auto words = [&](int64_t offset, int64_t count) {
    return state_.narrow(0, offset, count * int64_t{sizeof(int32_t)}).view(at::kInt);
  };
  const DecodeBatch batch{
      words(layout.tokens, layout.rows), words(layout.positions, layout.rows),
      words(layout.page_table, layout.rows * layout.pages).view({layout.rows, layout.pages}),
      scratch_, keep_routes_ ? routes_.narrow(1, 0, layout.rows) : at::Tensor()};
  const std::function<void()> step = [&] {
    const at::Tensor logits = decode(decoder_, batch, cache);
    const ProfileRange range("minite::head");
    decoder_.engine.kernels->tokens.choose(
        {.logits = {layout.rows, decoder_.config.vocab, pointer<Bf16>(logits)},
         .params = at_offset<SamplingParams>(state_, layout.params),
         .stop_tokens = at_offset<int32_t>(state_, layout.stop_tokens),
         .keys = at_offset<uint64_t>(state_, layout.keys),
         .last_positions = at_offset<int32_t>(state_, layout.last_positions),
         .tokens = pointer<int32_t>(batch.tokens),
         .positions = pointer<int32_t>(batch.positions),
         .counts = at_offset<int32_t>(state_, layout.counts),
         .capacity = limits_.steps,
         .out_tokens = at_offset<int32_t>(state_, layout.out_tokens),
         .out_log_probs = at_offset<float>(state_, layout.out_log_probs),
         .out_entropy = at_offset<float>(state_, layout.out_entropy)},
        decoder_.engine.stream());
  };

  // The scratch's layout follows the table's width.
  if (std::exchange(scratch_pages_, layout.pages) != layout.pages) scratch_.zero_();
  // A released cache often comes back at its old address, and then the graphs are still good.
  const std::pair<const void*, int64_t> place{cache.data_ptr(), cache.size(1)};
  if (graphs_ && std::exchange(captured_cache_, place) != place) {
    graphs_ = make_graph_set(state_.device());
  }
  std::vector<at::Tensor> routes;
  for (int64_t i = 0; i < steps; ++i) {
    if (graphs_) {
      graphs_->run(layout.rows << 32 | layout.pages << 1 | int64_t{keep_routes_}, step);
    } else {
      step();
    }
    if (keep_routes_) routes.push_back(batch.experts.clone());
  }
  return routes;
}

std::vector<BurstOutput> BurstRunner::read_rows(const Layout& layout, int64_t count) const {
  std::vector<BurstOutput> outputs;
  for (int64_t i = 0; i < count; ++i) {
    const auto made = static_cast<size_t>(at_offset<int32_t>(host_state_, layout.counts)[i]);
    const int64_t first = i * limits_.steps;
    outputs.push_back({{at_offset<int32_t>(host_state_, layout.out_tokens) + first, made},
                       {at_offset<float>(host_state_, layout.out_log_probs) + first, made},
                       {at_offset<float>(host_state_, layout.out_entropy) + first, made}});
  }
  return outputs;
}

}  // namespace minite
