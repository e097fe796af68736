// The `hopper` linear layers: their weight layout, and which formats they take.
#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/bf16_weights.cuh"
#include "kernels/cuda/hopper/dense_weights.cuh"
#include "kernels/cuda/hopper/entries.h"
#include "kernels/cuda/hopper/fp8_weights.cuh"

namespace minite::cuda {
namespace {

// A block moves one tile. Packing fills what lies outside the matrix with zeros.
template <typename Tile, bool kPack>
__global__ void convert_kernel(PackArgs args) {
  Tile& tile = static_cast<Tile*>(args.packed)[int64_t{blockIdx.y} * gridDim.x + blockIdx.x];
  const int thread = threadIdx.x;
  tile.template convert<kPack>(
      args, int64_t{blockIdx.y} * kWarpgroupFeatures + thread / 32 * 16 + thread % 32 / 4,
      blockIdx.x);
}

constexpr int kRowThreads = 256;

// An FP8 weight's rows are padded and permuted as the activations' are, so the GEMM may take both
// for plain rows of the padded length. A block moves one row.
template <bool kPack>
__global__ void convert_e4m3_kernel(PackArgs args, int padded_words) {
  const auto words = static_cast<int>(args.k / 4);
  uint32_t* standard = reinterpret_cast<uint32_t*>(args.codes) + int64_t{blockIdx.x} * words;
  uint32_t* packed = static_cast<uint32_t*>(args.packed) + int64_t{blockIdx.x} * padded_words;
  for (int word = threadIdx.x; word < padded_words; word += kRowThreads) {
    if constexpr (kPack) {
      packed[e4m3_word_place(word)] = word < words ? standard[word] : 0;
    } else if (word < words) {
      standard[word] = packed[e4m3_word_place(word)];
    }
  }
}

GemmArgs with_padding(GemmArgs args) {
  if (args.format.weights == NumberFormat::kFp8) args.k = Fp8Weights::operand_columns(args.k);
  return args;
}

// Calls `run.operator()<Weights>()` for the kind of 4-bit weight that meets these activations.
template <typename Run>
auto with_packed(LinearFormat format, Run run) {
  return format.activations == NumberFormat::kBf16 ? run.template operator()<Bf16Weights>()
                                                   : run.template operator()<Fp8Weights>();
}

template <typename Run>
void with_weights(LinearFormat format, Run run) {
  if (format.weights == NumberFormat::kFp8) return run.template operator()<E4M3Weights>();
  format.weights == NumberFormat::kBf16 ? run.template operator()<DenseWeights>()
                                        : with_packed(format, run);
}

template <typename Weights>
dim3 tile_grid(int64_t n, int64_t k) {
  return dim3(ceil_div(k, Weights::kStepElements), ceil_div(n, kWarpgroupFeatures));
}

template <bool kPack>
void convert(const PackArgs& args, Stream stream) {
  if (args.format.weights == NumberFormat::kFp8) {
    launch("pack_weight", convert_e4m3_kernel<kPack>, {.grid = dim3(args.n), .block = kRowThreads},
           stream, args, static_cast<int>(Fp8Weights::operand_columns(args.k) / 4));
    return;
  }
  with_packed(args.format, [&]<typename Weights>() {
    launch("pack_weight", convert_kernel<typename Weights::Tile, kPack>,
           {.grid = tile_grid<Weights>(args.n, args.k), .block = kWarpgroupThreads}, stream, args);
  });
}

class HopperGemm final : public GemmBackend {
 public:
  std::string describe(LinearFormat format) const override {
    return format.activations == NumberFormat::kBf16 ? "BF16 tensor cores" : "FP8 tensor cores";
  }

  std::string refusal(LinearFormat format) const override {
    if (compute_major() != 9) return "it needs a Hopper GPU (sm_90); choose backend=tensor_core";
    // The kernels around the GEMM are those of tensor_core.
    if (std::string why = tensor_core_gemm().refusal(format); !why.empty()) return why;
    if (format.activations == NumberFormat::kBf16) return "";
    if (format.weights == NumberFormat::kNvfp4 && format.rule != Rule::kFp8Exact) {
      return "only the rule fp8_exact widens to FP8 without loss; choose it, or "
             "backend=tensor_core";
    }
    return "";
  }

  int64_t weight_bytes(LinearFormat format, int64_t n, int64_t k) const override {
    if (format.weights == NumberFormat::kBf16) return n * k * 2;
    if (format.weights == NumberFormat::kFp8) return n * Fp8Weights::operand_columns(k);
    return with_packed(format, [&]<typename Weights>() {
      const dim3 grid = tile_grid<Weights>(n, k);
      return int64_t{grid.x} * grid.y * int64_t{sizeof(typename Weights::Tile)};
    });
  }

  void pack_weight(const PackArgs& args, Stream stream) const override {
    convert<true>(args, stream);
  }

  void unpack_weight(const PackArgs& args, Stream stream) const override {
    convert<false>(args, stream);
  }

  int64_t operand_bytes(LinearFormat format, int64_t rows, int64_t k) const override {
    return rows *
           (format.activations == NumberFormat::kBf16 ? 2 * k : Fp8Weights::operand_columns(k));
  }

  void prepare(const PrepareArgs& args, Stream stream) const override {
    prepare_rows(args, Widened::kE4M3, stream);
  }

  void gemm(const GemmArgs& args, Stream stream) const override {
    if (args.rows == 0 || args.n == 0) return;
    with_weights(args.format,
                 [&]<typename Weights>() { dispatch_gemm<Weights>(with_padding(args), stream); });
  }

  void grouped_gemm(const GroupedGemmArgs& args, Stream stream) const override {
    if (args.gemm.rows == 0 || args.gemm.n == 0) return;
    // Experts have a multiple of 4 rows, so those of an FP8 weight follow one another without a
    // gap.
    GroupedGemmArgs padded = args;
    padded.gemm = with_padding(args.gemm);
    with_weights(args.gemm.format,
                 [&]<typename Weights>() { dispatch_grouped_gemm<Weights>(padded, stream); });
  }
};

}  // namespace

const GemmBackend& hopper_gemm() {
  static const HopperGemm backend;
  return backend;
}

}  // namespace minite::cuda
