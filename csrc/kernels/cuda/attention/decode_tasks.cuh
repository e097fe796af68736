// Cuts a call of decode() into tasks, long ones first, so that all blocks end at about the same
// time. The cut changes the time and never the bits.
//
// A task is for one team of heads in one row. It is a single chunk, or a prefix: a context's first
// chunks, which merge on the way. Prefixes come first, then long chunks, and last the short chunks
// of the first few rows, which have no prefix.
#pragma once

#include "kernels/cuda/attention/decode_scratch.cuh"

namespace minite::cuda::decoding {

inline constexpr int kMaxTeamHeads = 8;
// A prefix is the short chunks. A few tiles more join it, as finding a task takes longer than they.
inline constexpr int kMaxTaskTiles = kShortTiles + 4;

struct Job {
  DecodeArgs args;
  Scratch scratch;
  int group;      // query heads for each KV head
  int teams;      // of a group
  int fine_rows;  // those without a prefix

  // -1 for an idle row, and past the last.
  __device__ __forceinline__ int position(int row) const {
    return row < args.input.rows ? max(args.input.positions[row], -1) : -1;
  }

  __device__ __forceinline__ int prefix_chunks(int row, int tiles) const {
    return row < fine_rows ? 0 : tiles <= kMaxTaskTiles ? chunks_before(tiles) : kShortChunks;
  }
};

__device__ __forceinline__ int tiles_up_to(int position) {
  return static_cast<unsigned>(position + kTileKeys) / kTileKeys;
}

struct alignas(16) Task {
  int row;  // -1: there are no more
  int position;
  int first_tile;
  int end_tile;
  int kv_head;
  int first_head;
  int heads;
};

// Walks over the rows three times, 32 at once. Counts are those of one team.
class TaskFinder {
 public:
  __device__ explicit TaskFinder(const Job& job)
      : job_(job),
        pass_(job.fine_rows < job.args.input.rows ? kPrefixes : kLong),
        first_row_((pass_ == kPrefixes ? job.fine_rows : 0) - 32) {}

  // The whole warp must call it, with ever larger indices.
  __device__ __forceinline__ Task find(unsigned index) {
    const unsigned row_teams = job_.teams * job_.args.input.shape.kv_heads;
    const int ordinal = index / row_teams;
    const int kv_head = index % row_teams / job_.teams;
    const int first_in_group = index % row_teams % job_.teams * kMaxTeamHeads;
    if (ordinal >= end_) {
#pragma unroll 1
      do {
        if (!advance()) return {.row = -1};
      } while (ordinal >= end_);
      own_end_ = begin_ + sum_up_to_lane(own_count_);
    }
    const int owner = __popc(__ballot_sync(kAllLanes, own_end_ <= ordinal));
    const int within = ordinal - __shfl_sync(kAllLanes, own_end_ - own_count_, owner);
    const int position = __shfl_sync(kAllLanes, own_position_, owner);
    const int row = first_row_ + owner;
    const int tiles = tiles_up_to(position);
    const int first = pass_ == kLong ? kShortChunks + within : within;
    const int end = pass_ == kPrefixes ? job_.prefix_chunks(row, tiles) : first + 1;
    return {.row = row,
            .position = position,
            .first_tile = first_tile_of(first),
            .end_tile = min(first_tile_of(end), tiles),
            .kv_head = kv_head,
            .first_head = kv_head * job_.group + first_in_group,
            .heads = min(kMaxTeamHeads, job_.group - first_in_group)};
  }

 private:
  static constexpr int kPrefixes = 0;
  static constexpr int kLong = 1;
  static constexpr int kShort = 2;

  __device__ __forceinline__ bool advance() {
    first_row_ += 32;
    if (first_row_ >= (pass_ == kShort ? job_.fine_rows : job_.args.input.rows)) {
      first_row_ = 0;
      if (++pass_ > kShort) return false;
    }
    const int row = first_row_ + threadIdx.x % 32;
    own_position_ = job_.position(row);
    const int chunks = chunks_before(tiles_up_to(own_position_));
    const int prefix = job_.prefix_chunks(row, tiles_up_to(own_position_));
    own_count_ = pass_ == kPrefixes ? min(prefix, 1)
                 : pass_ == kLong   ? max(chunks - max(prefix, kShortChunks), 0)
                 : prefix == 0      ? min(chunks, kShortChunks)
                                    : 0;
    begin_ = end_;
    end_ += __reduce_add_sync(kAllLanes, own_count_);
    return true;
  }

  const Job& job_;
  int pass_;
  int first_row_;
  int begin_ = 0;  // the tasks of these 32 rows
  int end_ = 0;
  int own_position_ = 0;  // of this lane's row
  int own_count_ = 0;
  int own_end_ = 0;
};

}  // namespace minite::cuda::decoding
