import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minite
from minite.objective import LossOptions, kl_penalty, teacher_penalty
from minite.training.rollouts import overlong_penalty

NAN = math.nan
CORRECTIONS = ["none", "tis", "icepop", "masked_is", "triage"]
SHORT_SEGMENTS = {"gate_segment": 4, "repair_segment": 4}
FIXED = {"reduction": "fixed", "fixed_length": 20}
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def worked_example():
    old = [[-1.2, -1.1, -1.0, -1.1, -0.2, NAN], [-7.5, -1.2, -0.6, -1.0, -1.9, -1.5]]
    live = [[-1.4, -0.8, -1.0, -1.1, -0.2, NAN], [-7.5, -1.2, -0.6, -1.0, -1.9, -1.8]]
    old, live = torch.tensor(old, dtype=torch.float64), torch.tensor(live, dtype=torch.float64)
    advantages = torch.tensor([1.0, -1.0])
    return live.requires_grad_(), old, -torch.ones_like(old), advantages, ~old.isnan()


def random_batch(seed, responses=6, tokens=14):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    sampler = -normal(responses, tokens).abs() - 9
    old = sampler + normal(responses, tokens) * normal(responses, 1) - 11 * (normal(tokens) > 1.7)
    live = (old + 0.3 * normal(responses, tokens)).requires_grad_()
    return live, old, sampler, normal(responses), normal(responses, tokens) > normal(responses, 1)


def loss_and_gradient(live, *rest, **options):
    loss = minite.policy_loss(live, *rest, **options).loss
    return loss.item(), torch.autograd.grad(loss, live)[0]


def loss_by_the_formulas(live, old, sampler, advantages, mask, correction, segment, scopes):
    """docs/losses.md, token by token."""
    total = weight = penalty = 0.0
    num_segments = 0
    for row, a in enumerate(advantages.tolist()):
        gap = (old - sampler)[row].tolist()
        valid = mask[row].nonzero().flatten().tolist()
        for start in range(0, mask.shape[1], segment):
            if not (span := [t for t in valid if start <= t < start + segment]):
                continue
            num_segments += 1
            mean = sum(gap[t] for t in span) / len(span)
            by_mean = 0.1 if mean < -1.5 else 0.3 if mean < -0.5 else 1
            by_tail = 1 - 0.9 * min(sum(gap[t] < -6 for t in span) / 2, 1)
            for t in span:
                r, u = (live[row, t] - old[row, t]).exp(), math.exp(gap[t])
                vetoed = any(math.exp(gap[other]) < 1e-4 for other in valid)
                c = {
                    "none": 1,
                    "icepop": u * (0.5 <= u <= 5),
                    "masked_is": u * (0.5 <= u <= 2 and not vetoed),
                }.get(correction, min(u, 2))
                is_gated = a < 0 and (gap[t] < 0 or scopes["gate_scope"] == "whole")
                w = min(by_mean, by_tail) if correction == "triage" and is_gated else 1
                total = total - w * c * torch.minimum(r * a, r.clamp(0.8, 1.28) * a)
                weight += w
            if correction == "triage" and (a > 0 or scopes["repair_scope"] == "whole"):
                d = (live - sampler)[row, span]
                if scopes["repair_scope"] == "q2":
                    d = d.clamp_max(0) + d.detach().clamp_min(0)
                q = (-0.03 - d.mean()).clamp_min(0)
                penalty = penalty + 0.0005 * ((1 + q**2 / 0.0005).sqrt() - 1)
    return total / (weight or 1) + 0.015 * penalty / (num_segments or 1) + 0 * live.sum()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"correction": "none"}, 0.06375175),
        ({"correction": "tis"}, -0.13904512),
        ({"correction": "icepop"}, -0.19664639),
        ({"correction": "triage"}, -0.37076215),
        ({"correction": "triage", "reduction": "response"}, -0.06594217),
        ({"correction": "triage", "repair": False}, -2.89196299 / 7.8),
        ({"correction": "triage", "gate": False}, -0.13904512 + 2.338538e-6),
    ],
)
def test_losses_match_the_worked_example(options, expected, device):
    inputs = [tensor.to(device) for tensor in worked_example()]
    loss = minite.policy_loss(*inputs, **options, **SHORT_SEGMENTS).loss
    assert loss.item() == pytest.approx(expected, abs=1e-8)


