"""The slime adapter. slime cannot be installed from PyPI, so stand-ins follow its contract."""

import importlib
import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import minite

LENGTHS = [150, 3, 70, 129, 20, 64, 1, 90]
MICRO_BATCHES = [[5, 0], [2], [7, 6], [1, 3], [4]]
UPDATES = [MICRO_BATCHES[:3], MICRO_BATCHES[3:]]


@pytest.fixture
def adapter(monkeypatch):
    def score(logits, *, response_lengths, **_):
        rows = list(logits.split(response_lengths))
        return None, {"log_probs": rows, "entropy": rows}

    def estimate(live, reference, kl_loss_type, importance_ratio):
        kl = {"k1": live - reference, "k2": (live - reference) ** 2 / 2}[kl_loss_type]
        return kl if importance_ratio is None else importance_ratio * kl

    mpu = SimpleNamespace(is_pipeline_last_stage=lambda: True, get_data_parallel_group=lambda: None)
    loss = SimpleNamespace(
        compute_approx_kl=estimate,
        get_log_probs_and_entropy=score,
        get_rollout_top_p_logprob_kwargs=lambda *_: {},
    )
    monkeypatch.setitem(sys.modules, "megatron.core", SimpleNamespace(mpu=mpu))
    monkeypatch.setitem(sys.modules, "slime.backends.megatron_utils.loss", loss)
    yield importlib.import_module("minite.adapters.slime")
    del sys.modules["minite.adapters.slime"]


def flags(**changes):
    off = ("use_rollout_logprobs", "use_tis", "use_kl_loss", "use_opsm", "entropy_coef")
    values = {
        "context_parallel_size": 1,
        "advantage_estimator": "grpo",
        "calculate_per_token_loss": True,
    }
    return Namespace(**dict.fromkeys(off, 0) | values | changes, eps_clip=0.2, eps_clip_high=0.28)


def rollout_data():
    old = [-3 - torch.rand(n) for n in LENGTHS]
    return {
        "log_probs": old,
        "rollout_log_probs": [row + 0.7 + torch.randn_like(row) for row in old],
        "advantages": [torch.full((n,), i % 3 - 0.8) for i, n in enumerate(LENGTHS)],
        "loss_masks": [(torch.rand(n) < 0.9).int() * (n > 1) for n in LENGTHS],
        "response_lengths": LENGTHS,
        "total_lengths": LENGTHS,
        "unconcat_tokens": LENGTHS,
    }


def select(data, samples):
    return {key: [rows[i] for i in samples] for key, rows in data.items()}


@pytest.mark.parametrize("correction", ["triage", "icepop"])
def test_micro_batches_give_each_updates_loss_and_gradient(adapter, correction):
    args, data = flags(minite_loss={"correction": correction}), rollout_data()
    schedule = {"micro_batch_indices": MICRO_BATCHES, "num_microbatches": [3, 2]}
    adapter.prepare(args, 0, data | schedule)
    data["live"] = [
        (row + 0.2 * torch.randn_like(row)).requires_grad_() for row in data["log_probs"]
    ]
    for update in UPDATES:
        batches = [select(data, samples) for samples in update]
        total = sum(adapter.loss(args, b, torch.cat(b["live"]), torch.sum)[0] for b in batches)
        whole = select(data, [i for samples in update for i in samples])
        actual = total / sum(mask.sum().clamp_min(1) for mask in whole["loss_masks"])
        keys = ("live", "log_probs", "rollout_log_probs", "advantages", "loss_masks")
        live, old, sampled, advantages, mask = (pad_sequence(whole[k], True) for k in keys)
        expected = minite.policy_loss(live, old, sampled, advantages[:, 0], mask, correction).loss
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, whole["live"]) for loss in (actual, expected)),
            rtol=1e-5,
            atol=1e-9,
        )


@pytest.mark.parametrize(("weight", "unbiased"), [(0.0, False), (0.3, False), (0.3, True)])
def test_the_kl_term_is_added_by_its_weight(adapter, weight, unbiased):
    args = flags(use_kl_loss=True, kl_loss_coef=weight, kl_loss_type="k2", use_unbiased_kl=unbiased)
    data = rollout_data()
    adapter.prepare(args, 0, data | {"micro_batch_indices": MICRO_BATCHES, "num_microbatches": [5]})
    old, mask = torch.cat(data["log_probs"]), torch.cat(data["loss_masks"])
    live, reference = (old + 0.2 * torch.randn_like(old)).requires_grad_(), old - 0.5
    with pytest.raises(minite.InputError, match="--ref-load"):
        adapter.loss(args, data, live, torch.sum)
    data["ref_log_probs"] = reference.split(LENGTHS)
    total, metrics = adapter.loss(args, data, live, lambda values: (values * mask).sum())
    kl = (mask * (live - reference) ** 2 / 2 * ((live - old).exp() if unbiased else 1)).sum()
    expected = adapter.loss(flags(), data, live, torch.sum)[0] + weight * kl
    torch.testing.assert_close((total, metrics["kl_loss"]), (expected, kl))
    torch.testing.assert_close(*(torch.autograd.grad(loss, live) for loss in (total, expected)))


def test_a_flag_is_refused_as_soon_as_slime_loads_the_adapter(adapter, monkeypatch):
    args = flags(use_opsm=True, custom_loss_function_path="minite.adapters.slime.loss")
    started = SimpleNamespace(_GLOBAL_ARGS=args)
    monkeypatch.setitem(sys.modules, "megatron.training.global_vars", started)
    with pytest.raises(minite.InputError, match="--use-opsm"):
        importlib.reload(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"context_parallel_size": 2}, "--context-parallel-size"),
        ({"calculate_per_token_loss": False}, "--calculate-per-token-loss"),
        ({"minite_loss": {"corection": "tis"}}, "Did you mean 'correction'"),
        ({"minite_loss": {"advantage": "rloo"}}, "advantage=rloo"),
        ({"minite_loss": {"entropy_weight": 0.1}}, "entropy_weight"),
        ({"minite_loss": {"mask_truncated": True}}, "mask_truncated"),
        ({"minite_loss": {"balance_lengths": True}}, "balance_lengths"),
        ({}, "0.3.1"),
    ],
)
def test_what_the_loss_cannot_serve_is_refused(adapter, changes, message):
    with pytest.raises(minite.InputError, match=message):
        adapter.prepare(flags(**changes), 0, rollout_data())


def test_the_loss_names_the_flag_that_prepares_it(adapter):
    with pytest.raises(minite.InputError, match="--rollout-data-postprocess-path"):
        adapter.loss(flags(), rollout_data(), torch.zeros(1), torch.sum)
