"""One rank of the checks in test_distributed.py, which compare it with a process on its own."""

import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from minite import LossOptions, Model, ModelConfig, Sampler
from minite.distributed import launch
from minite.distributed.model import ShardedModel
from minite.distributed.ranks import Ranks
from minite.distributed.shards import Shard, even_borders, gather_rows, local
from minite.model.divergence import Text
from minite.optim import OptimOptions
from minite.ptq.distillation import Distiller
from minite.ptq.rounding import fit_rounding
from minite.ptq.smoothing import smooth
from minite.ptq.sparing import spare
from minite.quant.staleness import whole
from minite.rollout.batches import Rollout
from minite.runs.checkpoints import Saved
from minite.runs.model_state import load_model_state, save_model_state
from minite.training.config import TrainConfig
from minite.training.learner import Learner
from minite.training.memory_plan import make_plan

# No size divides by 16 times two or three ranks. With four experts, the third rank has none.
DENSE = ModelConfig.named("tiny", intermediate_size=208, vocab_size=301, attention_bias=True)
MOE = ModelConfig.named(
    "tiny-moe",
    num_experts=4,
    moe_intermediate_size=48,
    mlp_only_layers=[0],
    tie_word_embeddings=False,
)
GEMMA = ModelConfig.named("tiny", model_type="gemma3_text", sliding_window=12)
CASES = [
    (DENSE, "nvfp4"),
    (DENSE, "nvfp4,weight_block=2d,backward=dequantized,keep_bf16=o_proj"),
    (DENSE, "nvfp4,weight_outer=row,rule=four_over_six,backward=fp8"),
    (MOE, "nvfp4"),
    (MOE, "nvfp4,weight_block=2d,backward=dequantized"),
    (MOE, "fp8,backward=dequantized"),
]
PROMPTS = [[5, 6, 7], [9] * 20, [11, 12], [3]]


def assert_same_store(ours, theirs):
    for name, policy in theirs.packed().linear_layers().items():
        if policy["weights"] != "bf16":
            pairs = zip(
                ours.packed().read_codes(name), theirs.packed().read_codes(name), strict=True
            )
            assert all(torch.equal(*pair) for pair in pairs), name


def update(model, rollouts, ranks, **options):
    """The update's metrics, and its gradients as the optimiser met them."""
    optim = OptimOptions(lr=1e-2, offload=True, **options)
    learner = Learner(model, optim, LossOptions("triage"), micro_batch_tokens=40, ranks=ranks)
    gradients = {}
    learner.optimizer.register_step_pre_hook(
        lambda *_: gradients.update({n: whole(p.grad).clone() for n, p in model.named_parameters()})
    )
    return learner.update(rollouts), gradients