def test_triage_gradient_and_counts_match_the_worked_example():
    inputs = worked_example()
    expected = [
        [-0.08595724, -0.00001877, -0.12822390, -0.11602357, -0.25641026, 0],
        [0.00001927, 0.01049655, 0.19125958, 0.12820513, 0.01563729, 0],
    ]
    loss, *counts = minite.policy_loss(*inputs, "triage", **SHORT_SEGMENTS)
    loss.backward()
    assert (inputs[0].grad - torch.tensor(expected, dtype=torch.float64)).abs().max() < 1e-8
    assert counts == [2, 4, 1]


@seeded
@given(st.integers(0, 10**6), st.sampled_from(CORRECTIONS), st.integers(1, 20))
@pytest.mark.parametrize("scopes", [("q3", "adv_positive"), ("whole", "whole"), ("q3", "q2")])
def test_losses_follow_the_formulas(scopes, seed, correction, segment):
    batch, scopes = random_batch(seed), {"gate_scope": scopes[0], "repair_scope": scopes[1]}
    expected = loss_by_the_formulas(*batch, correction, segment, scopes)
    loss, gradient = loss_and_gradient(
        *batch, correction=correction, gate_segment=segment, repair_segment=segment, **scopes
    )
    assert loss == pytest.approx(expected.item(), abs=1e-12)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, batch[0])[0])


@seeded
@given(
    st.integers(0, 10**6),
    st.sampled_from(CORRECTIONS),
    st.sampled_from([{}, {"ratio": "gspo"}, {"reduction": "response"}, FIXED]),
    st.integers(1, 5),
)
def test_micro_batches_add_up_to_the_whole(seed, correction, variant, size):
    options = LossOptions(correction, **variant, **SHORT_SEGMENTS)
    batch = random_batch(seed)
    parts = list(zip(*(tensor.split(size) for tensor in batch), strict=True))
    normalizers = sum(minite.loss_normalizers(*part[1:], options=options) for part in parts)
    total = sum(
        minite.policy_loss(*p, options=options, normalizers=normalizers).loss for p in parts
    )
    loss, gradient = loss_and_gradient(*batch, options=options)
    assert total.item() == pytest.approx(loss, abs=1e-12)
    torch.testing.assert_close(torch.autograd.grad(total, batch[0])[0], gradient)


@pytest.mark.parametrize("correction", CORRECTIONS[1:])
def test_with_zero_gap_every_correction_is_the_plain_loss(correction):
    _, old, _, advantages, mask = random_batch(1)
    inputs = (old.float().requires_grad_(), old.float(), old.float(), advantages, mask)
    loss, gradient = loss_and_gradient(*inputs, correction=correction)
    plain_loss, plain_gradient = loss_and_gradient(*inputs)
    assert loss == plain_loss and torch.equal(gradient, plain_gradient)


@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize("padding", [NAN, -math.inf])
def test_padding_and_empty_responses_change_nothing(correction, padding):
    live, old, sampler, advantages, mask = random_batch(2)
    mask[0] = False
    loss, gradient = loss_and_gradient(live, old, sampler, advantages, mask, correction=correction)
    dirty = [tensor.masked_fill(~mask, padding) for tensor in (live, old, sampler)]
    again, same = loss_and_gradient(*dirty, advantages, mask, correction=correction)
    assert again == loss and torch.equal(same, gradient) and not gradient[0].any()
    nothing, zero = loss_and_gradient(*dirty, advantages, mask & False, correction=correction)
    assert nothing == 0 and not zero.any()


def test_gspo_gives_a_response_one_ratio():
    old = torch.full((2, 2), -1.0, dtype=torch.float64)
    live = (old + torch.tensor([[0.3, -0.2998], [0.01, 0.01]], dtype=old.dtype)).requires_grad_()
    loss, gradient = loss_and_gradient(live, old, old, torch.ones(2), old < 0, ratio="gspo")
    assert loss == pytest.approx(-(math.exp(1e-4) + 1.0004) / 2)
    assert gradient.flatten().tolist() == pytest.approx([-math.exp(1e-4) / 4] * 2 + [0, 0])


