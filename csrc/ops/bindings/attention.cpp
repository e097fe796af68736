// Each attention kernel as a checked operator, for conformance tests and benchmarks.
// Checking positions, pages and offsets waits for the device; `check_values=False` skips that.
#include "ops/attention/attention.h"

#include <torch/library.h>

#include "ops/attention/ragged_sequences.h"
#include "ops/bindings/common.h"

namespace minite {
namespace {

constexpr int64_t kMaxSize = 1 << 16;

AttentionShape checked_shape(const Engine& engine, int64_t heads, int64_t kv_heads,
                             int64_t head_dim, std::string_view kv_cache, int64_t window = 0) {
  TORCH_CHECK_VALUE(window >= 0 && window <= INT32_MAX,
                    "attention's window must be 0 for none, or a number of keys, got ", window);
  TORCH_CHECK_VALUE(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && heads < kMaxSize &&
                        head_dim > 0 && head_dim < kMaxSize,
                    "attention needs heads to be a multiple of kv_heads, got ", heads, " and ",
                    kv_heads, " of size ", head_dim);
  const AttentionShape shape{static_cast<int>(heads), static_cast<int>(kv_heads),
                             static_cast<int>(head_dim), parse_kv_format("kv_cache", kv_cache),
                             static_cast<int>(window)};
  const std::string refusal = engine.kernels->attention.refusal(shape);
  TORCH_CHECK_VALUE(refusal.empty(), engine.name(), " attention: ", refusal);
  return shape;
}

// What rotate, decode and rotate_backward share. The head size is the width of `rope`.
struct QkvCall {
  QkvCall(const char* op, std::string_view backend, const QkvInput& raw, int64_t heads,
          int64_t kv_heads, std::string_view kv_cache, int64_t window = 0)
      : engine(select_engine(backend, raw.qkv.device())),
        scope(engine.device),
        check(op, engine.device) {
    input.rope = check.input("rope", raw.rope, at::kFloat, {kAnySize, kAnySize});
    const int64_t dim = raw.rope.size(1);
    input.shape = checked_shape(engine, heads, kv_heads, dim, kv_cache, window);
    input.qkv =
        check.input("qkv", raw.qkv, at::kBFloat16, {kAnySize, (heads + 2 * kv_heads) * dim});
    input.positions = check.input("positions", raw.positions, at::kInt, {rows()});
    TORCH_CHECK_VALUE(raw.q_gain.defined() == raw.k_gain.defined(), op,
                      ": give both q_gain and k_gain, or neither");
    input.q_gain = check.optional("q_gain", raw.q_gain, at::kBFloat16, {dim});
    input.k_gain = check.optional("k_gain", raw.k_gain, at::kBFloat16, {dim});
    input.epsilon = raw.epsilon;
  }

  [[nodiscard]] int64_t rows() const { return input.qkv.size(0); }

  void check_cache(const at::Tensor& cache) const {
    check.output("cache", cache, at::kByte,
                 {kAnySize, engine.kernels->attention.page_bytes(input.shape)});
  }

