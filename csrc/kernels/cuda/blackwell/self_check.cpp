#include "kernels/cuda/blackwell/self_check.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/launch.cuh"

namespace minite::cuda::blackwell {
namespace {

// The rule whose block scales span all of E4M3.
constexpr LinearFormat kFormat{NumberFormat::kNvfp4, NumberFormat::kNvfp4, Rule::kMax};

// Memory that both the host and the device can use.
class Arena {
 public:
  template <typename T>
  T* take(int64_t count) {
    void* memory = nullptr;
    check(cudaMallocManaged(&memory, count * sizeof(T)), "cudaMallocManaged");
    owned_.emplace_back(memory, cudaFree);
    return static_cast<T*>(memory);
  }

  template <typename T, typename Make>
  T* random(int64_t count, Make make) {
    T* values = take<T>(count);
    std::generate_n(values, count, [&] { return make(draw_bits(0, draws_++)); });
    return values;
  }

 private:
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> owned_;
  uint64_t draws_ = 0;
};

struct Problem {
  int64_t rows;
  int64_t n;
  int64_t k;
  Arena arena{};
  Bf16* x = arena.random<Bf16>(rows * k,
                               [](uint64_t bits) { return to_bf16(decode_e4m3(bits & 0xBFU)); });
  uint8_t* codes = arena.random<uint8_t>(n * k / 2, [](uint64_t bits) { return bits & 0xFFU; });
  uint8_t* scales =
      arena.random<uint8_t>(n * k / kBlockSize, [](uint64_t bits) { return 0x30 + bits % 32; });
  float* multipliers =
      arena.random<float>(n, [](uint64_t bits) { return static_cast<float>(1 + bits % 7); });

  // The results of the last `count` rows, multiplied on their own.
  std::vector<float> solve(const GemmBackend& backend, int64_t count) const {
    Arena own;
    auto* packed = own.take<uint8_t>(backend.weight_bytes(kFormat, n, k));
    const Operand operand{own.take<uint8_t>(backend.operand_bytes(kFormat, count, k)),
                          own.take<float>(count)};
    auto* out = own.take<Bf16>(count * n);
    backend.pack_weight({kFormat, n, k, codes, scales, packed}, nullptr);
    backend.prepare(
        {.rows = count, .k = k, .x = x + (rows - count) * k, .format = kFormat, .operand = operand},
        nullptr);
    backend.gemm({kFormat, count, n, k, operand, packed, multipliers, nullptr, out}, nullptr);
    check(cudaStreamSynchronize(nullptr), "the GEMM");
    std::vector<float> results(count * n);
    std::transform(out, out + count * n, results.begin(), [](Bf16 y) { return to_float(y); });
    return results;
  }
};

std::string fault(const GemmBackend& backend, const Problem& problem) {
  const std::string where =
      " at N = " + std::to_string(problem.n) + ", K = " + std::to_string(problem.k);
  const std::vector<float> all = problem.solve(backend, problem.rows);

  constexpr int64_t kComparedRows = 8;
  constexpr double kTolerance = 0.004;  // relative RMS; rounding to BF16 alone gives about 0.002
  const std::vector<float> expected = problem.solve(reference_backend().gemm, kComparedRows);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(all[all.size() - expected.size() + i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  const double relative = std::sqrt(error / size);
  if (!(relative <= kTolerance)) return "relative error " + std::to_string(relative) + where;

  for (const int64_t count : {1, 17, 129}) {
    const std::vector<float> alone = problem.solve(backend, count);
    if (!std::equal(alone.rbegin(), alone.rend(), all.rbegin())) {
      return "results differ between " + std::to_string(count) + " and " +
             std::to_string(problem.rows) + " rows" + where;
    }
  }
  return "";
}

}  // namespace

std::string self_check(const GemmBackend& backend) {
  try {
    const std::string padded = fault(backend, {.rows = 2100, .n = 130, .k = 48});
    return padded.empty() ? fault(backend, {.rows = 300, .n = 256, .k = 4096}) : padded;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace minite::cuda::blackwell
