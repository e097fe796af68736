#include "kernels/cpu/tuned/quantize.h"

#include <vector>

#include "format/fp8.h"

MINITE_SIMD_BEGIN
namespace {

// Reads kWidth blocks of Fields words each, field by field.
template <typename T, int Fields>
MINITE_SIMD void load_fields(const T* source, int64_t count, Words (&fields)[Fields]) {
  if (count >= kGroupValues) {
    for (int64_t i = 0; i < Fields; ++i)
      fields[i] = read<Words>(source + i * kGroupValues / Fields);
  } else {
    std::memset(fields, 0, sizeof fields);
    std::memcpy(fields, source, count * sizeof(T));
  }
  deinterleave(fields);
}

// As block_error().
MINITE_SIMD Floats group_error(Rule rule, const BlockGroup& group, Floats scales,
                               OuterScale outer) {
  const GroupEncoder scaled = group_encoder(rule, scales, outer);
  if (rule == Rule::kFp8Exact) {
    Floats runs[4] = {};
    for (int i = 0; i < kBlockSize; ++i) {
      const Floats magnitude = abs(scaled(group.values[i]));
      const Floats miss = magnitude - round_e2m1(magnitude);
      runs[i / 4] = fma(miss, miss, runs[i / 4]);
    }
    return ((runs[0] + runs[1]) + (runs[2] + runs[3])) * (scales * scales);
  }
  Floats error{};
  for (const Floats& values : group.values) {
    const Floats code = round_e2m1(abs(scaled(values)));
    const Floats miss = ((code * scales) * outer.amax) / rule_range(rule) - abs(values);
    error = error + (miss * miss);
  }
  return error;
}

MINITE_SIMD Floats tile_error(Rule rule, const BlockGroup* groups, int height, Floats scales,
                              OuterScale outer) {
  Floats errors[kBlockSize];
  int row = 0;
  do {
    errors[row] = group_error(rule, groups[row], scales, outer);
  } while (++row < height);
  return fold_halves(errors, height);
}

template <typename T>
void quantize_rows(const QuantizeArgs& args, const T* x, int64_t first_row, int height) {
  const int64_t k = args.x.k;
  const OuterScale outer = outer_scale(args.rule, args.amax[args.amax_per_row ? first_row : 0]);
  BlockGroup groups[kBlockSize];
  for (int64_t column = 0; column < k; column += kGroupValues) {
    for (int row = 0; row < height; ++row)
      load_group(x + (first_row + row) * k + column, k - column, groups[row]);
    const Floats scales = choose_scales(args.rule, groups, height, outer);
    for (int row = 0; row < height; ++row) {
      const int64_t at = (first_row + row) * k + column;
      store_group(encode_group(args.rule, groups[row], scales, outer), scales,
                  (k - column) / kBlockSize, args.codes + at / 2,
                  args.block_scales + at / kBlockSize);
    }
  }
}

class Format final : public FormatKernels {
 public:
  void amax(const Matrix& x, bool per_row, float* out, Stream /*stream*/) const override {
    std::vector<float> own(per_row ? 0 : x.rows);
    float* rows = per_row ? out : own.data();
    parallel_for(x.rows, x.k / 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        rows[row] =
            x.bf16 != nullptr ? amax_of(x.bf16 + row * x.k, x.k) : amax_of(x.fp32 + row * x.k, x.k);
      }
    });
    if (per_row) return;
    *out = 0;
    for (const float largest : own) *out = max_magnitude(*out, largest);
  }

  void quantize_fp8(const Matrix& x, const float* amax, uint8_t* out,
                    Stream /*stream*/) const override {
    parallel_for(x.rows, x.k, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float encode = fp8_encode_scale(amax[row]);
        for (int64_t i = row * x.k; i < (row + 1) * x.k; i += kWidth)
          narrow_u8(out + i, e4m3_bytes(round_e4m3(load(x.bf16 + i) * encode)));
      }
    });
  }

  void quantize(const QuantizeArgs& args, Stream /*stream*/) const override {
    if (args.feedback.lines != nullptr) return quantize_with_feedback(args);
    const int height = args.tiles ? kBlockSize : 1;
    parallel_for(args.x.rows / height, 2 * args.x.k * height, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * height; row < end * height; row += height) {
        if (args.x.bf16 != nullptr) {
          quantize_rows(args, args.x.bf16, row, height);
        } else {
          quantize_rows(args, args.x.fp32, row, height);
        }
      }
    });
  }
};

}  // namespace

void load_group(const Bf16* source, int64_t count, BlockGroup& group) {
  Words pairs[kBlockSize / 2];
  load_fields(source, count, pairs);
  for (int64_t i = 0; i < kBlockSize / 2; ++i) {
    group.values[2 * i] = first_of_pair(pairs[i]);
    group.values[2 * i + 1] = second_of_pair(pairs[i]);
  }
}

void load_group(const float* source, int64_t count, BlockGroup& group) {
  Words fields[kBlockSize];
  load_fields(source, count, fields);
  for (int i = 0; i < kBlockSize; ++i) group.values[i] = as<Floats>(fields[i]);
}

Floats choose_scales(Rule rule, const BlockGroup* groups, int height, OuterScale outer) {
  return best_scales(rule, magnitudes(groups, height), outer,
                     [&](Floats tried) { return tile_error(rule, groups, height, tried, outer); });
}

GroupCodes encode_group(Rule rule, const BlockGroup& group, Floats scales, OuterScale outer) {
  const GroupEncoder scaled = group_encoder(rule, scales, outer);
  GroupCodes codes{};
  for (int i = 0; i < kBlockSize; ++i) {
    const Floats value = scaled(group.values[i]);
    const Floats magnitude = round_e2m1(abs(value));
    // Codes 2 to 7 are the top bits of 1 to 6. Those of 0 and 0.5 are twice the value.
    const Words index = magnitude < 1.0F ? as<Words>(truncate(magnitude + magnitude))
                                         : (bits(magnitude) >> 22) - 252U;
    codes.halves[i / 8] |= (value < 0.0F ? index | 8U : index) << (4 * (i % 8));
  }
  return codes;
}

void store_group(const GroupCodes& codes, Floats scales, int64_t blocks, uint8_t* code_bytes,
                 uint8_t* scale_bytes, int64_t stride) {
  const Words bytes = e4m3_bytes(scales);
  for (int64_t lane = 0; lane < std::min<int64_t>(blocks, kWidth); ++lane) {
    write<uint32_t>(code_bytes + 8 * lane * stride, codes.halves[0][lane]);
    write<uint32_t>(code_bytes + 8 * lane * stride + 4, codes.halves[1][lane]);
    scale_bytes[lane * stride] = bytes[lane];
  }
}

const FormatKernels& format_kernels() {
  static const Format kernels;
  return kernels;
}

MINITE_SIMD_END
