"""Every back end's embedding, log-softmax and token choice."""

import pytest
import torch
from conformance import assert_close, assert_same

each_vocab = pytest.mark.parametrize("vocab", [5, 1003, 49_152, 151_936])


def choose(target, logits, **options):
    rows = len(logits)
    keys = torch.arange(rows, device=target.device) * 7919
    return target.choose(logits, keys, target.ints([3] * rows), **options)


def test_embed(target):
    table = target.normal(50, 2064)
    tokens = target.ints([49, -1, 0, 7, 7])
    assert_same("rows", target.embed(table, tokens), table[tokens] * (tokens >= 0)[:, None])


@each_vocab
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_score_matches_float64(target, vocab, temperature):
    logits = target.normal(4, vocab, scale=4)
    logits[1] += 200
    logits[2, 1:3] = -torch.inf
    tokens = target.ints([vocab - 1, 0, 3, vocab // 2])
    log_probs, entropy, log_sum_exp = target.score(logits, tokens, temperature)
    scores = logits.double() / temperature
    expected = scores.log_softmax(1)
    limits = {"rms": 1e-4, "each": 1e-4}
    assert_close("log-probs", log_probs, expected[range(4), tokens], **limits)
    assert_close("entropy", entropy, torch.special.entr(expected.exp()).sum(1), **limits)
    assert_close("log-sum-exp", log_sum_exp[:, None], scores.logsumexp(1, keepdim=True), **limits)


@each_vocab
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.7, "top_p": 0.9, "top_k": 40}, {"temperature": 0.0}],
    ids=["plain", "filtered", "greedy"],
)
def test_choose_reports_the_bits_of_score(target, vocab, options):
    logits = target.normal(3, vocab, scale=3)
    tokens, log_probs, entropy, _ = choose(target, logits, **options)
    scored = target.score(logits.flip(0), tokens.flip(0), options.get("temperature") or 1.0)
    assert_same("log-probs", log_probs, scored[0].flip(0))
    assert_same("entropy", entropy, scored[1].flip(0))
    assert_same("one row alone", choose(target, logits[:1], **options)[0], tokens[:1])


def test_greedy_choice_takes_the_lowest_id_of_a_tie(target):
    logits = target.normal(2, 20_000)
    logits[0, [19_999, 4100, 4097, 12]] = 9
    logits[1] = -logits[1].abs() - 1
    logits[1, 16_390], logits[1, 16_500] = -0.0, 0.0
    assert choose(target, logits, temperature=0.0)[0].tolist() == [12, 16_390]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 7),
        ({"temperature": 2.0}, 7),
        ({"top_k": 2}, 2),
        ({"top_k": 3}, 4),  # the third and fourth tie
        ({"top_p": 0.5}, 2),
        ({"top_p": 0.75}, 4),
        ({"top_k": 2, "top_p": 0.5}, 1),
        ({"top_p": 1e-6}, 1),
    ],
    ids=str,
)
def test_draws_follow_the_kept_probabilities(target, options, kept):
    draws = 600 if target.device == "cpu" else 4000
    ids = [4100, 3, 4, 4199, 2050, 0, 900]
    likely = torch.tensor([1.0, 0.5, -0.25, -0.25, -0.5, -1.0, -2.0], device=target.device)
    logits = torch.full((draws, 4200), -60, dtype=torch.bfloat16, device=target.device)
    logits[:, ids] = likely.bfloat16()
    counts = choose(target, logits, **options)[0].bincount(minlength=4200)[ids[:kept]]
    assert counts.sum() == draws, counts
    expected = (likely[:kept] / options.get("temperature", 1.0)).softmax(0) * draws
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all(), (counts, expected)


def test_choose_moves_rows_on_and_stops_them(target):
    logits = torch.zeros(6, 40, dtype=torch.bfloat16, device=target.device)
    logits[range(6), [1, 2, 9, 3, 4, 5]] = 50
    logits[4, 30], logits[5, 30] = torch.nan, torch.inf
    tokens, log_probs, _, positions = target.choose(
        logits,
        torch.arange(6, device=target.device),
        target.ints([5, -1, 5, 7, 5, 5]),
        last_positions=target.ints([7] * 6),
        stop_tokens=target.ints([8, 9]),
    )
    assert tokens[:4].tolist() == [1, -1, 9, 3]
    assert positions.tolist() == [6, -1, -1, -1, -1, -1]
    assert not log_probs[4:].isfinite().any()
    assert ((tokens[4:] >= 0) & (tokens[4:] < 40)).all()
