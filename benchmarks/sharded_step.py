"""Times a GRPO step with and without FSDP2 on one device, and compares its memory with the plan.

    torchrun --nproc-per-node 1 benchmarks/sharded_step.py [SHAPE] [KEY=VALUE ...]

The weights are random and every answer has the full length. Keys are those of `minite train`.
"""

import gc
import sys
import time

import torch

from minite import Model, ModelConfig, Sampler
from minite.distributed.launch import join_ranks
from minite.distributed.model import ShardedModel
from minite.distributed.ranks import Ranks
from minite.rollout.batches import Rollout
from minite.support.clock import timed
from minite.training.config import TrainConfig
from minite.training.learner import Learner
from minite.training.memory_plan import GIB, PROMPT_TOKENS, make_plan

DEFAULTS = ["data.path=unread", "model.recompute=true", "micro_batch_tokens=16384"]


def step(learner: Learner, sampler: Sampler, config: TrainConfig, length: int) -> dict[str, float]:
    options, metrics = config.rollout, {}
    prompts = [[(i + j) % 256 for j in range(PROMPT_TOKENS)] for i in range(options.prompts)]
    start = time.perf_counter()
    with timed(metrics, "rollout", learner.device):
        done = sampler.generate(prompts, options.n, length, ignore_eos=True)
        sampler.release()
    rollouts = [
        Rollout(prompts[i // options.n], answer.tokens, answer.log_probs, (-1.0) ** i)
        for i, answer in enumerate(done)
    ]
    if learner.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    metrics |= learner.update(rollouts)
    with timed(metrics, "sync", learner.device):
        learner.model.sync()
    return metrics | {"time_step": time.perf_counter() - start}


def measure(config: TrainConfig, ranks: Ranks) -> float:
    kind = ShardedModel.on(ranks) if ranks.joined else Model
    model = kind.from_config(config.model.path, config.recipe, ranks.device)
    model.recompute, model.keep_attention = config.model.recompute, config.model.keep_attention
    options = {"micro_batch_tokens": config.micro_batch_tokens, "aligned": True, "ranks": ranks}
    learner, sampler = Learner(model, config.optim, **options), Sampler(model)
    step(learner, sampler, config, config.rollout.max_new_tokens // 8 + 1)
    metrics = step(learner, sampler, config, config.rollout.max_new_tokens)
    keys = ("time_step", "time_rollout", "time_update", "time_sync", "gap_max_abs", "grad_norm")
    line = " ".join(f"{key}={metrics[key]:.4g}" for key in keys)
    if ranks.device.type == "cuda":
        memory = torch.cuda.get_device_properties(ranks.device).total_memory
        plan = make_plan(config, ModelConfig.named(config.model.path), memory, 1, ranks.joined)
        peak = torch.cuda.max_memory_allocated()
        line += f" peak_gib={peak / GIB:.2f} planned_gib={plan.update_peak / GIB:.2f}"
    print("FSDP2:" if ranks.joined else "plain:", line, flush=True)
    return metrics["time_step"]


def main() -> None:
    words = sys.argv[1:]
    shape = words.pop(0) if words and "=" not in words[0] else "qwen3-4b"
    config = TrainConfig.load(None, [f"model.path={shape}", *DEFAULTS, *words])
    with join_ranks(config.device) as ranks:
        if not ranks.joined or ranks.size > 1:
            sys.exit("run it under torchrun, with one process")
        plain = measure(config, Ranks(ranks.device))
        gc.collect()
        torch.cuda.empty_cache()
        print(f"FSDP2 takes {measure(config, ranks) / plain:.3f} times as long")


if __name__ == "__main__":
    main()
