#include "kernels/cpu/tuned/gemm.h"

#include "kernels/reference/families.h"

MINITE_SIMD_BEGIN
namespace {

// Calls visit(packed block, lane, index of the block in the standard layout) for every block.
template <typename Block, typename Visit>
void for_each_block(const PackArgs& args, Visit visit) {
  const int64_t blocks = args.k / kBlockSize;
  const auto visit_strips = [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      const int64_t lanes = std::min<int64_t>(kTileColumns, args.n - strip * kTileColumns);
      Block* packed = static_cast<Block*>(args.packed) + strip * blocks;
      for (int64_t block = 0; block < blocks; ++block) {
        for (int64_t lane = 0; lane < lanes; ++lane)
          visit(packed[block], lane, (strip * kTileColumns + lane) * blocks + block);
      }
    }
  };
  parallel_for(ceil_div(args.n, kTileColumns), 4 * blocks * kTileColumns, visit_strips);
}

int64_t strip_bytes(LinearFormat format, int64_t k) {
  const bool fp8 = format.weights == NumberFormat::kFp8;
  return k / kBlockSize * static_cast<int64_t>(fp8 ? sizeof(Fp8Block) : sizeof(WeightBlock));
}

class Gemm final : public GemmBackend {
 public:
  [[nodiscard]] std::string describe(LinearFormat format) const override {
    const bool integer = format.activations == NumberFormat::kNvfp4;
    return integer ? MINITE_ISA_TITLE ", int8 products" : MINITE_ISA_TITLE ", FP32 sums";
  }

  [[nodiscard]] std::string refusal(LinearFormat format) const override {
    return reference::gemm_backend().refusal(format);
  }

  [[nodiscard]] int64_t weight_bytes(LinearFormat format, int64_t n, int64_t k) const override {
    if (format.weights == NumberFormat::kBf16) return n * k * int64_t{sizeof(Bf16)};
    return ceil_div(n, kTileColumns) * strip_bytes(format, k);
  }

  void pack_weight(const PackArgs& args, Stream /*stream*/) const override {
    const int64_t bytes = strip_bytes(args.format, args.k);
    if (args.n % kTileColumns != 0) {
      std::fill_n(static_cast<uint8_t*>(args.packed) + args.n / kTileColumns * bytes, bytes, 0);
    }
    if (args.format.weights == NumberFormat::kFp8) {
      return for_each_block<Fp8Block>(args, [args](Fp8Block& packed, int64_t lane, int64_t index) {
        for (int i = 0; i < kBlockSize; ++i)
          packed.bytes[i][lane] = args.codes[kBlockSize * index + i];
      });
    }
    for_each_block<WeightBlock>(args, [args](WeightBlock& packed, int64_t lane, int64_t index) {
      packed.codes[0][lane] = read<uint32_t>(args.codes + 8 * index);
      packed.codes[1][lane] = read<uint32_t>(args.codes + 8 * index + 4);
      packed.scales[lane] = args.block_scales[index];
    });
  }

  void unpack_weight(const PackArgs& args, Stream /*stream*/) const override {
    if (args.format.weights == NumberFormat::kFp8) {
      return for_each_block<Fp8Block>(
          args, [args](const Fp8Block& packed, int64_t lane, int64_t index) {
            for (int i = 0; i < kBlockSize; ++i)
              args.codes[kBlockSize * index + i] = packed.bytes[i][lane];
          });
    }
    for_each_block<WeightBlock>(args,
                                [args](const WeightBlock& packed, int64_t lane, int64_t index) {
                                  write(args.codes + 8 * index, packed.codes[0][lane]);
                                  write(args.codes + 8 * index + 4, packed.codes[1][lane]);
                                  args.block_scales[index] = packed.scales[lane];
                                });
  }

  [[nodiscard]] int64_t operand_bytes(LinearFormat format, int64_t rows, int64_t k) const override {
    if (format.activations != NumberFormat::kNvfp4) return rows * k * int64_t{sizeof(Bf16)};
    return rows * (k / kBlockSize) * int64_t{sizeof(ActivationBlock)};
  }

  void prepare(const PrepareArgs& args, Stream /*stream*/) const override { prepare_rows(args); }

  void gemm(const GemmArgs& args, Stream /*stream*/) const override {
    if (args.format.weights == NumberFormat::kBf16) {
      gemm_bf16(args);
    } else if (args.format.activations == NumberFormat::kNvfp4) {
      gemm_w4a4(args);
    } else {
      gemm_decoded(args);
    }
  }

  void grouped_gemm(const GroupedGemmArgs& args, Stream /*stream*/) const override {
    gemm_grouped(args);
  }
};

}  // namespace

const GemmBackend& gemm_backend() {
  static const Gemm backend;
  return backend;
}

MINITE_SIMD_END
