// Rounding with error feedback. A lane is a row.
#include "kernels/cpu/tuned/quantize.h"

MINITE_SIMD_BEGIN
namespace {

// Independent chains of additions that hide one another's latency, and fit AVX2's registers.
constexpr int kChains = 8;

// As BlockRounder.
struct GroupRounder {
  GroupEncoder scaled;
  Floats unit;

  [[nodiscard]] MINITE_SIMD Floats operator()(Floats values) const {
    const Floats code = round_e2m1(abs(scaled(values)));
    return as<Floats>(bits(code) | (bits(values) & 0x80000000U)) * unit;
  }
};

MINITE_SIMD GroupRounder group_rounder(Rule rule, Floats scales, OuterScale outer) {
  return {group_encoder(rule, scales, outer), scales * outer.decode};
}

// For each i below `count`: totals[i] += the sum over j of terms[j] * factors[i, j], in order.
MINITE_SIMD void add_products(Floats* totals, int count, const Floats* terms, int num_terms,
                              const float* factors, int64_t i_stride, int64_t j_stride) {
  for (int first = 0; first < count; first += kChains) {
    Floats chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = totals[first + i];
    for (int j = 0; j < num_terms; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < kChains; ++i) {
        chains[i] = fma(terms[j], splat(factors[(first + i) * i_stride + j * j_stride]), chains[i]);
      }
    }
    for (int i = 0; i < kChains; ++i) totals[first + i] = chains[i];
  }
}

// Rounds `count` rows, at most kWidth, that have one outer scale. `lines` is the table in FP32.
void round_rows(const QuantizeArgs& args, const float* lines, int64_t first_row, int64_t count) {
  const FeedbackTable& table = args.feedback;
  const int64_t k = args.x.k;
  const int64_t width = table.width();
  const OuterScale outer = outer_scale(args.rule, args.amax[args.amax_per_row ? first_row : 0]);
  Floats sums[kMaxFeedbackRank] = {};
  Bf16 blocks[kGroupValues] = {};
  for (int64_t column = 0; column < k; column += kBlockSize, lines += kBlockSize * width) {
    for (int64_t row = 0; row < count; ++row) {
      std::copy_n(args.x.bf16 + (first_row + row) * k + column, kBlockSize,
                  blocks + row * kBlockSize);
    }
    BlockGroup weights;
    load_group(blocks, kGroupValues, weights);
    BlockGroup targets = weights;
    add_products(targets.values, kBlockSize, sums, table.rank, lines + table.gains(), width, 1);

    const float* neighbours = lines + table.neighbours();
    const Floats scales = best_scales(args.rule, magnitudes(&targets, 1), outer, [&](Floats tried) {
      const GroupRounder rounded = group_rounder(args.rule, tried, outer);
      Floats costs[kBlockSize];
      for (int i = 0; i < kBlockSize; ++i) {
        const Floats miss = targets.values[i] - rounded(targets.values[i]);
        costs[i] = (miss * miss) * neighbours[i * width + i];
      }
      return fold_halves(costs, kBlockSize);
    });

    const GroupRounder rounded = group_rounder(args.rule, scales, outer);
    BlockGroup moved = targets;
    Floats errors[kBlockSize];
    for (int i = 0; i < kBlockSize; ++i) {
      const Floats value = rounded(moved.values[i]);
      errors[i] = weights.values[i] - value;
      for (int j = i + 1; j < kBlockSize; ++j) {
        moved.values[j] =
            fma(targets.values[i] - value, splat(neighbours[j * width + i]), moved.values[j]);
      }
    }
    add_products(sums, table.rank, errors, kBlockSize, lines, 1, width);

    const int64_t at = first_row * k + column;
    store_group(encode_group(args.rule, moved, scales, outer), scales, count, args.codes + at / 2,
                args.block_scales + at / kBlockSize, k / kBlockSize);
  }
}

}  // namespace

void quantize_with_feedback(const QuantizeArgs& args) {
  const int64_t size = args.x.k * args.feedback.width();
  const Scratch<float> lines(size);
  for (int64_t i = 0; i < size; i += kWidth) store(lines.at(i), load(args.feedback.lines + i));
  const auto is_alike = [&](int64_t a, int64_t b) {
    return !args.amax_per_row || args.amax[a] == args.amax[b];
  };
  parallel_for(ceil_div(args.x.rows, kWidth), size, [&](int64_t begin, int64_t end) {
    const int64_t last = std::min(end * kWidth, args.x.rows);
    for (int64_t row = begin * kWidth, count = 0; row < last; row += count) {
      count = 1;
      while (count < kWidth && row + count < last && is_alike(row, row + count)) ++count;
      round_rows(args, lines.at(), row, count);
    }
  });
}

MINITE_SIMD_END
