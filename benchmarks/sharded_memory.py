"""Counts the peak memory and the traffic of a sharded update, and prints the plan's beside them.

    torchrun --nproc-per-node 2 benchmarks/sharded_memory.py [SHAPE] [KEY=VALUE ...]

The weights are random and every answer has the full length. Keys are those of `minite train`. The
default shape is Qwen3-30B-A3B's, narrowed to suit the CPU.
"""

import sys
from collections.abc import Callable
from itertools import accumulate
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from minite import ModelConfig
from minite.distributed.launch import join_ranks
from minite.distributed.model import ShardedModel
from minite.distributed.ranks import Ranks
from minite.distributed.shards import local
from minite.rollout.batches import Rollout
from minite.training.config import TrainConfig
from minite.training.learner import Learner
from minite.training.memory_plan import make_plan

PROMPT_TOKENS = 16
DEFAULTS = ["model.path=unread", "data.path=unread", "model.recompute=true"]
DEFAULTS += ["rollout.prompts=2", "rollout.n=2", "rollout.max_new_tokens=112"]
DEFAULTS += ["micro_batch_tokens=128"]
NARROW = {"hidden_size": 256, "num_attention_heads": 4, "moe_intermediate_size": 128}
NARROW |= {"num_hidden_layers": 6, "vocab_size": 16384}


def added_at_peak(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that `work` holds at once."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as session:
        work()
    events = [e for e in session.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measure(config: TrainConfig, shape: ModelConfig, ranks: Ranks) -> None:
    options = config.rollout
    model = ShardedModel.on(ranks).from_config(shape, config.recipe, ranks.device)
    model.recompute, model.keep_attention = config.model.recompute, config.model.keep_attention
    settings = {"micro_batch_tokens": config.micro_batch_tokens, "aligned": True, "ranks": ranks}
    learner = Learner(model, config.optim, **settings)
    generator = torch.Generator().manual_seed(0)
    size = options.prompts * options.n, options.max_new_tokens
    rollouts = [
        Rollout([i // options.n] * PROMPT_TOKENS, tokens.tolist(), torch.zeros(len(tokens)), 1.0)
        for i, tokens in enumerate(torch.randint(shape.vocab_size, size, generator=generator))
    ]
    tensors = [local(parameter) for parameter in model.parameters()]
    tensors += [x for p in model.parameters() for x in learner.optimizer.moments(p).values()]
    store = model.memory()
    resident = sum(x.nbytes for x in tensors if x.device == ranks.device)
    resident += store["packed_bytes"] + store["bf16_bytes"]
    ranks.traffic.clear()
    peak = resident + added_at_peak(lambda: learner.update(rollouts), ranks.device)
    model.sync()
    plan = make_plan(config, shape, 0, ranks.size, True, PROMPT_TOKENS)
    rows = {"resident": (resident, sum(plan.resident.values())), "peak": (peak, plan.update_peak)}
    rows |= {name: (ranks.traffic[name], planned) for name, planned in plan.traffic.items()}
    for name, (counted, planned) in rows.items() if ranks.leads else ():
        print(f"{name}: counted {counted / 2**20:.1f} MiB, planned {planned / 2**20:.1f} MiB")


def main() -> None:
    words = sys.argv[1:]
    shape = ModelConfig.named("qwen3-30b-a3b", **NARROW)
    if words and "=" not in words[0]:
        shape = ModelConfig.named(words.pop(0))
    config = TrainConfig.load(None, [*DEFAULTS, *words])
    # The case of interest is a device without room to spare, which a CPU never is.
    with (
        patch("minite.distributed.model.has_spare_memory", return_value=False),
        patch("minite.model.store.has_spare_memory", return_value=False),
        join_ranks(config.device) as ranks,
    ):
        if not ranks.joined:
            sys.exit("run it under torchrun")
        measure(config, shape, ranks)


if __name__ == "__main__":
    main()
