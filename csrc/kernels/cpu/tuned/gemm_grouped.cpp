// The experts' GEMMs. Each expert's rows are cut into panels, and a panel is an ordinary GEMM on a
// copy of its rows, small enough to stay in cache.
#include <vector>

#include "kernels/cpu/tuned/gemm.h"
#include "kernels/reference/families.h"

MINITE_SIMD_BEGIN
namespace {

struct ExpertPanel {
  int32_t expert;
  int64_t first_row;
  int64_t rows;
};

// Copies row `source` of all tokens to row `row` of a panel.
void gather_row(const GroupedGemmArgs& args, int64_t source, const GemmArgs& panel, int64_t row) {
  const Operand& x = args.gemm.x;
  const int64_t k = panel.k;
  if (x.multipliers != nullptr) panel.x.multipliers[row] = x.multipliers[source];
  if (panel.format.activations != NumberFormat::kNvfp4) {
    std::copy_n(static_cast<const Bf16*>(x.data) + source * k, k,
                static_cast<Bf16*>(panel.x.data) + row * k);
    return;
  }
  const int64_t x_rows = args.sources != nullptr ? args.tokens : args.gemm.rows;
  const Strided<ActivationBlock> from = activation_panel(x, x_rows, k, source / kPanelRows);
  const Strided<ActivationBlock> to = activation_panel(panel.x, panel.rows, k, 0);
  for (int64_t block = 0; block < k / kBlockSize; ++block)
    to.row(block)[row] = from.row(block)[source % kPanelRows];
}

void multiply_panel(const GroupedGemmArgs& args, const ExpertPanel& panel) {
  GemmArgs part = reference::expert_gemm(args, panel.expert, panel.first_row, panel.rows);
  const Scratch<uint8_t> rows(gemm_backend().operand_bytes(part.format, part.rows, part.k));
  float multipliers[kPanelRows];
  part.x = {rows.at(), args.gemm.x.multipliers != nullptr ? multipliers : nullptr};
  for (int64_t i = 0; i < panel.rows; ++i) {
    const int64_t row = panel.first_row + i;
    gather_row(args, args.sources != nullptr ? args.sources[row] : row, part, i);
  }
  gemm_backend().gemm(part, nullptr);
}

}  // namespace

void gemm_grouped(const GroupedGemmArgs& args) {
  std::vector<ExpertPanel> panels;
  for (int32_t expert = 0; expert < args.num_experts; ++expert) {
    const int64_t end = args.offsets[expert + 1];
    for (int64_t row = args.offsets[expert]; row < end; row += kPanelRows)
      panels.push_back({expert, row, std::min(kPanelRows, end - row)});
  }
  const auto run = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) multiply_panel(args, panels[i]);
  };
  const int64_t count = std::ssize(panels);
  if (count < 4 * thread_count()) {
    run(0, count);  // too few to share evenly, so each GEMM uses all the threads
  } else {
    parallel_for(count, (args.gemm.rows / count + 8) * args.gemm.n * args.gemm.k / 64, run);
  }
}

MINITE_SIMD_END
