// Fills a stage as the grouped kernel's threads do, and reads it back as each kind of tensor core
// is documented to. Every row must then meet its own codes and scales, in the order of K.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/cuda/blackwell/stage.h"
#include "kernels/token_kernels.h"

namespace minite::cuda::blackwell {
namespace {

struct HostCopy {
  static void chunk(void* to, const void* from, bool read) { copy(to, from, read, 16); }
  static void word(void* to, const void* from, bool read) { copy(to, from, read, 4); }

  // It reads in any case, so that the sanitizer sees an address out of bounds.
  static void copy(void* to, const void* from, bool read, size_t bytes) {
    EXPECT_EQ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes, 0U);
    std::memcpy(to, from, bytes);
    if (!read) std::memset(to, 0, bytes);
  }
};

// 64 values of one row.
struct Step {
  std::array<uint8_t, 32> codes{};
  std::array<uint8_t, 4> scales{};

  bool operator==(const Step&) const = default;
};

class Matrix {
 public:
  Matrix(int64_t rows, int64_t k, uint64_t seed) : layout_(rows, k), seed_(seed) {
    bytes_.resize(layout_.bytes());
    for (int64_t row = 0; row < layout_.rows(); ++row) {
      for (int64_t block = 0; block < layout_.row_blocks(); ++block) {
        layout_.write(bytes_.data(), row, block, codes(row, block), scale(row, block));
      }
    }
  }

  [[nodiscard]] const uint8_t* data() const { return bytes_.data(); }
  [[nodiscard]] Layout layout() const { return layout_; }

  [[nodiscard]] Step step(int64_t row, int64_t index) const {
    Step result;
    for (int64_t i = 0; i < 4; ++i) {
      const uint64_t block = codes(row, 4 * index + i);
      std::memcpy(&result.codes[8 * i], &block, 8);
      result.scales[i] = scale(row, 4 * index + i);
    }
    return result;
  }

 private:
  [[nodiscard]] uint64_t codes(int64_t row, int64_t block) const {
    return draw_bits(seed_, row * 1000 + block);
  }
  [[nodiscard]] uint8_t scale(int64_t row, int64_t block) const {
    return draw_bits(seed_ + 1, row * 1000 + block) & 0xFFU;
  }

  Layout layout_;
  uint64_t seed_;
  std::vector<uint8_t> bytes_;
};

using Reader = std::function<Step(const StagedRows& rows, bool is_feature, int row, int step)>;

void expect_rows_arrive(const Reader& read, int64_t k, int num_tokens) {
  const Matrix weight(272, k, 10);
  const Matrix operand(300, k, 20);
  std::array<int32_t, kTileRows> sources{};
  for (int i = 0; i < kTileRows; ++i) sources[i] = (299 + 77 * i) % 300;
  const StageLoader loader{weight.data(),    weight.layout(), 256,       operand.data(),
                           operand.layout(), sources.data(),  num_tokens};
  const auto stage = std::make_unique<Stage>();
  int done = 0;
  for (int index = 0; index < loader.num_stages() + 2; ++index) {  // The kernel asks past the end.
    for (int thread = 0; thread < kStageThreads; ++thread) {
      loader.load<HostCopy>(index, thread, *stage);
    }
    for (int step = 0; step < loader.steps_in(index); ++step, ++done) {
      for (int row = 0; row < kTileRows; ++row) {
        const Step token = row < num_tokens ? operand.step(sources[row], done) : Step{};
        ASSERT_TRUE(read(stage->features, true, row, step) == weight.step(256 + row, done) &&
                    read(stage->tokens, false, row, step) == token)
            << "row " << row << ", step " << done << ", K = " << k;
      }
    }
  }
  EXPECT_EQ(done, (k + 63) / 64);
}

void expect_rows_arrive(const Reader& read) {
  expect_rows_arrive(read, 16, 1);
  expect_rows_arrive(read, 512, 128);
  expect_rows_arrive(read, 400, 37);
}

// ldmatrix gives lane 4g + t word t of the chunk that lane 8i + g named, in register i. The product
// takes row r from registers r / 8 and r / 8 + 2. Its scales come from lane 4g for a token, and
// from lanes 4g and 4g + 1 for features g and g + 8.
TEST(BlackwellStage, FragmentsHoldEachRowsCodesAndScales) {
  expect_rows_arrive([](const StagedRows& rows, bool is_feature, int row, int step) {
    const int top = row / 16 * 16;
    const int g = row % 8;
    const int half = row / 8 % 2;
    Step result;
    for (int chunk = 0; chunk < 2; ++chunk) {
      const int offset = fragment::chunk_offset(top, step, 8 * (half + 2 * chunk) + g);
      std::memcpy(&result.codes[size_t{16} * chunk], rows.codes + offset, 16);
    }
    const int scaled = is_feature ? top + fragment::scaled_feature(4 * g + half)
                                  : row - g + fragment::scaled_token(4 * g);
    std::memcpy(result.scales.data(), rows.scales + StagedRows::scale_offset(scaled, step), 4);
    return result;
  });
}

// Where the hardware finds a byte of a row, given a descriptor.
uint64_t locate(uint64_t matrix, int row, int byte) {
  EXPECT_EQ(matrix >> 46 & 0x7FFFU, 1U);  // version 1, and no base offset
  const bool swizzled = matrix >> 61 == 2;
  const uint64_t start = (matrix & 0x3FFFU) * 16;
  const uint64_t group_bytes = (matrix >> 32 & 0x3FFFU) * 16;
  const uint64_t address = start + row / 8 * group_bytes + (row % 8 * (swizzled ? 128 : 16) + byte);
  return swizzled ? address ^ (address >> 3 & 0x70U) : address;
}

// In tensor memory, row r has its scales in lane r % 32 and column r / 32.
TEST(BlackwellStage, DescriptorsLeadToEachRowsCodesAndScales) {
  constexpr uint32_t kAddress = 91 * alignof(StagedRows);
  expect_rows_arrive([](const StagedRows& rows, bool, int row, int step) {
    const auto* memory = reinterpret_cast<const uint8_t*>(&rows);
    Step result;
    for (int byte = 0; byte < 32; ++byte) {
      result.codes[byte] = memory[locate(descriptor::codes(kAddress, step), row, byte) - kAddress];
    }
    const uint64_t scales = locate(descriptor::scales(kAddress, step), row % 32, row / 32 * 4);
    std::memcpy(result.scales.data(), memory + (scales - kAddress), 4);
    return result;
  });
}

}  // namespace
}  // namespace minite::cuda::blackwell
