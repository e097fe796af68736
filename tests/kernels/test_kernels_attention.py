"""Every back end's RoPE and attention: right against float64, and decoding has prefill's bits."""

from itertools import accumulate

import pytest
import torch
from conformance import (
    BF16_STEP,
    assert_close,
    assert_same,
    rope_table,
    split_and_rotate,
)

from minite._native import ops

PAGE_TOKENS = 64
EPSILON = 1e-6
NAN_BYTE = 0xFF  # NaN in every number format that a cache holds
# Query heads, KV heads and head size: groups of 1, 3 to 7, and 16.
SHAPES = [(2, 2, 128), (6, 2, 64), (4, 1, 128), (7, 1, 64), (16, 1, 128)]
SHAPES += [(10, 2, 128), (6, 1, 128), (7, 1, 128), (4, 2, 256), (5, 1, 256)]
QWEN3_4B = (32, 8, 128)

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda s: "x".join(map(str, s)))
each_cache = pytest.mark.parametrize("kv_cache", ["bf16", "fp8", "nvfp4"])


class Sequences:
    """Random projections of packed sequences. Heads from size 128 have QK-norm, as in Qwen3."""

    def __init__(self, target, shape, lengths, kv_cache="bf16", window=0):
        self.window = window
        self.target, self.lengths, self.kv_cache = target, lengths, kv_cache
        self.heads, self.kv_heads, self.dim = shape
        self.offsets = [0, *accumulate(lengths)]
        rows, all_heads = self.offsets[-1], self.heads + 2 * self.kv_heads
        sizes = target.normal(rows, all_heads, 1, scale=0.3).exp()
        self.qkv = (target.normal(rows, all_heads, self.dim) * sizes).flatten(1)
        self.positions = target.ints([i for length in lengths for i in range(length)])
        self.rope = rope_table(max(lengths), self.dim, target.device)
        self.gains = [
            target.normal(self.dim, scale=0.2, mean=1.3) if self.dim >= 128 else None for _ in "qk"
        ]

    def run(self, op, rows, positions, *cache, **window):
        head_counts = self.heads, self.kv_heads
        options = self.kv_cache, *self.gains, EPSILON
        return op(self.qkv[rows], positions, self.rope, *head_counts, *cache, *options, **window)

    def rotate(self):
        return self.run(self.target.rotate, slice(None), self.positions, None, None)

    def attend(self, last):
        """The rows of the last `last` tokens of each sequence, their output and log-sum-exp."""
        q, k, v = self.rotate()
        counts = [min(last, length) for length in self.lengths]
        ends = zip(self.offsets[1:], counts, strict=True)
        rows = self.target.ints([row for end, count in ends for row in range(end - count, end)])
        offsets = self.target.ints([0, *accumulate(counts)]), self.target.ints(self.offsets)
        options = max(counts), self.kv_cache
        return rows, *self.target.attend(q[rows], k, v, *offsets, *options, window=self.window)

    def expected(self, last):
        q, k, v = (x.double().transpose(0, 1) for x in self.rotate())
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, 0) for x in (k, v))
        outs, sums = [], []
        for end, length in zip(self.offsets[1:], self.lengths, strict=True):
            count, keys = min(last, length), slice(end - length, end)
            queries = q[:, end - count : end]
            seen = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(length - count)
            if self.window:
                seen = seen.triu(length - count - self.window + 1)
            outs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    queries, k[:, keys], v[:, keys], seen
                )
            )
            scores = queries @ k[:, keys].mT * self.dim**-0.5
            sums.append(scores.masked_fill(~seen, -torch.inf).logsumexp(-1))
        return torch.cat(outs, 1).transpose(0, 1), torch.cat(sums, 1)


def check_attend(sequences, last):
    _, out, log_sum_exp = sequences.attend(last)
    expected_out, expected_sums = sequences.expected(last)
    # Tensor cores take the softmax's weights in BF16, which rounds a second time.
    assert_close("out [row, head, dim]", out, expected_out, rms=1.5 * BF16_STEP)
    assert_close("log-sum-exp [head, row]", log_sum_exp, expected_sums, rms=1e-4, each=1e-3)