@pytest.mark.parametrize(
    ("level", "expected"), [("sequence", math.exp(0.001) + math.exp(0.4)), ("geometric", 1.0005)]
)
def test_masked_is_pools_over_a_response(level, expected):
    gap = torch.tensor([[0.3, -0.299], [0.2, 0.2], [0.5, 0.5]], dtype=torch.float64)
    inputs = (gap - 1, gap - 1, -torch.ones_like(gap), torch.ones(3), gap < 1)
    loss = minite.policy_loss(*inputs, "masked_is", weight_level=level).loss
    assert loss.item() == pytest.approx(-expected / 3)


def test_advantages_are_standard_scores():
    rewards = torch.tensor([[1.0, 0, 0, 0], [3, 1, 2, 10]])
    expected = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    torch.testing.assert_close(minite.group_advantages(rewards), expected)


def test_dr_grpo_centres_and_rloo_leaves_one_out():
    rewards = [3.0, 1.0, 2.0, 10.0]
    dr_grpo, rloo = (
        minite.group_advantages(torch.tensor([rewards]), advantage=name)[0].tolist()
        for name in ("dr_grpo", "rloo")
    )
    assert dr_grpo == [-1, -3, -2, 6]
    assert rloo == pytest.approx([reward - (sum(rewards) - reward) / 3 for reward in rewards])


def test_long_bad_answers_are_damped_and_their_groups_centred_again():
    rewards = torch.tensor([[1.0, -1.0], [-1.0, 1.0], [1.0, -1.0]] + [[0.0, 0.0]] * 3)
    lengths = torch.tensor([[10, 20], [10, 160], [10, 1000]] + [[10, 10]] * 3)  # 70% are 10.
    options = LossOptions(advantage="dr_grpo", balance_lengths=True)
    first, floor = (1 + 0.5**0.25) / 2, (1 + 0.7) / 2
    expected = torch.tensor([[first, -first], [-1, 1], [floor, -floor]] + [[0, 0]] * 3)
    got = minite.group_advantages(rewards, lengths=lengths, options=options)
    torch.testing.assert_close(got, expected)
    sizes = {"lengths": lengths[:1], "update_lengths": lengths}
    assert torch.equal(minite.group_advantages(rewards[:1], **sizes, options=options), got[:1])


@pytest.mark.parametrize("advantage", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize("rewards", [[1.0] * 4, [0.3] * 7, [5.0]])
def test_equal_rewards_give_exactly_zero(rewards, advantage):
    assert not minite.group_advantages(torch.tensor([rewards]), advantage=advantage).any()


def ppo(r, a):
    return torch.minimum(r * a, r.clamp(0.8, 1.28) * a)


# Each token's objective from its ratio, advantage and log-prob, and the divisor from the mask.
PAPERS = {
    "dr_grpo": (
        {"advantage": "dr_grpo", "fixed_length": 20},
        lambda r, a, _: ppo(r, a),
        lambda mask: 20 * mask.any(1).sum(),
    ),
    "cispo": (
        {"ratio": "cispo", "clip_low": 0.3, "clip_high": 0.1},
        lambda r, a, log_prob: r.detach().clamp(0.7, 1.1) * a * log_prob,
        torch.sum,
    ),
    "dual_clip": (
        {"dual_clip": 1.2},
        lambda r, a, _: torch.where(a < 0, torch.maximum(ppo(r, a), 1.2 * a), ppo(r, a)),
        torch.sum,
    ),
}


@pytest.mark.parametrize(("options", "objective", "divisor"), PAPERS.values(), ids=PAPERS)
@pytest.mark.parametrize("seed", range(3))
def test_variants_follow_their_papers(options, objective, divisor, seed):
    live, old, _, advantages, mask = batch = random_batch(seed)
    expected = -objective((live - old).exp(), advantages[:, None], live)[mask].sum() / divisor(mask)
    loss, gradient = loss_and_gradient(*batch, **options)
    assert loss == pytest.approx(expected.item(), abs=1e-12) != loss_and_gradient(*batch)[0]
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, live)[0])


def test_kl_penalty_averages_to_the_divergence():
    policy, reference = torch.randn(2, 9, dtype=torch.float64).log_softmax(1)
    estimate = (policy.exp() * kl_penalty(policy, reference)).sum()
    torch.testing.assert_close(estimate, (policy.exp() * (policy - reference)).sum())


