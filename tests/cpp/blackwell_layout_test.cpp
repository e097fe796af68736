#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "kernels/cuda/blackwell/layout.h"

namespace minite::cuda::blackwell {
namespace {

TEST(BlackwellLayout, PadsToWholeTiles) {
  const Layout layout(130, 48);
  EXPECT_EQ(layout.rows(), 256);
  EXPECT_EQ(layout.row_blocks(), 4);
  EXPECT_EQ(layout.bytes(), 256 * 32 + 256 * 4);
  EXPECT_EQ(Layout(128, 64).bytes(), 128 * 32 + 512);
  EXPECT_EQ(Layout(0, 64).bytes(), 0);
}

// In memory order, cuBLASLt's scales are [tile row][tile column][row % 32][row / 32][block].
TEST(BlackwellLayout, ScalesFollowTheCodesInTileOrder) {
  const Layout layout(300, 144);
  int64_t next = 384 * 192 / 2;
  for (int top = 0; top < 384; top += 128) {
    for (int left = 0; left < 12; left += 4) {
      for (int row = top; row < top + 32; ++row) {
        for (int down = 0; down < 128; down += 32) {
          for (int block = left; block < left + 4; ++block) {
            ASSERT_EQ(layout.scale_offset(row + down, block), next++)
                << row + down << ", " << block;
          }
        }
      }
    }
  }
  EXPECT_EQ(next, layout.bytes());
}

TEST(BlackwellLayout, WritingThePaddedMatrixLeavesNoStaleByte) {
  const Layout layout(130, 48);
  std::vector<uint64_t> memory(layout.bytes() / 8, ~uint64_t{0});
  for (int64_t row = 0; row < layout.rows(); ++row) {
    for (int64_t block = 0; block < layout.row_blocks(); ++block) {
      layout.write(memory.data(), row, block, 0, 0);
    }
  }
  EXPECT_EQ(std::ranges::count(memory, 0U), std::ssize(memory));
}

TEST(BlackwellLayout, OffsetsPassThirtyTwoBits) {
  const Layout layout(262'145, 32'768);
  EXPECT_EQ(layout.code_offset(262'144, 0), int64_t{1} << 32);
  EXPECT_EQ(layout.scale_offset(layout.rows() - 1, layout.row_blocks() - 1), layout.bytes() - 1);
}

}  // namespace
}  // namespace minite::cuda::blackwell
