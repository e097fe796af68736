// The attention kernels' entry points, each in a file of its own.
#pragma once

#include "kernels/attention_kernels.h"

namespace minite::cuda {

void rotate(const RotateArgs& args, Stream stream);
int64_t decode_scratch_bytes(AttentionShape shape, int64_t rows, int64_t max_pages);

// For Hopper alone.
void attend(const AttendArgs& args, Stream stream);
void decode(const DecodeArgs& args, Stream stream);

// For any card from sm_80.
void attend_portable(const AttendArgs& args, Stream stream);
void decode_portable(const DecodeArgs& args, Stream stream);

}  // namespace minite::cuda
