"""Time and memory of the warm start at a real shape, with random weights.

python benchmarks/warm_start.py OUT --data prompts.jsonl

It leaves the model in OUT/warm, so that `minite bench step --model OUT/warm` can time RL after it.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from minite import Model, Recipe
from minite._native import resolve_device
from minite.data.examples import DataOptions
from minite.distributed.ranks import Ranks
from minite.model.files import find_folder
from minite.ptq.warm_up import WarmStart
from minite.training.config import WarmStartOptions


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--shape", default="qwen3-4b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    device, source = resolve_device("auto"), args.out / "random"
    Model.from_config(args.shape, "bf16", device).save_pretrained(source)
    for file in find_folder(args.tokenizer, weights=False).glob("tokenizer*"):
        shutil.copy(file, source)

    options = replace(WarmStartOptions(), steps=args.steps)
    job = WarmStart(options, Ranks(device), micro_batch_tokens=8192, recompute=True)
    job.run(source, args.out / "warm", DataOptions(args.data), Recipe())
    print(f"smoothing, sparing and rounding tables: {job.times['time_prepare']:.1f} s")
    print(f"a step of {options.prompts} answers: {job.times['time_distil'] / args.steps:.2f} s")
    if device.type == "cuda":
        print(f"peak memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
