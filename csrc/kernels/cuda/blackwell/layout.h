// An NVFP4 matrix as Blackwell's block-scaled tensor cores read it: the codes in the standard
// order, then the block scales in swizzled tiles. Both are padded with zeros to whole tiles.
#pragma once

#include "format/nvfp4.h"

namespace minite::cuda::blackwell {

class Layout {
 public:
  static constexpr int64_t kTileRows = 128;
  static constexpr int64_t kTileBlocks = 4;

  MINITE_INLINE Layout(int64_t rows, int64_t k)
      : rows_(round_up(rows, kTileRows)), blocks_(round_up(k / kBlockSize, kTileBlocks)) {}

  // These sizes include the padding.
  [[nodiscard]] MINITE_INLINE int64_t rows() const { return rows_; }
  [[nodiscard]] MINITE_INLINE int64_t row_blocks() const { return blocks_; }
  [[nodiscard]] MINITE_INLINE int64_t bytes() const {
    return code_offset(rows_, 0) + rows_ * blocks_;
  }

  [[nodiscard]] MINITE_INLINE int64_t code_offset(int64_t row, int64_t block) const {
    return (row * blocks_ + block) * (kBlockSize / 2);
  }

  [[nodiscard]] MINITE_INLINE int64_t scale_offset(int64_t row, int64_t block) const {
    const int64_t tile = row / kTileRows * (blocks_ / kTileBlocks) + block / kTileBlocks;
    return code_offset(rows_, 0) + tile * kTileRows * kTileBlocks +
           offset_in_tile(static_cast<int>(row % kTileRows)) + block % kTileBlocks;
  }

  // Of a row's four scales.
  static MINITE_INLINE int offset_in_tile(int row) { return row % 32 * 16 + row / 32 * 4; }

  MINITE_INLINE void write(void* matrix, int64_t row, int64_t block, uint64_t codes,
                           uint8_t scale) const {
    static_cast<uint64_t*>(matrix)[row * blocks_ + block] = codes;
    static_cast<uint8_t*>(matrix)[scale_offset(row, block)] = scale;
  }

 private:
  static MINITE_INLINE int64_t round_up(int64_t size, int64_t unit) {
    return (size + unit - 1) / unit * unit;
  }

  int64_t rows_;
  int64_t blocks_;
};

}  // namespace minite::cuda::blackwell
