"""Pre-trains one small language model under each backward mode, with the same seed and data.

    python benchmarks/pretrain.py [--steps N] [--jobs N] [--recipe R ...]

The text is the source of Python's standard library, as bytes, so nothing is downloaded. Each model
is validated in its own recipe, on files that it did not train on.
"""

import argparse
import math
import multiprocessing
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RECIPES = [
    "bf16",
    *(
        f"nvfp4,backward={mode},weight_block={block}"
        for mode in ("bf16", "dequantized", "fp8", "nvfp4")
        for block in ("1d", "2d")
    ),
]
LENGTH = 256
SIZES = {
    "vocab_size": 256,
    "num_hidden_layers": 4,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
}


def read_text() -> tuple[bytes, bytes]:
    """Training and validation text. Every 20th file is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [root, *(init.parent for init in root.glob("*/__init__.py"))]
    skipped = ("test", "encodings")
    paths = sorted(p for f in folders if f.name not in skipped for p in f.glob("*.py"))
    training = b"".join(path.read_bytes() for i, path in enumerate(paths) if i % 20)
    return training, b"".join(path.read_bytes() for path in paths[::20])


def pretrain(recipe: str, args: argparse.Namespace) -> tuple[float, float]:
    """The validation loss in nats a byte, and the seconds taken."""
    import torch  # here, so that the parent process need not load it

    import minite

    torch.manual_seed(args.seed)
    config = minite.ModelConfig.named("tiny", **SIZES)
    model = minite.Model.from_config(config, recipe, args.device, seed=args.seed)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.95), fused=True)
    training, validation = read_text()

    def loss_at(text: bytes, starts: list[int]) -> torch.Tensor:
        responses = [list(text[at + 1 : at + LENGTH + 1]) for at in starts]
        return -model([[text[at]] for at in starts], responses)[0].mean()

    order = torch.Generator().manual_seed(args.seed)
    starts = torch.randint(len(training) - LENGTH - 1, (args.steps, args.batch), generator=order)
    began = time.perf_counter()
    for step, batch in enumerate(starts.tolist()):
        warmup = min(1, 20 * (step + 1) / args.steps)
        decay = (1 + math.cos(math.pi * step / args.steps)) / 2
        optimizer.param_groups[0]["lr"] = args.lr * warmup * decay
        loss_at(training, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    held_out = torch.linspace(0, len(validation) - LENGTH - 1, 16 * args.batch).long().view(16, -1)
    with torch.no_grad():
        losses = torch.stack([loss_at(validation, batch) for batch in held_out.tolist()])
    return losses.mean().item(), time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", action="append", help="repeat it; the first is the baseline")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--batch", type=int, default=32, help=f"sequences of {LENGTH} bytes")
    parser.add_argument("--lr", type=float, default=1.5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(RECIPES), help="recipes run at once")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    trained = args.steps * args.batch * LENGTH
    print(f"{trained:,} bytes drawn from {len(read_text()[0]):,}", flush=True)
    baseline, failed = None, False
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        runs = {recipe: pool.submit(pretrain, recipe, args) for recipe in args.recipe or RECIPES}
        for recipe, run in runs.items():
            if error := run.exception():
                print(f"{recipe:44} failed: {error}", flush=True)
                failed = True
                continue
            loss, seconds = run.result()
            baseline = baseline or loss
            change = loss / baseline - 1
            print(f"{recipe:44} loss {loss:.4f}  {change:+.2%}  {seconds:.0f} s", flush=True)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