  Engine engine;
  OpScope scope;
  Checker check;
  QkvInput input;
};

QkvInput unchecked(const at::Tensor& qkv, const at::Tensor& positions, const at::Tensor& rope,
                   const OptionalTensor& q_gain, const OptionalTensor& k_gain, double epsilon) {
  return {{},
          qkv,
          positions,
          rope,
          q_gain.value_or(at::Tensor()),
          k_gain.value_or(at::Tensor()),
          static_cast<float>(epsilon)};
}

std::tuple<int64_t, int64_t> cache_sizes_op(int64_t heads, int64_t kv_heads, int64_t head_dim,
                                            c10::Device device, std::string_view kv_cache,
                                            int64_t rows, int64_t max_pages,
                                            std::string_view backend) {
  const Engine engine = select_engine(backend, device);
  const AttentionShape shape = checked_shape(engine, heads, kv_heads, head_dim, kv_cache);
  const AttentionKernels& kernels = engine.kernels->attention;
  return {kernels.page_bytes(shape), kernels.decode_scratch_bytes(shape, rows, max_pages)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> rotate_op(
    const at::Tensor& qkv, const at::Tensor& positions, const at::Tensor& rope, int64_t heads,
    int64_t kv_heads, const OptionalTensor& cache, const OptionalTensor& pages,
    std::string_view kv_cache, const OptionalTensor& q_gain, const OptionalTensor& k_gain,
    double epsilon, std::string_view backend, bool check_values) {
  const QkvCall call("rotate", backend, unchecked(qkv, positions, rope, q_gain, k_gain, epsilon),
                     heads, kv_heads, kv_cache);
  TORCH_CHECK_VALUE(cache.has_value() == pages.has_value(),
                    "rotate: give both cache and pages, or neither");
  const at::Tensor row_pages = call.check.optional("pages", pages, at::kInt, {call.rows()});
  if (cache) call.check_cache(*cache);
  if (check_values) call.check.range("positions", positions, 0, rope.size(0));
  if (check_values && cache) call.check.range("pages", row_pages, 0, cache->size(0));
  const Heads result = rotate(call.engine, call.input, cache.value_or(at::Tensor()), row_pages);
  return {result.q, result.k, result.v};
}

at::Tensor decode_op(const at::Tensor& qkv, const at::Tensor& positions, const at::Tensor& rope,
                     int64_t heads, int64_t kv_heads, const at::Tensor& cache,
                     const at::Tensor& page_table, const at::Tensor& scratch,
                     std::string_view kv_cache, const OptionalTensor& q_gain,
                     const OptionalTensor& k_gain, double epsilon, std::string_view backend,
                     bool check_values, int64_t window) {
  const QkvCall call("decode", backend, unchecked(qkv, positions, rope, q_gain, k_gain, epsilon),
                     heads, kv_heads, kv_cache, window);
  call.check_cache(cache);
  const at::Tensor table =
      call.check.input("page_table", page_table, at::kInt, {call.rows(), kAnySize});
  call.check.output("scratch", scratch, at::kByte, {kAnySize});
  const int64_t needed = call.engine.kernels->attention.decode_scratch_bytes(
      call.input.shape, call.rows(), table.size(1));
  TORCH_CHECK_VALUE(scratch.numel() >= needed, "decode: scratch needs ", needed, " bytes, got ",
                    scratch.numel());
  if (check_values) {
    call.check.range("positions", positions, -1,
                     std::min(rope.size(0), table.size(1) * kPageTokens));
    call.check.range("page_table", table, 0, cache.size(0));
  }
  return attend_cached(call.engine, call.input, cache, table, scratch);
}

std::tuple<at::Tensor, OptionalTensor, OptionalTensor> rotate_backward_op(
    const at::Tensor& qkv, const at::Tensor& positions, const at::Tensor& rope, int64_t heads,
    int64_t kv_heads, const at::Tensor& grad_q, const at::Tensor& grad_k, const at::Tensor& grad_v,
    const OptionalTensor& q_gain, const OptionalTensor& k_gain, double epsilon,
    std::string_view backend, bool check_values) {
  const QkvCall call("rotate_backward", backend,
                     unchecked(qkv, positions, rope, q_gain, k_gain, epsilon), heads, kv_heads,
                     "bf16");
  if (check_values) call.check.range("positions", positions, 0, rope.size(0));
  const int64_t dim = rope.size(1);
  const Heads grad{call.check.input("grad_q", grad_q, at::kBFloat16, {call.rows(), heads, dim}),
                   call.check.input("grad_k", grad_k, at::kBFloat16, {call.rows(), kv_heads, dim}),
                   call.check.input("grad_v", grad_v, at::kBFloat16, {call.rows(), kv_heads, dim})};
  const auto gain = [&] {
    return q_gain ? allocate_zeros({dim}, at::kFloat, qkv.device()) : at::Tensor();
  };
  const at::Tensor grad_q_gain = gain();
  const at::Tensor grad_k_gain = gain();
  return {rotate_backward(call.engine, call.input, grad, grad_q_gain, grad_k_gain),
          if_defined(grad_q_gain), if_defined(grad_k_gain)};
}

Heads checked_heads(const Checker& check, const at::Tensor& q, const at::Tensor& k,
                    const at::Tensor& v, int64_t key_rows) {
  Heads heads{.q = check.input("q", q, at::kBFloat16, {kAnySize, kAnySize, kAnySize})};
  heads.k = check.input("k", k, at::kBFloat16, {key_rows, kAnySize, q.size(2)});
  heads.v = check.input("v", v, at::kBFloat16, k.sizes());
  return heads;
}

void check_offsets(const Checker& check, const Offsets& offsets, const Heads& heads) {
  check.range("q_offsets", offsets.queries, 0, heads.q.size(0) + 1);
  check.range("k_offsets", offsets.keys, 0, heads.k.size(0) + 1);
  const at::Tensor queries = offsets.queries.diff();
  check.range("the queries of a sequence", queries, 0, offsets.max_queries + 1);
  check.range("a sequence's keys less its queries", offsets.keys.diff().sub(queries), 0,
              heads.k.size(0) + 1);
}

std::tuple<at::Tensor, at::Tensor> attend_op(const at::Tensor& q, const at::Tensor& k,
                                             const at::Tensor& v, const at::Tensor& q_offsets,
                                             const at::Tensor& k_offsets, int64_t max_queries,
                                             std::string_view kv_cache, std::string_view backend,
                                             bool check_values, int64_t window) {
  const Engine engine = select_engine(backend, q.device());
  const OpScope scope(q.device());
  const Checker check("attend", q.device());
  const Heads heads = checked_heads(check, q, k, v, kAnySize);
  const Offsets offsets{check.input("q_offsets", q_offsets, at::kInt, {kAnySize}),
                        check.input("k_offsets", k_offsets, at::kInt, q_offsets.sizes()),
                        max_queries};
  TORCH_CHECK_VALUE(q_offsets.numel() > 0, "attend: q_offsets needs at least one entry");
  if (check_values) check_offsets(check, offsets, heads);
  const Attended result =
      attend(engine, checked_shape(engine, q.size(1), k.size(1), q.size(2), kv_cache, window),
             heads, offsets);
  return {result.out, result.log_sum_exp};
}

// A group is the rows of a prefix and then of each sequence that continues it.
std::vector<RaggedSequence> sequences_of(const std::vector<std::vector<int64_t>>& groups,
                                         int64_t rows) {
  std::vector<RaggedSequence> sequences;
  int64_t next = 0;
  for (const std::vector<int64_t>& group : groups) {
    RaggedSequence prefix{.prefix_first = static_cast<int32_t>(next)};
    for (const int64_t count : group) {
      TORCH_CHECK_VALUE(count > 0 && count <= rows - next, "attend_backward: ", count,
                        " rows do not fit after ", next, " of ", rows);
      prefix.rows = static_cast<int32_t>(count);
      sequences.push_back(prefix);
      if (prefix.prefix_rows == 0) prefix.prefix_rows = prefix.rows;
      next += count;
    }
  }
  TORCH_CHECK_VALUE(next == rows && rows > 0, "attend_backward: the groups must cover all ", rows,
                    " rows and at least one, got ", next);
  return sequences;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attend_backward_op(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& grad_out,
    const std::vector<std::vector<int64_t>>& groups, std::string_view backend) {
  const Engine engine = select_engine(backend, q.device());
  const OpScope scope(q.device());
  const Checker check("attend_backward", q.device());
  const Heads heads = checked_heads(check, q, k, v, q.size(0));
  const at::Tensor grad = check.input("grad_out", grad_out, at::kBFloat16, q.sizes());
  const AttentionShape shape = checked_shape(engine, q.size(1), k.size(1), q.size(2), "bf16");
  const RaggedSequences sequences(sequences_of(groups, q.size(0)), 0, engine.device,
                                  best_gradient_path(engine, shape));
  const Heads result =
      sequences.backward(engine, {heads, sequences.attend(engine, shape, heads), grad}, 0);
  return {result.q, result.k, result.v};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(minite, library) {
  const std::string qkv = "(Tensor qkv, Tensor positions, Tensor rope, int heads, int kv_heads, ";
  const std::string gains = "Tensor? q_gain=None, Tensor? k_gain=None, float epsilon=0., ";
  const std::string options = "str backend='auto', bool check_values=True) -> ";
  const std::string windowed = "str backend='auto', bool check_values=True, int window=0) -> ";
  library.def(
      "cache_sizes(int heads, int kv_heads, int head_dim, Device device, str kv_cache='bf16', "
      "int rows=1, int max_pages=1, str backend='auto') -> (int page_bytes, int scratch_bytes)",
      &cache_sizes_op);
  library.def(
      ("rotate" + qkv + "Tensor(a!)? cache=None, Tensor? pages=None, str kv_cache='bf16', " +
       gains + options + "(Tensor q, Tensor k, Tensor v)")
          .c_str(),
      &rotate_op);
  library.def(("decode" + qkv +
               "Tensor(a!) cache, Tensor page_table, Tensor(b!) scratch, str kv_cache='bf16', " +
               gains + windowed + "Tensor")
                  .c_str(),
              &decode_op);
  library.def(("rotate_backward" + qkv + "Tensor grad_q, Tensor grad_k, Tensor grad_v, " + gains +
               options + "(Tensor grad_qkv, Tensor? grad_q_gain, Tensor? grad_k_gain)")
                  .c_str(),
              &rotate_backward_op);
  library.def(("attend(Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, "
               "int max_queries, str kv_cache='bf16', " +
               windowed + "(Tensor out, Tensor log_sum_exp)")
                  .c_str(),
              &attend_op);
  library.def(
      "attend_backward(Tensor q, Tensor k, Tensor v, Tensor grad_out, int[][] groups, "
      "str backend='auto') -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)",
      &attend_backward_op);
}

}  // namespace minite