def test_teacher_penalty_has_the_gradient_of_the_reverse_divergence():
    logits = torch.randn(9, dtype=torch.float64, requires_grad=True)
    policy, teacher = logits.log_softmax(0), torch.randn(9, dtype=torch.float64).log_softmax(0)
    estimate = (policy.detach().exp() * teacher_penalty(policy, teacher)).sum()
    exact = (policy.exp() * (policy - teacher)).sum()
    gradients = [torch.autograd.grad(x, logits, retain_graph=True) for x in (estimate, exact)]
    torch.testing.assert_close(*gradients)


def test_the_entropy_bonus_is_a_mean_over_valid_tokens():
    batch = random_batch(0)
    entropy, mask = torch.rand_like(batch[0]).requires_grad_(), batch[4]
    given = {"entropy": entropy.masked_fill(~mask, NAN), "entropy_weight": 0.3}
    bonus = minite.policy_loss(*batch, "tis").loss - minite.policy_loss(*batch, "tis", **given).loss
    torch.testing.assert_close(bonus, 0.3 * entropy[mask].mean())
    torch.testing.assert_close(
        torch.autograd.grad(bonus, entropy)[0], 0.3 * mask.double() / mask.sum()
    )


def test_overlong_penalty_is_dapos():
    lengths = [100, 16384, 18432, 20480]
    assert [overlong_penalty(length, 20480, 4096) for length in lengths] == [0, 0, -0.5, -1]


def test_gap_statistics_on_a_case_counted_by_hand():
    good, bad = torch.zeros(30), torch.zeros(70)
    good[:2], good[2] = 0.5, -0.25
    bad[:8], bad[8], bad[64], bad[69] = -1.0, 0.01, -7.0, NAN
    gap = torch.cat([good, bad])
    figures = minite.gap_statistics(
        gap, [30, 70], [2.0, -0.5], mask=~gap.isnan(), tail_threshold=-0.5
    )
    sizes = {"tokens": 99, "mean": -14.24 / 99, "mean_abs": 16.26 / 99, "max_abs": 7}
    spread = {"p01": -7, "p05": -1, "p50": 0, "p95": 0, "p99": 0.5}
    shares = {"share_small": 87 / 99, "share_deep": 1 / 99}
    quadrants = {"q1": 4, "q2": 2, "q3": 4.5, "q4": 0.5, "asymmetry": 1.125}
    tail = {"threshold": -0.5, "share": 9 / 69, "segments": 1, "concentration": 1 / 9}
    tail = {f"tail_{name}": value for name, value in tail.items()}
    assert figures == pytest.approx(sizes | spread | shares | quadrants | tail)
    assert math.isnan(minite.gap_statistics(gap)["max_abs"])
    assert not any(minite.gap_statistics(torch.zeros(0), [], []).values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: minite.policy_loss(b[0][:, :3], *b[1:]), "log_probs must have the shape"),
        (lambda b: minite.policy_loss(*b[:3], b[3][:1], b[4]), "advantages must have one value"),
        (lambda b: minite.policy_loss(b[0].long(), *b[1:]), "floating point"),
        (lambda b: minite.policy_loss(*b, "tris"), "got 'tris'"),
        (lambda b: minite.policy_loss(*b, gate_segment=0), "gate_segment"),
        (lambda b: minite.policy_loss(*b, normalizers=torch.ones(2)), "three numbers"),
        (lambda b: minite.policy_loss(*b, reduction="fixed"), "needs fixed_length"),
        (lambda b: minite.policy_loss(*b, ratio="cispo", dual_clip=3), "dual_clip"),
        (lambda b: minite.policy_loss(*b, entropy_weight=1), "pass entropy"),
        (lambda b: minite.policy_loss(*b, entropy_weight=1, entropy=b[2]), "no gradient"),
        (lambda b: minite.group_advantages(b[2], balance_lengths=True), "pass lengths"),
        (lambda b: minite.group_advantages(b[1]), "finite"),
        (lambda b: minite.gap_statistics(b[1][1], [4, 4]), "add up"),
        (lambda b: minite.gap_statistics(b[1][1], [8, -2]), "add up"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(worked_example())