def check_decode(sequences, steps, last):
    """Decodes the last tokens of each sequence. One that is shorter than `steps` starts idle."""
    target, lengths = sequences.target, sequences.target.ints(sequences.lengths)
    max_pages = -(-max(sequences.lengths) // PAGE_TOKENS) + 1
    page_bytes, scratch_bytes = target.cache_sizes(
        sequences.heads,
        sequences.kv_heads,
        sequences.dim,
        torch.device(target.device),
        sequences.kv_cache,
        len(lengths),
        max_pages,
    )
    # Pages come in shuffled order, and entries past a sequence's end all name page 0.
    used = torch.arange(max_pages, device=target.device) * PAGE_TOKENS < lengths[:, None]
    table = torch.zeros_like(used, dtype=torch.int32)
    table[used] = 1 + target.normal(int(used.sum()), dtype=torch.float32).argsort().int()
    cache = table.new_full((1 + int(used.sum()), page_bytes), NAN_BYTE, dtype=torch.uint8)
    scratch = cache.new_zeros(scratch_bytes)

    owner = torch.repeat_interleave(lengths.long())
    prompt = sequences.positions < lengths[owner] - steps
    positions = sequences.positions[prompt]
    pages = table[owner[prompt], positions // PAGE_TOKENS]
    sequences.run(target.rotate, prompt, positions, cache, pages)

    rows, out, _ = sequences.attend(last)
    prefill = out.new_zeros(sequences.offsets[-1], *out.shape[1:])
    prefill[rows] = out
    for back in range(steps, 0, -1):
        positions = (lengths - back).clamp_min(-1)
        rows = target.ints(sequences.offsets[:-1]) + positions.clamp_min(0)
        assert_same(
            f"decoding [row, head, dim] at positions {positions.tolist()[:16]}",
            sequences.run(
                target.decode, rows, positions, cache, table, scratch, window=sequences.window
            ),
            prefill[rows].masked_fill((positions < 0)[:, None, None], 0),
        )
    assert_same("the unused page", cache[0], torch.full_like(cache[0], NAN_BYTE))


@each_shape
def test_rotate_matches_float64(target, shape):
    s = Sequences(target, shape, [3, 70])
    gains = [None if gain is None else gain.double() for gain in s.gains]
    angles = s.rope[s.positions].double()
    expected = split_and_rotate(s.qkv.double(), angles, s.heads, s.kv_heads, gains, EPSILON)
    for name, actual, wanted in zip("qkv", s.rotate(), expected, strict=True):
        assert_close(f"{name} [row, head, dim]", actual, wanted)


@pytest.mark.parametrize(("kv_cache", "error"), [("fp8", 0.03), ("nvfp4", 0.11)])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_quantised_cache_rounds_as_reference_does(target, kv_cache, error, dim):
    qkv = target.awkward(40, 6 * dim)
    qkv[7] = 0
    # Position 0 turns nothing, so the keys reach the rounding with the same bits everywhere.
    inputs = qkv, target.ints([0] * 40), rope_table(1, dim, target.device)
    result = target.rotate(*inputs, 2, 2, kv_cache=kv_cache)
    expected = ops.rotate(*(x.cpu() for x in inputs), 2, 2, kv_cache=kv_cache, backend="reference")
    for name, actual, wanted in zip("qkv", result, expected, strict=True):
        assert_same(f"{name} [row, head, dim]", actual, wanted)
    assert_close("v", result[2], qkv.view(40, 6, dim)[:, 4:], rms=error, each=1)


@each_shape
def test_attend_matches_float64(target, shape):
    check_attend(Sequences(target, shape, [1, 65, 130]), last=130)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_attend_with_fewer_queries_than_keys(target, dim):
    check_attend(Sequences(target, (2, 1, dim), [5, 270, 2200]), last=20)


@pytest.mark.parametrize("window", [1, 7, 64, 129, 300])
@pytest.mark.parametrize("shape", [(1, 1, 64), (5, 1, 128), (2, 1, 256)], ids=str)
def test_attend_in_a_window_matches_float64(target, shape, window):
    check_attend(Sequences(target, shape, [1, 65, 450], window=window), last=200)


@pytest.mark.parametrize("window", [0, 20, 130])
def test_bits_do_not_follow_the_first_query(target, window):
    sequences = Sequences(target, (2, 1, 64), [300, 2, 129], window=window)
    _, whole, _ = sequences.attend(300)
    for last in (1, 45, 173):
        rows, out, _ = sequences.attend(last)
        assert_same(f"the last {last} queries", out, whole[rows])


@each_shape
@each_cache
def test_decode_matches_prefill_bitwise(target, shape, kv_cache):
    check_decode(Sequences(target, shape, [1, 65, 129, 258], kv_cache), steps=3, last=5)


@each_cache
def test_decode_matches_prefill_bitwise_across_many_chunks(target, kv_cache):
    check_decode(Sequences(target, (2, 1, 128), [2049, 3100], kv_cache), steps=2, last=2)


@each_cache
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 1, 64), 1),
        ((9, 1, 64), 30),
        ((2, 1, 128), 1100),
        ((5, 1, 256), 129),
        ((2, 1, 256), 512),
    ],
    ids=str,
)
def test_decode_in_a_window_matches_prefill_bitwise(target, shape, window, kv_cache):
    """The window's start crosses the border of a page, a tile, a short chunk and a long one.

    Just past a border, prefill still visits what decoding skips.
    """
    lengths = [2, *(window + border + 1 for border in (0, 64, 128, 256, 2048))]
    check_decode(Sequences(target, shape, lengths, kv_cache, window), steps=3, last=40)


