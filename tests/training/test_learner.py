import math
from dataclasses import replace

import pytest
import torch

import minite
from minite.objective import LossOptions, kl_penalty
from minite.optim import OptimOptions
from minite.rollout.batches import Rollout, split_by_tokens
from minite.training.batches import MicroBatch
from minite.training.gated_step import cheapest_order
from minite.training.learner import Learner


class Bigram(torch.nn.Module):
    """Its gradients carry no BF16 noise, so sums over micro-batches can be held tight."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.logits = torch.nn.Parameter(torch.randn(10, 10, generator=generator))
        self.num_passes = self.num_scored = 0

    def log_probs(self, prompts, responses, temperature=1.0):
        self.num_passes += 1
        self.num_scored += sum(map(len, responses))
        table = (self.logits / temperature).log_softmax(1)
        return [table[[p[-1], *r[:-1]], r] for p, r in zip(prompts, responses, strict=True)]


def rollouts_of(model, noise=0.0, prompt_length=2):
    rollouts = []
    for index, advantage in enumerate([1.0, -1.0, 0.0, 0.5, -2.0, 1.5]):
        prompt = [index // 2] + [3] * (prompt_length - 1)
        tokens = torch.randint(10, (3 + 4 * index,)).tolist()
        exact = model.log_probs([prompt], [tokens])[0].detach()
        rollouts.append(Rollout(prompt, tokens, exact + noise * torch.rand(len(tokens)), advantage))
    model.num_passes = model.num_scored = 0
    return rollouts


def gradient_of(learner, rollouts):
    metrics = learner.update(rollouts)
    (parameter,) = learner.model.parameters()
    return learner.optimizer.moments(parameter)["exp_avg"], metrics


RAW = OptimOptions(beta1=0, max_grad_norm=0)  # The first moment is then the gradient.


# The repair is heavy, so that a wrong factor between the two terms cannot hide.
TRIAGE = LossOptions("triage", gate_segment=4, repair_segment=4, repair_weight=20)
LOSSES = {
    "none": LossOptions(),
    "triage": TRIAGE,
    "gate": replace(TRIAGE, repair=False),
    "whole": replace(TRIAGE, gate_scope="whole", repair_scope="whole"),
    "fixed": replace(TRIAGE, reduction="fixed", fixed_length=30),
    "by-response": replace(TRIAGE, reduction="response"),
}


@pytest.mark.parametrize("options", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("kl_weight", [0, 0.5])
@pytest.mark.parametrize("prompt_length", [2, 40])
@pytest.mark.parametrize("room", [1, 30, 1000])
def test_an_update_has_the_gradient_of_the_whole_batch(options, kl_weight, prompt_length, room):
    model, reference = Bigram(), Bigram()
    reference.logits.data += torch.randn(10, 10)
    rollouts = rollouts_of(model, noise=2, prompt_length=prompt_length)
    whole = MicroBatch(rollouts, torch.device("cpu"))
    flat, start = (
        torch.cat(m.log_probs(whole.prompts, whole.responses)) for m in (model, reference)
    )
    live = whole.pad(flat)
    inputs = (live.detach(), whole.pad(whole.sampler_log_probs), whole.advantages, whole.mask)
    loss = minite.policy_loss(live, *inputs, options=options).loss
    loss = loss + kl_weight * kl_penalty(flat, start).mean()
    (expected,) = torch.autograd.grad(loss, model.logits)

    settings = {"reference": reference, "kl_weight": kl_weight}
    learner = Learner(model, RAW, options, micro_batch_tokens=prompt_length + room, **settings)
    gradient, metrics = gradient_of(learner, [*rollouts, Rollout([1], [], [], 5.0)])
    torch.testing.assert_close(gradient, expected)
    assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6) and metrics["gap_tokens"] == 78
    assert (metrics["gated_share"] > 0) == options.gated


def test_gated_steps_with_clipping_do_not_depend_on_micro_batches():
    rollouts, moments = rollouts_of(Bigram(), noise=2), []
    for micro_batch_tokens in (1, 1000):
        settings = {"micro_batch_tokens": micro_batch_tokens, "updates_per_rollout": 2}
        learner = Learner(Bigram(), OptimOptions(lr=0.01, max_grad_norm=0.01), TRIAGE, **settings)
        moments.append(gradient_of(learner, rollouts[::-1])[0])
    torch.testing.assert_close(*moments, atol=1e-9, rtol=1e-4)


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 1000])
def test_the_gate_scores_no_token_twice(micro_batch_tokens):
    model = Bigram()
    rollouts = rollouts_of(model, noise=2)
    Learner(model, RAW, TRIAGE, micro_batch_tokens=micro_batch_tokens).update(rollouts)
    assert model.num_scored == 78


def order_of(rollouts, max_tokens):
    def rounds(members):
        return [[batch] for batch in split_by_tokens(members, max_tokens)]

    return cheapest_order(rollouts, lambda rollout: rollout.advantage > 0, rounds)


@pytest.mark.parametrize(("prompt_length", "sorted_by_sign"), [(5, True), (200, False)])
def test_groups_stay_whole_if_their_prompts_are_long(prompt_length, sorted_by_sign):
    signs = [-1, 1, -1, 1]
    rollouts = [Rollout([i] * prompt_length, [1] * 50, [], a) for i in range(3) for a in signs]
    order = order_of(rollouts, prompt_length + 220)
    assert bool(order.before_divisor) == sorted_by_sign != bool(order.score_only)


def test_leftovers_of_both_signs_share_a_pass():
    rollouts = [Rollout([1], [1] * 500, [], (-1) ** i) for i in range(6)]
    assert [len(each) for each in order_of(rollouts, 1000)] == [1, 0, 1, 1]


@pytest.mark.parametrize("correction", ["none", "triage"])
def test_zero_gap_spares_the_pass_for_old_log_probs(correction):
    weights, passes = [], []
    for aligned in (True, False):
        torch.manual_seed(0)
        model = Bigram()
        options = {"aligned": aligned, "updates_per_rollout": 3}
        learner = Learner(model, OptimOptions(lr=0.3), LossOptions(correction), **options)
        assert learner.update(rollouts_of(model))["clip_share"] > 0
        weights.append(model.logits)
        passes.append(model.num_passes)
    assert torch.equal(*weights) and passes[0] == 3 < passes[1]


def test_truncated_answers_can_be_left_out():
    rollouts = rollouts_of(Bigram())
    marked = [replace(rollout, truncated=index > 3) for index, rollout in enumerate(rollouts)]
    masked, _ = gradient_of(Learner(Bigram(), RAW, LossOptions(mask_truncated=True)), marked)
    assert torch.equal(masked, gradient_of(Learner(Bigram(), RAW), rollouts[:4])[0])
    assert not torch.equal(masked, gradient_of(Learner(Bigram(), RAW), marked)[0])


def test_the_kl_term_pulls_towards_the_reference():
    model, reference = Bigram(), Bigram()
    model.logits.data += torch.randn(10, 10)
    rollouts = [replace(rollout, advantage=0.0) for rollout in rollouts_of(model)]
    learner = Learner(model, OptimOptions(lr=0.05), reference=reference, kl_weight=1)
    divergence = [learner.update(rollouts)["kl"] for _ in range(20)]
    assert divergence[-1] < divergence[0] / 4


def test_a_teacher_adds_its_term_whatever_the_advantage():
    model, teacher = Bigram(), Bigram()
    teacher.logits.data += torch.randn(10, 10)
    rollouts = [replace(rollout, advantage=0.0) for rollout in rollouts_of(model)]
    whole = MicroBatch(rollouts, torch.device("cpu"))
    ours, theirs = (
        torch.cat(m.log_probs(whole.prompts, whole.responses)) for m in (model, teacher)
    )
    advantages = (theirs - ours).detach()
    (expected,) = torch.autograd.grad(-0.5 * (advantages * ours).mean(), model.logits)
    learner = Learner(model, RAW, micro_batch_tokens=20, teacher=teacher, teacher_weight=0.5)
    gradient, metrics = gradient_of(learner, rollouts)
    torch.testing.assert_close(gradient, expected)
    assert metrics["teacher_kl"] == pytest.approx(-advantages.mean().item(), abs=1e-6)


def test_the_entropy_bonus_raises_the_entropy_of_answers_without_advantage():
    model, texts = minite.Model.from_config("tiny", "bf16", embedding_spread=0.05), [[5, 6, 7]]
    before = model.score(texts, texts)
    rollouts = [Rollout(texts[0], texts[0], before.log_probs[0].detach())]
    metrics = Learner(model, OptimOptions(lr=1e-3), LossOptions(entropy_weight=0.5)).update(
        rollouts
    )
    assert metrics["loss"] == pytest.approx(-0.5 * before.entropy[0].mean().item())
    assert model.score(texts, texts).entropy[0].mean() > before.entropy[0].mean() + 0.01


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_what_is_not_finite_never_reaches_the_weights(fault):
    model = Bigram()
    rollouts, before = rollouts_of(model), model.logits.clone()
    learner = Learner(model, OptimOptions(lr=1))
    hook = model.logits.register_hook(lambda grad: grad * math.inf if fault == "gradient" else grad)
    bad = replace(rollouts[0], advantage=math.nan if fault == "loss" else 1.0)
    assert learner.update([bad, *rollouts[1:]])["updated"] == 0
    assert torch.equal(model.logits, before)
    hook.remove()
    assert learner.update(rollouts)["updated"] == 1 and model.logits.isfinite().all()


def test_a_step_of_only_empty_responses_is_finite():
    metrics = Learner(Bigram()).update([Rollout([1], [], [], 1.0), Rollout([1], [], [], -1.0)])
    assert metrics["updated"] == 0 and all(map(math.isfinite, metrics.values()))


def test_the_mask_keeps_an_end_token_that_is_also_the_pad_id():
    rollouts = [Rollout([4, 9, 5], [7, 8, 9], [0.0] * 3), Rollout([4], [1] * 5, [0.0] * 5)]
    batch = MicroBatch(rollouts, torch.device("cpu"))
    assert batch.mask[0].tolist() == [1, 1, 1, 0, 0] and batch.prompts[0] == [4, 9, 5]


def test_micro_batches_count_a_shared_prompt_once():
    rollouts = [Rollout([prompt] * 10, [1] * 5, []) for prompt in (1, 2) for _ in range(4)]
    assert [len(batch) for batch in split_by_tokens(rollouts, 30)] == [4, 4]
    assert [len(batch) for batch in split_by_tokens(rollouts, 20)] == [2] * 4


def test_a_model_that_depends_on_its_batch_looks_ahead_at_the_same_batches():
    class Crowded(Bigram):
        recipe = minite.Recipe.named("nvfp4-tensor")

        def log_probs(self, prompts, responses, temperature=1.0):
            seen.append((torch.is_grad_enabled(), [tuple(response) for response in responses]))
            return super().log_probs(prompts, responses, temperature)

    seen = []
    model = Crowded()
    rollouts = rollouts_of(model, noise=1.0)
    seen.clear()
    Learner(model, RAW, TRIAGE, micro_batch_tokens=45, reference=Bigram(), kl_weight=0.1).update(
        rollouts
    )
    ahead = [batch for has_gradient, batch in seen if not has_gradient]
    assert ahead
    assert all((True, batch) in seen for batch in ahead)
