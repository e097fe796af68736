// The `blackwell` linear layers: W4A4 on FP4 tensor cores, and other formats on `tensor_core`.
//
// It has not been run on a Blackwell card, so it checks itself before its first use.
#include <array>
#include <map>
#include <mutex>

#include "kernels/cuda/blackwell/grouped.h"
#include "kernels/cuda/blackwell/matmul.h"
#include "kernels/cuda/blackwell/self_check.h"
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/families.h"
#include "kernels/cuda/octet.cuh"

namespace minite::cuda {
namespace blackwell {
namespace {

constexpr int kThreads = 256;
constexpr int kFinishedFeatures = 4 * kThreads;  // by one block, so that few tokens make many

// A block for each row of the padded matrix.
__global__ void __launch_bounds__(kThreads) pack_rows(PackArgs args, Layout layout) {
  const int64_t row = blockIdx.x;
  const int64_t blocks = args.k / kBlockSize;
  for (int64_t block = threadIdx.x; block < layout.row_blocks(); block += kThreads) {
    const bool inside = row < args.n && block < blocks;
    const int64_t at = row * blocks + block;
    layout.write(args.packed, row, block, inside ? reinterpret_cast<uint64_t*>(args.codes)[at] : 0,
                 inside ? args.block_scales[at] : 0);
  }
}

__global__ void __launch_bounds__(kThreads) unpack_rows(PackArgs args, Layout layout) {
  const int64_t row = blockIdx.x;
  const int64_t blocks = args.k / kBlockSize;
  const auto* packed = static_cast<const uint8_t*>(args.packed);
  for (int64_t block = threadIdx.x; block < blocks; block += kThreads) {
    reinterpret_cast<uint64_t*>(args.codes)[row * blocks + block] =
        *reinterpret_cast<const uint64_t*>(packed + layout.code_offset(row, block));
    args.block_scales[row * blocks + block] = packed[layout.scale_offset(row, block)];
  }
}

// A block for each row of the padded operand.
__global__ void __launch_bounds__(kThreads)
    quantize_rows(PrepareArgs args, const Bf16* matrix, Layout layout) {
  const int64_t row = blockIdx.x;
  const int64_t k = row < args.rows ? args.k : 0;
  const Bf16* from = matrix + row * k;
  float own = 0;
  for (int64_t at = threadIdx.x * kOctet; at < k; at += kThreads * kOctet) {
    own = max_magnitude_of(own, load_floats(from + at));
  }
  own = magnitude_across_block(own);
  const Rule rule = args.format.rule;
  const float amax =
      args.amax != nullptr && k > 0 && own <= kFloatMax ? args.amax[row * args.amax_stride] : own;
  if (threadIdx.x == 0 && k > 0) args.operand.multipliers[row] = outer_multiplier(rule, amax);

  const OuterScale outer = outer_scale(rule, amax);
  for (int64_t block = threadIdx.x; block < layout.row_blocks(); block += kThreads) {
    if (block * kBlockSize >= k) {
      layout.write(args.operand.data, row, block, 0, 0);
      continue;
    }
    float values[kBlockSize];
    unpack_bf16(load_octet(from + block * kBlockSize), values);
    unpack_bf16(load_octet(from + block * kBlockSize + kOctet), values + kOctet);
    const uint8_t scale = choose_block_scale(rule, values, outer);
    layout.write(args.operand.data, row, block, encode_block(rule, values, scale, outer), scale);
  }
}

// cuBLASLt takes one multiplier for a whole product, so those of rows and columns are applied here.
__global__ void __launch_bounds__(kThreads)
    finish_sums(GemmArgs args, const float* sums, Rows features, int64_t first_token) {
  const int64_t row = first_token + blockIdx.x;
  const float row_multiplier = args.x.multipliers[row];
  const int64_t first = int64_t{blockIdx.y} * kFinishedFeatures;
  const int64_t end = min(first + kFinishedFeatures, min(features.count, args.n - features.first));
#pragma unroll 4
  for (int64_t i = first + threadIdx.x; i < end; i += kThreads) {
    const int64_t n = features.first + i;
    args.out[row * args.n + n] = to_bf16(
        fmaf(sums[blockIdx.x * features.count + i], row_multiplier * args.weight_multipliers[n],
             args.bias != nullptr ? to_float(args.bias[n]) : 0.0F));
  }
}

LaunchShape block_for_each(int64_t rows) {
  return {.grid = static_cast<unsigned>(rows), .block = kThreads};
}

bool native(LinearFormat format) {
  return format.weights == NumberFormat::kNvfp4 && format.activations == NumberFormat::kNvfp4;
}

class UncheckedGemm : public GemmBackend {
 public:
  std::string describe(LinearFormat format) const override {
    return native(format) ? "FP4 tensor cores, untested on this hardware"
                          : others_.describe(format);
  }