@pytest.mark.large
def test_attend_at_the_qwen3_4b_shape(target):
    check_attend(Sequences(target, QWEN3_4B, [2048, 1, 700, 128, 255]), last=2048)
    check_attend(Sequences(target, QWEN3_4B, [20_480, 5000]), last=200)


@pytest.mark.large
@each_cache
@pytest.mark.parametrize(
    ("shape", "lengths", "window"),
    [
        (QWEN3_4B, [20_480, 16_390, 4100, 1030, 7], 0),
        (QWEN3_4B, list(range(1, 600, 2)), 0),
        ((9, 3, 64), [5000, *range(3, 1300, 41)], 0),
        (QWEN3_4B, [20_480, 7175, 4100, 7], 4096),
        ((8, 4, 256), [20_480, *range(3, 3000, 41)], 1024),
        ((8, 4, 256), [20_480, 4100, 7], 0),
    ],
    ids=["long", "many", "smollm", "mistral", "gemma-local", "gemma-global"],
)
def test_decode_matches_prefill_bitwise_at_scale(target, kv_cache, shape, lengths, window):
    check_decode(Sequences(target, shape, lengths, kv_cache, window), steps=12, last=max(lengths))


@pytest.mark.large
@each_cache
@pytest.mark.parametrize("shape", [QWEN3_4B, (40, 4, 128), (16, 8, 64), (28, 4, 64)], ids=str)
@pytest.mark.parametrize("order", [1, -1], ids=["long-first", "long-last"])
def test_ragged_decoding_matches_prefill_bitwise(target, shape, order, kv_cache):
    """On Hopper, the first rows are cut into other tasks than the last. Some rows start idle."""
    lengths = [8000, 6150, 3100, 2565, 2053, *range(1, 71)]
    check_decode(Sequences(target, shape, lengths[::order], kv_cache), steps=12, last=12)


@pytest.mark.large
@each_cache
@pytest.mark.parametrize(
    "lengths",
    [range(1120, 1190), range(2030, 2062), range(2540, 2580), [9000, 4355, *range(2, 2600, 130)]],
    ids=["short-chunks", "into-long-chunks", "past-the-longest-task", "ragged"],
)
def test_full_batches_match_prefill_bitwise(target, lengths, kv_cache):
    """There is more work than the card runs at once, and rows cross borders while they decode."""
    check_decode(Sequences(target, (16, 8, 128), list(lengths), kv_cache), steps=12, last=12)


@pytest.mark.large
@pytest.mark.parametrize("shape", [QWEN3_4B, (40, 4, 128), (16, 8, 64)], ids=str)
@pytest.mark.parametrize("short_rows", [50, 70])
def test_streamed_chunks_match_prefill_bitwise(target, shape, short_rows):
    """Short rows fill the card, so a block of a long row has chunks for all four of its warps."""
    lengths = [16_390, 11_000, 8200, 3100, *range(1, 1 + short_rows)]
    check_decode(Sequences(target, shape, lengths, "nvfp4"), steps=12, last=12)
