"""LAMBADA in BF16 by minite and by transformers: accuracy, perplexity and CPU time.

    OMP_NUM_THREADS=1 python benchmarks/lambada.py lambada_test.jsonl [--limit N]

transformers gets batches of similar lengths, and computes logits for the last word alone.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minite
from minite.data.examples import DataOptions
from minite.evaluation.tasks import Passages

BATCH = 16


@torch.inference_mode()
def with_transformers(model, tokenizer, texts: list[str]) -> dict[str, float]:
    items = [(tokenizer.encode(t), len(tokenizer.encode(t.rpartition(" ")[0]))) for t in texts]
    items.sort(key=lambda item: len(item[0]))
    hits = loss = 0.0
    for first in range(0, len(items), BATCH):
        batch = items[first : first + BATCH]
        rows = [torch.tensor(ids) for ids, _ in batch]
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[:, :-1]
        states = model.model(inputs, use_cache=False).last_hidden_state
        for hidden, ids, (_, start) in zip(states, rows, batch, strict=True):
            logits = model.lm_head(hidden[start - 1 : len(ids) - 1]).float()
            hits += torch.equal(logits.argmax(1), ids[start:])
            loss += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
    return {"accuracy": hits / len(items), "perplexity": math.exp(loss / len(items))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=1000)
    args = parser.parse_args()

    ours = minite.Model.from_pretrained(args.model, "bf16", masters=False)
    theirs = AutoModelForCausalLM.from_pretrained(ours.folder, dtype=torch.bfloat16)
    tokenizer, positions = AutoTokenizer.from_pretrained(ours.folder), ours.config.max_positions
    texts = [json.loads(line)["text"] for line in args.data.read_bytes().splitlines()[: args.limit]]
    data = DataOptions(str(args.data))
    sides = {
        "minite": lambda: Passages(data, args.limit, tokenizer, positions).score(ours),
        "transformers": lambda: with_transformers(theirs, tokenizer, texts),
    }
    for name, side in sides.items():
        start = time.process_time()
        scores = side()
        print(
            f"{name}: accuracy {scores['accuracy']:.1%}, perplexity {scores['perplexity']:.2f}, "
            f"{time.process_time() - start:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    main()
