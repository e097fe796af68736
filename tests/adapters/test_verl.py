"""The verl adapter, through verl's FSDP2 engine and PPO loss on the CPU: `make test-verl`.

They also run under torchrun with two processes.
"""

import json
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import minite

pytest.importorskip("verl")

from verl.plugin.platform import platform_cuda, set_platform


class CpuPlatform(platform_cuda.PlatformCUDA):
    """verl has none of its own."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        is_available=lambda: True,
        empty_cache=lambda: None,
        current_device=lambda: "cpu",
        get_device_name=lambda *_: "CPU",
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
        mem_get_info=lambda: (0, 0),
    )

    def current_device(self):
        return "cpu"


set_platform(CpuPlatform())

from transformers import AutoModelForCausalLM  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask  # noqa: E402
from verl.utils import fsdp_utils, tensordict_utils  # noqa: E402
from verl.workers import config as configs  # noqa: E402
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead  # noqa: E402
from verl.workers.utils.losses import ppo_loss  # noqa: E402

import minite.adapters.verl as adapter  # noqa: E402

LENGTHS = [150, 3, 70, 129, 20, 64, 1, 90]
PROMPT = 5


@pytest.fixture(scope="module", autouse=True)
def _ranks():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def make_engine(folder, kind=adapter.Engine, **changes):
    settings = {
        "strategy": "fsdp2",
        "use_torch_compile": False,
        "mixed_precision": {"param_dtype": "fp32"},
    }
    engine = kind(
        configs.HFModelConfig(
            path=str(folder),
            use_remove_padding=False,
            override_config={"attn_implementation": "sdpa", "architectures": ["Qwen3ForCausalLM"]},
        ),
        configs.FSDPEngineConfig(**settings | changes),
        configs.FSDPOptimizerConfig(lr=1e-2, total_training_steps=4),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def make_loss(mode, **changes):
    config = configs.FSDPActorConfig(
        strategy="fsdp2",
        rollout_n=1,
        ppo_micro_batch_size_per_gpu=2,
        clip_ratio_high=0.28,
        policy_loss=configs.PolicyLossConfig(loss_mode=mode),
        **changes,
    )
    return partial(ppo_loss, config=config)


class Update:
    """Answers with a gap that the gate and the repair both act on."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.rows = [torch.randint(3, 259, (PROMPT + length,)) for length in LENGTHS]
        self.mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
        self.advantages = torch.tensor([1.0, -1.0, -0.5, 2.0, 0.0, 0.5, 1.0, -2.0])
        self.old = self.log_probs().detach() + 0.2 * torch.randn(self.mask.shape)
        self.sampled = (self.old + 0.7 + torch.randn(self.mask.shape)).clamp(max=0)

    def log_probs(self):
        def score(row):
            logits = self.model(row[None]).logits[0, PROMPT - 1 : -1].float()
            return logits.log_softmax(1).gather(1, row[PROMPT:, None])[:, 0]

        return pad_sequence([score(row) for row in self.rows], batch_first=True)

    def loss(self, correction, **options):
        arguments = (self.log_probs(), self.old, self.sampled, self.advantages, self.mask)
        return minite.policy_loss(*arguments, correction, **options).loss

    def data(self):
        """This rank's share, as verl's trainer sends it."""
        weights = compute_rollout_correction_and_rejection_mask(
            self.old, self.sampled, self.mask.long(), rollout_is="token", rollout_is_threshold=1e9
        )[0].batch["rollout_is_weights"]
        per_token = {
            "response_mask": self.mask.long(),
            "loss_mask": self.mask.long(),
            "old_log_probs": self.old,
            "advantages": self.advantages[:, None] * self.mask,
            "rollout_is_weights": weights,
        }
        columns = {name: values[self.mask].split(LENGTHS) for name, values in per_token.items()} | {
            "input_ids": self.rows,
            "position_ids": [torch.arange(len(row)) for row in self.rows],
            "prompts": [row[:PROMPT] for row in self.rows],
            "responses": [row[PROMPT:] for row in self.rows],
        }
        own = slice(dist.get_rank(), None, dist.get_world_size())
        return tensordict_utils.get_tensordict(
            {
                name: torch.nested.as_nested_tensor(list(rows[own]), layout=torch.jagged)
                for name, rows in columns.items()
            },
            {
                "temperature": 1.0,
                "global_batch_size": len(LENGTHS),
                "use_remove_padding": False,
                "use_dynamic_bsz": False,
                "micro_batch_size_per_gpu": 2,
            },
        )


