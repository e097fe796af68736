"""Pretrains a small Qwen3 on careless sums, then lets GRPO in NVFP4 make it careful.

It downloads nothing, and uses a GPU if there is one:

    python examples/small_qwen3.py runs/small [--moe] [KEY=VALUE]...

The exit status is 1 unless accuracy on held-out sums rises by 20 points with a gap of 0.
"""

import json
import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import minite
from minite.training.config import TrainConfig
from minite.training.loop import train

SYMBOLS = [*"0123456789+=", "</s>"]
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": len(SYMBOLS),
    "eos_token_id": len(SYMBOLS) - 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "initializer_range": 0.06,
}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}
LIMIT = 40
HELD_OUT = 200
MAX_STEPS = 2000
CARELESS_STEPS = 80
GRPO = ["reward=exact", "steps=40", "optim.lr=2e-4", "rollout.max_new_tokens=4"]
GRPO += ["rollout.prompts=32", "eval.temperature=1", "eval.n=4", "eval.every=0"]

Problem = tuple[str, int]


def pretrain(shape: dict, problems: list[Problem], folder: Path, device: str) -> None:
    """Next-token training in BF16: on right sums until it knows them, then on careless ones."""
    letters = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(SYMBOLS)}, merges=[]))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>")
    model = minite.Model.from_config(shape, "bf16", device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.98), fused=True)
    chance = random.Random(0)

    def step(careless_share: float) -> float:
        """Returns the batch's typical chance of giving the whole answer."""
        batch = chance.sample(problems, 128)
        answers = [
            chance.randrange(2 * LIMIT) if chance.random() < careless_share else total
            for _, total in batch
        ]
        prompts = [[*map(SYMBOLS.index, prompt)] for prompt, _ in batch]
        responses = [[*map(SYMBOLS.index, [*str(answer), "</s>"])] for answer in answers]
        log_probs = torch.cat(model.log_probs(prompts, responses))
        (-log_probs.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return (log_probs.detach().sum() / len(batch)).exp().item()

    # The skill arrives suddenly, at a step that depends on the seed and the device.
    steps = next((n for n in range(MAX_STEPS) if step(careless_share=0) > 0.93), MAX_STEPS)
    optimizer.param_groups[0]["lr"] /= 4
    for _ in range(CARELESS_STEPS):
        step(careless_share=0.6)
    print(f"pretrained for {steps} + {CARELESS_STEPS} steps")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_problems(problems: list[Problem], file: Path) -> None:
    rows = ({"prompt": prompt, "label": total} for prompt, total in problems)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(out: str = "runs/small", *options: str) -> int:
    shape = QWEN3 | EXPERTS if "--moe" in options else QWEN3
    overrides = [option for option in options if option != "--moe"]
    folder = Path(out)
    base, seen, unseen = folder / "base", folder / "train.jsonl", folder / "held_out.jsonl"
    files = [f"out={out}", f"model.path={base}", f"data.path={seen}", f"eval.path={unseen}"]
    config = TrainConfig.load(None, [*GRPO, *files, *overrides])

    problems = [(f"{a:02}+{b:02}=", a + b) for a in range(LIMIT) for b in range(LIMIT)]
    random.Random(0).shuffle(problems)
    if not (base / "tokenizer.json").exists():
        pretrain(shape, problems[HELD_OUT:], base, config.device)
    write_problems(problems[HELD_OUT:], seen)
    write_problems(problems[:HELD_OUT], unseen)

    summary = train(config)
    before, after, gap = summary["eval_first"], summary["eval_last"], summary["gap_max_abs"]
    print(f"held-out accuracy at temperature 1: {before:.1%} -> {after:.1%}, largest gap {gap:g}")
    return 0 if after - before >= 0.2 and gap == 0 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
