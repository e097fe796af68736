// The `hopper` linear layers: their weight layout, and which formats they take.
#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/dispatch.cuh"

namespace minite::cuda {
namespace {

using Tile = PackedWeights::Tile;

// Where PackedWeights::widen() wants the sign of each of a word's eight codes.
__device__ __forceinline__ int sign_place(int element) {
  return element < 4 ? 8 * element + 7 : 8 * (element - 4) + 3;
}

template <bool kPack>
__device__ __forceinline__ uint32_t move_signs(uint32_t word) {
  uint32_t moved = word & 0x77777777U;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int standard = 4 * i + 3;
    moved |= ((word >> (kPack ? standard : sign_place(i))) & 1U)
             << (kPack ? sign_place(i) : standard);
  }
  return moved;
}

// A block moves one tile. Packing fills what lies outside the matrix with zeros.
template <bool kPack>
__global__ void repack_kernel(PackArgs args) {
  Tile& tile = static_cast<Tile*>(args.packed)[int64_t{blockIdx.y} * gridDim.x + blockIdx.x];
  const int thread = threadIdx.x;
  const int64_t blocks = args.k / kBlockSize;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t feature =
        int64_t{blockIdx.y} * kWarpgroupFeatures + thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
    const int64_t block = blockIdx.x * 8 + i / 2 * 4 + thread % 4;
    const bool inside = feature < args.n && block < blocks;
    const int64_t index = feature * blocks + block;
    uint2& packed = reinterpret_cast<uint2*>(&tile.codes[i / 2][thread])[i % 2];
    auto* standard = reinterpret_cast<uint2*>(args.codes);
    if constexpr (kPack) {
      const uint2 codes = inside ? standard[index] : uint2{};
      packed = {move_signs<true>(codes.x), move_signs<true>(codes.y)};
      tile.scales[thread][i] = inside ? args.block_scales[index] / 2 % 64 : 0;
    } else if (inside) {
      standard[index] = {move_signs<false>(packed.x), move_signs<false>(packed.y)};
      args.block_scales[index] = tile.scales[thread][i] * 2;
    }
  }
}

LaunchShape tile_grid(int64_t n, int64_t k) {
  return {.grid = dim3(ceil_div(k, PackedWeights::kStepElements), ceil_div(n, kWarpgroupFeatures)),
          .block = kWarpgroupThreads};
}

class HopperGemm final : public GemmBackend {
 public:
  std::string describe(LinearFormat format) const override {
    return format.weights == NumberFormat::kBf16 ? "BF16 tensor cores" : "FP8 tensor cores";
  }

  std::string refusal(LinearFormat format) const override {
    if (compute_major() != 9) return "it needs a Hopper GPU (sm_90); choose backend=tensor_core";
    // The kernels around the GEMM are those of tensor_core.
    if (std::string why = tensor_core_gemm().refusal(format); !why.empty()) return why;
    if (format.weights == NumberFormat::kBf16) return "";
    if (format.activations == NumberFormat::kBf16) {
      return "FP8 tensor cores cannot take BF16 activations; choose backend=tensor_core";
    }
    if (format.rule != Rule::kFp8Exact) {
      return "only the rule fp8_exact widens to FP8 without loss; choose it, or "
             "backend=tensor_core";
    }
    return "";
  }

  int64_t weight_bytes(LinearFormat format, int64_t n, int64_t k) const override {
    if (format.weights == NumberFormat::kBf16) return n * k * 2;
    const dim3 grid = tile_grid(n, k).grid;
    return int64_t{grid.x} * grid.y * int64_t{sizeof(Tile)};
  }

  void pack_weight(const PackArgs& args, Stream stream) const override {
    launch("pack_weight", repack_kernel<true>, tile_grid(args.n, args.k), stream, args);
  }

  void unpack_weight(const PackArgs& args, Stream stream) const override {
    launch("unpack_weight", repack_kernel<false>, tile_grid(args.n, args.k), stream, args);
  }

  int64_t operand_bytes(LinearFormat format, int64_t rows, int64_t k) const override {
    return rows *
           (format.activations == NumberFormat::kBf16 ? 2 * k : PackedWeights::operand_columns(k));
  }

  void prepare(const PrepareArgs& args, Stream stream) const override {
    prepare_rows(args, Widened::kE4M3, stream);
  }

  void gemm(const GemmArgs& args, Stream stream) const override {
    if (args.rows == 0 || args.n == 0) return;
    (args.format.weights == NumberFormat::kBf16 ? dense_gemm : packed_gemm)(args, stream);
  }

  void grouped_gemm(const GroupedGemmArgs& args, Stream stream) const override {
    if (args.gemm.rows == 0 || args.gemm.n == 0) return;
    gemm_by_expert(gather_operand(args, operand_bytes(args.gemm.format, 1, args.gemm.k), stream),
                   stream);
  }
};

}  // namespace

const GemmBackend& hopper_gemm() {
  static const HopperGemm backend;
  return backend;
}

}  // namespace minite::cuda