def check(config, recipe, ranks):
    single = Model.from_config(config, recipe, ranks.device)
    ranks.traffic.clear()
    sharded = ShardedModel.on(ranks).from_config(config, recipe, ranks.device)
    assert_same_store(sharded, single)
    if recipe == "nvfp4" and config is DENSE:
        assert ranks.traffic["sync_packed"] <= 0.3 * 2 * single.memory()["packed_elements"]

    done = Sampler(sharded).generate(PROMPTS, 2, [1, 2, 30, 4, 9, 3, 5, 2], ignore_eos=True)
    advantages = [1, -1, 0.5, -0.5, 0, 0, 2, -2]
    rollouts = [
        Rollout(PROMPTS[i // 2], answer.tokens, answer.log_probs, advantages[i])
        for i, answer in enumerate(done)
    ]
    expected, expected_gradients = update(single, rollouts, None)
    metrics, gradients = update(sharded, rollouts, ranks)
    assert metrics["gap_max_abs"] == expected["gap_max_abs"] == 0
    assert metrics["gap_tokens"] == 56
    # The FP8 backward pass has a scale for each micro-batch, so its rounding follows the split.
    tolerance = 0.1 if "backward=fp8" in recipe else 0.01
    assert abs(metrics["loss"] - expected["loss"]) < 1e-6
    assert abs(metrics["grad_norm"] / expected["grad_norm"] - 1) < tolerance
    for name, wanted in expected_gradients.items():
        if not name.endswith("k_proj.bias"):
            assert (gradients[name] - wanted).norm() <= tolerance * wanted.norm(), name

    def assert_synced(*_):
        single.load_state_dict({name: whole(x) for name, x in sharded.state_dict().items()})
        assert_same_store(sharded, single)

    # Two steps, in each of which only one rank has work. The second must see the first.
    sharded.sync()
    learner = Learner(sharded, OptimOptions(lr=1e-2), updates_per_rollout=2, ranks=ranks)
    learner.optimizer.register_step_pre_hook(assert_synced)
    assert learner.update(rollouts[:2])["updated"] == 2
    sharded.sync()
    assert_synced()
    with torch.no_grad():
        scores = [model.log_probs(PROMPTS, PROMPTS) for model in (sharded, single)]
    assert torch.equal(*map(torch.cat, scores))

    # Held, the second step must not see the first.
    fresh = [Rollout(p, p, s.cpu(), 1.0) for p, s in zip(PROMPTS, scores[0], strict=True)]
    settings = {"updates_per_rollout": 2, "later_updates": "held", "ranks": ranks}
    metrics = Learner(sharded, OptimOptions(lr=1e-2), **settings).update(fresh)
    assert (metrics["updated"], metrics["gap_tokens"], metrics["gap_max_abs"]) == (2, 26, 0)


def check_backward_from_the_store(config, recipe, ranks):
    """One rank has all the work, so the sum adds only zeros to the bits of one process."""
    rollouts = [Rollout([5, 6, 7], list(range(30)), torch.zeros(30), 1.0)]
    _, expected = update(Model.from_config(config, recipe, ranks.device), rollouts, None)
    for reduce, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        sharded = ShardedModel.on(ranks).from_config(config, recipe, ranks.device)
        ranks.traffic.clear()
        _, gradients = update(sharded, rollouts, ranks, reduce=reduce)
        assert not ranks.traffic["fsdp_gather"]
        for name, wanted in expected.items():
            limit = (
                0 if ranks.device.type == "cpu" else 0.01 * wanted.norm()
            )  # GPUs add in any order.
            assert (gradients[name] - wanted.to(dtype)).norm() <= limit, name


def check_plan(ranks, *words):
    """The plan against the bytes that a step of four passes holds and moves."""
    sizes = f"rollout.prompts={2 * ranks.size}", "rollout.n=2", "rollout.max_new_tokens=8"
    config = TrainConfig.load(
        None, ["model.path=-", "data.path=-", "micro_batch_tokens=20", *sizes, *words]
    )
    shape = ModelConfig.named("tiny-moe")
    plan = make_plan(config, shape, 0, ranks.size, True, prompt_tokens=4)
    model = ShardedModel.on(ranks).from_config(shape, config.recipe, ranks.device)
    learner = Learner(model, config.optim, micro_batch_tokens=20, aligned=True, ranks=ranks)
    held = Counter(masters=sum(local(p).nbytes for p in model.parameters()))
    learner.optimizer.register_step_pre_hook(
        lambda *_: held.update(gradients=sum(local(p.grad).nbytes for p in model.parameters()))
    )
    prompts = [[i // 2] * 4 for i in range(4 * ranks.size)]
    ranks.traffic.clear()
    with patch("minite.distributed.model.has_spare_memory", return_value=False):
        learner.update([Rollout(prompt, [7] * 8, torch.zeros(8), 1.0) for prompt in prompts])
    model.sync()
    held["optimizer"] = sum(
        x.nbytes for own in learner.optimizer.state.values() for x in own.values()
    )
    for name, count in held.items():
        assert abs(sum(ranks.gather(count)) / ranks.size - (plan.resident | plan.update)[name]) < 1
    if ranks.size == 2:  # Three would pad their shards.
        for name, planned in plan.traffic.items():
            # The plan leaves out the experts' row multipliers, which show in so narrow a model.
            assert 0 <= ranks.traffic[name] - planned <= 0.06 * planned * (name == "sync_packed"), (
                name
            )


def check_gate(ranks, prompt_length):
    """With a gap, passes in rounds on all ranks against one pass in one process."""
    rollouts = [
        Rollout([i // 3] * prompt_length, [i] * (5 + i), [-2.0] * (5 + i), i % 3 - 1.5)
        for i in range(18)
    ]
    loss = LossOptions("triage", weight_low=1, repair_weight=20, entropy_weight=0.1)
    single = Learner(Model.from_config(DENSE, "nvfp4", ranks.device), loss=loss)
    sharded = ShardedModel.on(ranks).from_config(DENSE, "nvfp4", ranks.device)
    learner = Learner(sharded, loss=loss, micro_batch_tokens=prompt_length + 40, ranks=ranks)
    expected, metrics = single.update(rollouts), learner.update(rollouts)
    assert metrics["gated_share"] == expected["gated_share"] > 0
    assert abs(metrics["loss"] / expected["loss"] - 1) < 1e-5
    assert abs(metrics["grad_norm"] / expected["grad_norm"] - 1) < 0.01


def check_adapters(ranks):
    """Replicas take the step of one process and stay equal, also with ranks short of work."""
    single, replica = (Model.from_config(MOE, "nvfp4", ranks.device, lora=4) for _ in range(2))
    rollouts = [Rollout(prompt, prompt, [-5.0] * len(prompt), 1.0) for prompt in PROMPTS]
    for model, own in ((single, None), (replica, ranks)):
        smooth(model, Text(PROMPTS, PROMPTS), 0.5, own)
    assert_same_store(replica, single)
    learners = [
        Learner(model, OptimOptions(lr=1e-2), micro_batch_tokens=40, ranks=own)
        for model, own in ((single, None), (replica, ranks))
    ]
    expected, metrics = (learner.update(rollouts) for learner in learners)
    assert abs(metrics["grad_norm"] / expected["grad_norm"] - 1) < 0.01
    assert learners[1].update(rollouts[:1])["updated"] == 1
    factors = torch.cat([p.detach().flatten() for p in replica.parameters() if p.requires_grad])
    assert all(torch.equal(factors.cpu(), other) for other in ranks.gather(factors.cpu()))


def check_checkpoints(ranks, folder):
    """Ranks write the very files that one process does, and read their own rows back."""
    alone = Ranks(ranks.device)
    single = Model.from_config(MOE, "nvfp4", ranks.device)
    sharded, other = (
        ShardedModel.on(ranks).from_config(MOE, "nvfp4", ranks.device, seed=seed) for seed in (0, 1)
    )
    table = torch.ones(MOE.hidden_size, 144).bfloat16()
    for model in (single, sharded):
        model.rounding = {"model.layers.0.self_attn.q_proj.weight": table}
    with patch("minite.runs.checkpoints._FILE_BYTES", 50_000):
        save_model_state(folder / "all", sharded, {}, {}, ranks)
        save_model_state(folder / f"one-{ranks.rank}", single, {}, {}, alone)
    ours, theirs = (folder / name / "state.json" for name in ("all", f"one-{ranks.rank}"))
    assert ours.read_text() == theirs.read_text() and "model-00003" in ours.read_text()
    saved = Saved(folder / "all")
    saved.verify(ranks)
    load_model_state(saved, other, {}, ranks)
    loaded = other.state_dict()
    assert all(torch.equal(whole(loaded[name]), x) for name, x in single.state_dict().items())


def check_warm_start(config, ranks):
    """Each part on shards against the same in one process, with one rank short of work."""
    text = Text(PROMPTS, [list(range(20 + i, 70 + 9 * i)) for i in range(4)])
    exact = Model.from_config(config, "bf16", ranks.device, masters=False)
    single = Model.from_config(config, "nvfp4", ranks.device)
    sharded = ShardedModel.on(ranks).from_config(config, "nvfp4", ranks.device)
    for model, own in ((single, None), (sharded, ranks)):
        smooth(model, text, 0.5, own)
        model.recipe = spare(model, text, 0.3, "bf16", own)
        model.sync()
        fit_rounding(model, text, own)
    assert sharded.recipe == single.recipe and single.recipe.keep_bf16
    assert_same_store(sharded, single)
    two = Text(*(part[:2] for part in text))
    wanted = Distiller(single, exact, 1, 1e-4).step(two)
    found = Distiller(sharded, exact, 1, 1e-4, ranks).step(Text(*map(ranks.share, two)))
    assert abs(found / wanted - 1) < 1e-4
    ours, theirs = (model.model.layers[1].input_layernorm.weight for model in (sharded, single))
    assert (whole(ours) - theirs).abs().lt(2e-5).float().mean() > 0.95


def share_one_device():
    """NCCL refuses two ranks on one GPU. gloo takes them, but for DTensor's coalesced gather."""

    def full_tensor(tensor):
        shard = Shard(local(tensor), even_borders(len(tensor), ranks.size))
        return gather_rows([shard], ranks, "test")[0]

    os.environ["LOCAL_RANK"] = "0"
    launch._BACKENDS["cuda"] = "cpu:gloo,cuda:gloo"
    DTensor.full_tensor = full_tensor


if __name__ == "__main__":
    if "one-device" in sys.argv:
        share_one_device()
    with launch.join_ranks(sys.argv[1]) as ranks:
        check_checkpoints(ranks, Path(sys.argv[2]))
        check_adapters(ranks)
        for config in (DENSE, MOE, GEMMA):
            check_warm_start(config, ranks)
        check_backward_from_the_store(DENSE, "nvfp4,backward=dequantized,keep_bf16=o_proj", ranks)
        check_backward_from_the_store(MOE, "nvfp4,backward=dequantized,o_proj:weights=fp8", ranks)
        check_plan(ranks)
        check_plan(ranks, "recipe.backward=dequantized", "optim.moments=int8", "optim.reduce=bf16")
        for prompt_length in (2, 100):
            check_gate(ranks, prompt_length)
        for config, recipe in CASES:
            print(f"rank {ranks.rank}: {config.family}, {recipe}", file=sys.stderr, flush=True)
            # If only one rank has no room, all must sum their gradients in every pass.
            has_room = "2d" not in recipe or not ranks.leads
            with patch("minite.distributed.model.has_spare_memory", return_value=has_room):
                check(config, recipe, ranks)
