// The row-wise step in front of a linear layer, and the quantising of its result.
#include "format/fp8.h"
#include "kernels/cpu/tuned/gemm.h"
#include "kernels/cpu/tuned/quantize.h"

MINITE_SIMD_BEGIN
namespace {

// Returns the row's values: `out`, or the input itself if nothing needs writing.
const Bf16* run_row_op(const PrepareArgs& args, int64_t row, Bf16* out) {
  const int64_t k = args.k;
  if (is_gated(args.op)) {
    const bool gelu = args.op == RowOp::kGeGlu;
    const Bf16* gates = args.x + 2 * row * k;
    for (int64_t i = 0; i < k; i += kWidth) {
      const Floats gate = load(gates + i);
      store(out + i, (gate * sigmoid(gelu ? gelu_logits(gate) : gate)) * load(gates + k + i));
    }
    return out;
  }
  const Bf16* x = args.x + row * k;
  if (args.op == RowOp::kCopy) {
    if (args.values != nullptr && out != x) std::copy_n(x, k, out);
    return x;
  }
  if (args.addend != nullptr) {
    Bf16* sum = args.sum + row * k;
    const Bf16* addend = args.addend + row * k;
    for (int64_t i = 0; i < k; i += kWidth) store(sum + i, load(x + i) + load(addend + i));
    x = sum;
  }
  const float scale = inverse_rms(x, k, args.epsilon);
  const Bf16* gain = args.gain;
  for (int64_t i = 0; i < k; i += kWidth) store(out + i, (load(x + i) * scale) * load(gain + i));
  return out;
}

// Writes the first `blocks` lanes, one to each row of `out`.
void store_activations(const GroupCodes& codes, Floats scales, int64_t blocks,
                       Strided<ActivationBlock> out) {
  static constexpr int8_t kOnes[kBlockSize] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  Bytes expanded[4];
  expand_codes(codes.halves[0], expanded[0], expanded[1]);
  expand_codes(codes.halves[1], expanded[2], expanded[3]);
  const Ints code_sums = dot_bytes(expanded, kOnes) - kBlockSize * kCodeOffset;
  const Floats scale = scales * (256.0F / 4);  // both sides' codes are doubled
  const Floats offset = to_floats(code_sums * -kCodeOffset) * scale;
  Words signed_codes[4];
  for (int i = 0; i < 4; ++i) signed_codes[i] = as<Words>(expanded[i] - uint8_t{kCodeOffset});
  for (int64_t lane = 0; lane < std::min<int64_t>(blocks, kWidth); ++lane) {
    ActivationBlock& block = *out.row(lane);
    for (int64_t i = 0; i < 4; ++i) write<uint32_t>(block.codes + 4 * i, signed_codes[i][lane]);
    block.scale = scale[lane];
    block.offset = offset[lane];
  }
}

// Returns the row's multiplier.
float quantize_row(const PrepareArgs& args, int64_t row, const Bf16* values) {
  const int64_t k = args.k;
  const float own_amax = amax_of(values, k);
  const float amax =
      args.amax != nullptr && own_amax <= kFloatMax ? args.amax[row * args.amax_stride] : own_amax;
  if (args.format.activations == NumberFormat::kFp8) {
    const float encode = fp8_encode_scale(amax);
    Bf16* out = static_cast<Bf16*>(args.operand.data) + row * k;
    for (int64_t i = 0; i < k; i += kWidth)
      narrow_u16(out + i, bits(round_e4m3(load(values + i) * encode)) >> 16);
    return fp8_row_multiplier(amax, own_amax);
  }
  const Rule rule = args.format.rule;
  const OuterScale outer = outer_scale(rule, amax);
  const Strided<ActivationBlock> panel =
      activation_panel(args.operand, args.rows, k, row / kPanelRows);
  for (int64_t first = 0; first < k; first += kGroupValues) {
    BlockGroup group;
    load_group(values + first, k - first, group);
    const Floats scales = choose_scales(rule, &group, 1, outer);
    store_activations(encode_group(rule, group, scales, outer), scales, (k - first) / kBlockSize,
                      panel.from(first / kBlockSize, row % kPanelRows));
  }
  return outer_multiplier(rule, amax);
}

}  // namespace

void prepare_rows(const PrepareArgs& args) {
  const bool quantized = args.format.activations != NumberFormat::kBf16;
  parallel_for(args.rows, quantized ? 2 * args.k : args.k / 2, [&](int64_t begin, int64_t end) {
    const Scratch<Bf16> own(args.k);
    for (int64_t row = begin; row < end; ++row) {
      const Bf16* values =
          run_row_op(args, row, args.values != nullptr ? args.values + row * args.k : own.at());
      if (quantized) args.operand.multipliers[row] = quantize_row(args, row, values);
    }
  });
}

MINITE_SIMD_END
