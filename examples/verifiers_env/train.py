"""GRPO on a `verifiers` environment, which samples over HTTP from the weights being trained.

pip install '.[serve]' verifiers==0.4.0
python examples/verifiers_env/train.py
"""

import argparse
import asyncio
from itertools import compress, islice

import torch
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.types import SamplingConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

import minite
from minite.optim import OptimOptions
from minite.rollout.batches import Rollout
from minite.serve.app import serving
from minite.serve.service import Service
from minite.training.learner import Learner

# A chat loop on this machine. verifiers' defaults are a shell for the model, in a hosted sandbox.
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}


def as_rollout(branch, advantage: float) -> Rollout:
    ids, mask = branch.token_ids, branch.sampled_mask
    first, log_probs = mask.index(True), list(compress(branch.logprobs, mask))
    return Rollout(ids[:first], ids[first:], log_probs, advantage, sampled=mask[first:])


async def train(args: argparse.Namespace, learner: Learner, url: str) -> None:
    env = load_environment(resolve_env_config({"taskset": {"id": args.taskset}, "agent": AGENT}))
    client = TrainClientConfig(base_url=f"{url}/v1", api_key_var="MINITE_API_KEY")
    context = ModelContext(
        args.model, client, SamplingConfig(temperature=1, max_tokens=args.tokens)
    )
    tasks = iter(env.taskset)
    async with env.serving():
        for step in range(1, args.steps + 1):
            chosen = [task for task in islice(tasks, args.prompts) for _ in range(args.n)]
            episodes = await asyncio.gather(*(env.run_episode(task, context) for task in chosen))
            if failed := [episode for episode in episodes if not episode.ok]:
                raise SystemExit(failed[0].errors or failed[0].traces[0].last_error)
            traces = [episode.traces[0] for episode in episodes]
            rewards = torch.tensor([trace.reward for trace in traces]).view(-1, args.n)
            advantages = minite.group_advantages(rewards).flatten().tolist()
            rollouts = [
                as_rollout(branch, advantage)
                for trace, advantage in zip(traces, advantages, strict=True)
                for branch in trace.branches
            ]
            # No request is running now. The next one finds the weights changed, and repacks them.
            gap = learner.update(rollouts)["gap_max_abs"]
            print(f"step {step}  reward {rewards.mean():.2f}  max gap {gap:g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--taskset", default="recall", help="an importable one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="nvfp4")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("-n", type=int, default=8, help="episodes for each prompt")
    parser.add_argument("--tokens", type=int, default=16, help="the longest turn")
    args = parser.parse_args()
    model = minite.Model.from_pretrained(args.model, args.recipe, "auto")
    with serving(Service(model, name=args.model)) as url:
        asyncio.run(train(args, Learner(model, OptimOptions(lr=2e-5), aligned=True), url))


if __name__ == "__main__":
    main()