  std::string refusal(LinearFormat format) const override {
    if (compute_major() < 10) {
      return "it needs a Blackwell GPU (sm_100 or later); choose backend=tensor_core";
    }
    return others_.refusal(format);
  }

  int64_t weight_bytes(LinearFormat format, int64_t n, int64_t k) const override {
    return native(format) ? Layout(n, k).bytes() : others_.weight_bytes(format, n, k);
  }

  void pack_weight(const PackArgs& args, Stream stream) const override {
    if (!native(args.format)) return others_.pack_weight(args, stream);
    const Layout layout(args.n, args.k);
    launch("pack weight", pack_rows, block_for_each(layout.rows()), stream, args, layout);
  }

  void unpack_weight(const PackArgs& args, Stream stream) const override {
    if (!native(args.format)) return others_.unpack_weight(args, stream);
    launch("unpack weight", unpack_rows, block_for_each(args.n), stream, args,
           Layout(args.n, args.k));
  }

  // The quantised rows, then room for the BF16 result of the row-wise step.
  int64_t operand_bytes(LinearFormat format, int64_t rows, int64_t k) const override {
    return (native(format) ? Layout(rows, k).bytes() : 0) + others_.operand_bytes(format, rows, k);
  }

  void prepare(const PrepareArgs& args, Stream stream) const override {
    if (!native(args.format)) return others_.prepare(args, stream);
    const Layout layout(args.rows, args.k);
    const Bf16* values = args.x;
    if (args.op != RowOp::kCopy || args.values != nullptr) {
      PrepareArgs step = args;
      step.format = {};
      if (step.values == nullptr) {
        step.values = static_cast<Bf16*>(args.operand.data) + layout.bytes() / sizeof(Bf16);
      }
      others_.prepare(step, stream);
      values = step.values;
    }
    launch("prepare", quantize_rows, block_for_each(layout.rows()), stream, args, values, layout);
  }

  void gemm(const GemmArgs& args, Stream stream) const override {
    if (!native(args.format)) return others_.gemm(args, stream);
    const Layout weight(args.n, args.k);
    const Layout operand(args.rows, args.k);
    for (int64_t top = 0; top < args.rows; top += kMaxTokens) {
      const int64_t count = std::min(kMaxTokens, args.rows - top);
      const Rows tokens{args.x.data, operand, top, ceil_div(count, 16) * 16};
      for (int64_t left = 0; left < args.n; left += kMaxFeatures) {
        const Rows features{args.weight, weight, left,
                            std::min(kMaxFeatures, weight.rows() - left)};
        const dim3 grid(count, ceil_div(features.count, kFinishedFeatures));
        launch("gemm", finish_sums, {.grid = grid, .block = kThreads}, stream, args,
               block_scaled_sums(features, tokens, stream), features, top);
      }
    }
  }

  void grouped_gemm(const GroupedGemmArgs& args, Stream stream) const override {
    if (!native(args.gemm.format)) return others_.grouped_gemm(args, stream);
    multiply_experts(args, stream);
  }

 private:
  const GemmBackend& others_ = tensor_core_gemm();
};

class BlackwellGemm final : public UncheckedGemm {
 public:
  std::string refusal(LinearFormat format) const override {
    if (std::string why = unchecked_.refusal(format); !why.empty() || !native(format)) return why;
    const std::string& fault = format.grouped ? fault_of<true>() : fault_of<false>();
    return fault.empty() ? "" : failure(fault);
  }

  // cuBLASLt has an algorithm for each shape. Every weight is packed before it multiplies, and
  // never while a graph is captured, so this is where that algorithm is checked.
  void pack_weight(const PackArgs& args, Stream stream) const override {
    if (native(args.format) && !args.format.grouped) check_shape(args.n, args.k);
    unchecked_.pack_weight(args, stream);
  }

 private:
  static std::string failure(const std::string& fault) {
    return "its self-check failed (" + fault + "); choose backend=tensor_core";
  }

  // The two kinds of product have different kernels, so a fault in one leaves the other in use.
  template <bool kGrouped>
  const std::string& fault_of() const {
    static const std::string fault = self_check(unchecked_, kGrouped);
    return fault;
  }

  void check_shape(int64_t n, int64_t k) const {
    static std::mutex mutex;
    static std::map<std::array<int64_t, 3>, std::string> faults;
    int device = 0;
    check(cudaGetDevice(&device), "cudaGetDevice");
    const std::lock_guard lock(mutex);
    const std::array<int64_t, 3> key{device, n, k};
    if (!faults.contains(key)) faults[key] = self_check(unchecked_, n, k);
    if (!faults[key].empty()) {
      throw std::invalid_argument("the blackwell back end: " + failure(faults[key]));
    }
  }

  UncheckedGemm unchecked_;
};

}  // namespace
}  // namespace blackwell

const GemmBackend& blackwell_gemm() {
  static const blackwell::BlackwellGemm backend;
  return backend;
}

}  // namespace minite::cuda
