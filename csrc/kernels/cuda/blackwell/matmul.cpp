#include "kernels/cuda/blackwell/matmul.h"

#include <cublasLt.h>

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "kernels/cuda/launch.cuh"

namespace minite::cuda::blackwell {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20;

void check_status(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
  }
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

// cuBLASLt's matrices are column-major.
Owned<cublasLtMatrixLayout_t> matrix(cudaDataType type, int64_t height, int64_t width) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_status(cublasLtMatrixLayoutCreate(&layout, type, height, width, height));
  return {layout, cublasLtMatrixLayoutDestroy};
}

Owned<cublasLtMatrixLayout_t> codes(const Rows& rows, int64_t count) {
  return matrix(CUDA_R_4F_E2M1, rows.layout.row_blocks() * kBlockSize, count);
}

const void* first_code(const Rows& rows) {
  return static_cast<const uint8_t*>(rows.matrix) + rows.layout.code_offset(rows.first, 0);
}

const void* first_scale(const Rows& rows) {
  return static_cast<const uint8_t*>(rows.matrix) + rows.layout.scale_offset(rows.first, 0);
}

Owned<cublasLtMatmulDesc_t> operation(const Rows& features, const Rows& tokens) {
  cublasLtMatmulDesc_t raw = nullptr;
  check_status(cublasLtMatmulDescCreate(&raw, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Owned<cublasLtMatmulDesc_t> owned(raw, cublasLtMatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check_status(cublasLtMatmulDescSetAttribute(raw, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, first_scale(features));
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, first_scale(tokens));
  return owned;
}

// One device's cuBLASLt state. It is never freed, because CUDA graphs point into it.
class Library {
 public:
  Library() { check_status(cublasLtCreate(&handle_)); }

  const float* multiply(const Rows& features, const Rows& tokens, cudaStream_t stream) {
    uint8_t*& workspace = memory_[stream];
    if (workspace == nullptr) {
      check(cudaMalloc(&workspace, kWorkspaceBytes + kMaxTokens * kMaxFeatures * sizeof(float)),
            "the blackwell workspace");
    }
    auto* sums = reinterpret_cast<float*>(workspace + kWorkspaceBytes);
    const auto product = operation(features, tokens);
    const auto out = matrix(CUDA_R_32F, features.count, tokens.count);
    const float one = 1;
    const float zero = 0;
    check_status(cublasLtMatmul(
        handle_, product.get(), &one, first_code(features), codes(features, features.count).get(),
        first_code(tokens), codes(tokens, tokens.count).get(), &zero, sums, out.get(), sums,
        out.get(), &algorithm(product.get(), features), workspace, kWorkspaceBytes, stream));
    return sums;
  }

 private:
  // One algorithm for each weight shape, chosen at a fixed number of tokens and without a split of
  // K. Left to itself, cuBLASLt would pick by the number of tokens, and the bits would follow.
  const cublasLtMatmulAlgo_t& algorithm(cublasLtMatmulDesc_t product, const Rows& features) {
    const std::pair shape(features.count, features.layout.row_blocks());
    if (const auto found = algorithms_.find(shape); found != algorithms_.end())
      return found->second;

    cublasLtMatmulPreference_t raw = nullptr;
    check_status(cublasLtMatmulPreferenceCreate(&raw));
    const Owned<cublasLtMatmulPreference_t> owned(raw, cublasLtMatmulPreferenceDestroy);
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_status(cublasLtMatmulPreferenceSetAttribute(raw, attribute, &value, sizeof value));
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});

    constexpr int64_t kTypicalTokens = 256;
    const auto out = matrix(CUDA_R_32F, features.count, kTypicalTokens);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_status(cublasLtMatmulAlgoGetHeuristic(
        handle_, product, codes(features, features.count).get(),
        codes(features, kTypicalTokens).get(), out.get(), out.get(), raw, 1, &best, &found));
    if (found == 0) check_status(CUBLAS_STATUS_NOT_SUPPORTED);
    return algorithms_[shape] = best.algo;
  }

  cublasLtHandle_t handle_ = nullptr;
  std::map<cudaStream_t, uint8_t*> memory_;  // cuBLASLt's workspace, then the sums
  std::map<std::pair<int64_t, int64_t>, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace

const float* block_scaled_sums(const Rows& features, const Rows& tokens, Stream stream) {
  static std::mutex mutex;
  static std::map<int, Library> libraries;
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  const std::lock_guard lock(mutex);
  return libraries[device].multiply(features, tokens, static_cast<cudaStream_t>(stream));
}

}  // namespace minite::cuda::blackwell