@pytest.mark.parametrize(
    ("kind", "correction", "options"),
    [
        (adapter.Engine, "triage", {}),
        (adapter.Engine, "icepop", {}),
        (FSDPEngineWithLMHead, "tis", {}),
        (FSDPEngineWithLMHead, "triage", {"reduction": "response", "repair": False}),
    ],
)
def test_micro_batches_give_the_whole_updates_loss_and_gradient(
    tiny_chat, kind, correction, options
):
    update, engine = Update(tiny_chat), make_engine(tiny_chat, kind)
    adapter.register_loss("no_repair", minite.LossOptions("triage", repair=False))
    loss = make_loss("no_repair" if options else f"minite_{correction}")
    with engine.train_mode():
        output = engine.forward_backward_batch(update.data(), loss)
        gradients = [parameter.grad.full_tensor() for parameter in engine.module.parameters()]
    expected = update.loss(correction, **options)
    total = torch.tensor(sum(output["loss"]) / dist.get_world_size())
    dist.all_reduce(total)
    assert len(output["loss"]) > 1
    assert total.item() == pytest.approx(expected.item(), abs=1e-5)
    exact = torch.autograd.grad(expected, list(update.model.parameters()))
    torch.testing.assert_close(gradients, list(exact), rtol=1e-3, atol=1e-6)


def test_verl_picks_the_engine_for_an_nvidia_card(monkeypatch):
    monkeypatch.setenv("VERL_ENGINE_DEVICE", "cuda")
    assert EngineRegistry.get_engine_cls("language_model", "fsdp2") is adapter.Engine


def test_the_actor_trains_nvfp4_layers_and_repacks_them_after_a_step(tiny_chat, monkeypatch):
    monkeypatch.setenv("MINITE_RECIPE", "nvfp4")
    update, engine = Update(tiny_chat), make_engine(tiny_chat, mixed_precision=None)
    for parameter in minite.convert(update.model, "nvfp4", quiet=True).parameters():
        parameter.data = parameter.data.bfloat16()  # as FSDP2 gathers them by default
    losses = []
    for _ in range(2):
        state = {name: value.full_tensor() for name, value in engine.module.state_dict().items()}
        update.model.load_state_dict(state)
        with engine.train_mode():
            output = engine.train_batch(update.data(), make_loss("minite_none"))
        total = torch.tensor(sum(output["loss"]) / dist.get_world_size())
        dist.all_reduce(total)
        assert total.item() == pytest.approx(update.loss("none").item(), abs=0.01)
        losses.append(total.item())
    assert isinstance(engine.module.model.layers[0].mlp.up_proj, minite.nn.Linear)
    assert abs(losses[1] - losses[0]) > 0.03


def test_the_layers_follow_weights_that_are_swapped_without_a_step(tiny_chat, monkeypatch):
    """As `separate_async` does, to score with the weights that the sampler had."""
    monkeypatch.setenv("MINITE_RECIPE", "nvfp4")
    update, engine = Update(tiny_chat), make_engine(tiny_chat, mixed_precision=None)

    def loss():
        with engine.eval_mode():
            return engine.infer_batch(update.data(), make_loss("minite_none"))["loss"]

    def save():
        shards, spec = fsdp_utils.fsdp2_sharded_save_to_cpu(engine.module)
        return {name: (rows.clone(), own) for name, (rows, own) in shards.items()}, spec

    versions = [(save(), loss())]
    with engine.train_mode():
        engine.train_batch(update.data(), make_loss("minite_none"))
    versions.append((save(), loss()))
    assert versions[0][1] != versions[1][1]
    for weights, expected in versions:
        fsdp_utils.fsdp2_sharded_load_from_cpu(engine.module, *weights)
        assert loss() == expected


def test_analyze_reads_the_dump(tiny_chat, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("MINITE_DUMP", str(tmp_path))
    update, engine = Update(tiny_chat), make_engine(tiny_chat)
    with engine.train_mode():
        engine.forward_backward_batch(update.data(), make_loss("minite_tis"))
    status, out, _ = cli("analyze", tmp_path, "--json")
    own = slice(dist.get_rank(), None, dist.get_world_size())
    gap = (update.old - update.sampled)[own][update.mask[own]]
    assert (status, json.loads(out)["tokens"]) == (0, len(gap))
    assert json.loads(out)["mean_abs"] == pytest.approx(gap.abs().mean().item(), rel=1e-5)


def test_what_the_loss_cannot_serve_is_refused(tiny_chat):
    update, engine = Update(tiny_chat), make_engine(tiny_chat)

    def refused(message, data, **changes):
        with pytest.raises(minite.InputError, match=message), engine.eval_mode():
            engine.infer_batch(data, make_loss("minite_triage", **changes))

    refused("rollout_is=token", update.data().exclude("rollout_is_weights"))
    refused("loss_agg_mode", update.data(), loss_agg_mode="seq-mean-token-sum")
    refused("sequence_parallel_size", update.data(), ulysses_sequence_parallel_size=2)
    varying = update.data()
    varying["advantages"] = varying["old_log_probs"]
    refused("vary within a response", varying)
