// The attention kernels' entry points, each in a file of its own.
#pragma once

#include "kernels/attention_kernels.h"

namespace minite::cuda {

void rotate(const RotateArgs& args, Stream stream);
void attend(const AttendArgs& args, Stream stream);
void decode(const DecodeArgs& args, Stream stream);
int64_t decode_scratch_bytes(AttentionShape shape, int64_t rows, int64_t max_pages);

}  // namespace minite::cuda
