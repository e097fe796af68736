"""The small setting's task and model.

A prompt is two three-digit numbers. The answer continues them for 18 terms, each the sum of the two
before it modulo 1,000, with the units first. That is 72 tokens, all of which must be right.
"""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import minite

TERMS = 18
ANSWER_TOKENS = 4 * TERMS
SPLITS = {"test": 2000, "tuning": 500, "train": 4000, "pretraining": 8000}
SYMBOLS = [*"0123456789,", "</s>"]
DENSE = {
    "model_type": "qwen3",
    "vocab_size": len(SYMBOLS),
    "eos_token_id": len(SYMBOLS) - 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "initializer_range": 0.06,
}
SPARSE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}
MODELS = {"dense": DENSE, "moe": SPARSE}

_BATCH = 16
_AVERAGED_STEPS = 4
_MOST_STEPS = 4000
_STARTING_ACCURACY = 0.5

Problem = dict[str, str]


def problem(number: int) -> Problem:
    terms = list(divmod(number, 1000))
    for _ in range(TERMS):
        terms.append((terms[-2] + terms[-1]) % 1000)
    text = "".join(f"{term:03}"[::-1] + "," for term in terms)
    return {"prompt": text[:-ANSWER_TOKENS], "label": text[-ANSWER_TOKENS:]}


def splits() -> dict[str, list[Problem]]:
    """No prompt is in two of them."""
    numbers = iter(random.Random(0).sample(range(10**6), sum(SPLITS.values())))
    return {name: [problem(next(numbers)) for _ in range(size)] for name, size in SPLITS.items()}


def pretrain(config: dict[str, Any], folder: Path, device: str) -> None:
    """Next-token training in BF16, until about half of the sampled answers would be right."""
    problems = splits()["pretraining"]
    model = minite.Model.from_config(config, "bf16", device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.98), fused=True)
    chance, accuracy = random.Random(0), 0.0
    for _ in range(_MOST_STEPS):
        batch = zip(*(row.values() for row in chance.sample(problems, _BATCH)), strict=True)
        prompts, answers = ([[*map(SYMBOLS.index, text)] for text in texts] for texts in batch)
        log_probs = model(prompts, answers)[0].view(_BATCH, -1)
        accuracy += (log_probs.sum(1).exp().mean().item() - accuracy) / _AVERAGED_STEPS
        if accuracy >= _STARTING_ACCURACY:
            break
        (-log_probs.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    else:
        raise RuntimeError(f"pretraining reached an accuracy of only {accuracy:.0%}")
    model.save_pretrained(folder)
    letters = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(SYMBOLS)}, merges=[]))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>").save_pretrained(folder)
