"""How far each recipe moves a pretrained model: KL(BF16 || recipe) over the whole vocabulary.

    python benchmarks/kl.py [--model NAME] [--recipe R ...] [--gradients]

The text is the BF16 model's own answers to a few questions, as it would be in an RL run.
With --gradients it compares each backward mode's gradient with the BF16 backward's instead.
"""

import argparse
import statistics

import torch
from transformers import AutoTokenizer

import minite

QUESTIONS = [
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
    "Explain why ice floats on water.",
    "Write a Python function that merges two sorted lists.",
    "A shop sells pens at 3 for $2. What do 27 pens cost? Show your steps.",
    "Tell a short story about a lighthouse keeper.",
    "What were the causes of the French Revolution?",
    "Solve 3x + 7 = 5x - 9 and check the answer.",
    "Give me a plan for learning to cook in a month.",
]
RECIPES = [
    *(f"nvfp4,rule={rule}" for rule in ("max", "four_over_six", "fp8_exact")),
    "nvfp4-tensor",
    "nvfp4,weight_block=2d",
    "fp8",
    "w4a8",
    "w4a16",
    *(f"{name},kv_cache={cache}" for name in ("bf16", "nvfp4") for cache in ("fp8", "nvfp4")),
]


def compare_gradients(model: minite.Model, prompts: list, responses: list) -> None:
    """The gradient is a policy gradient, with advantages of +1 and -1 by turns."""
    masters = [p for name, p in model.named_parameters() if name.endswith("proj.weight")]
    wanted = None
    for mode in ("bf16", "dequantized", "fp8", "nvfp4"):
        scores = model.with_recipe(f"nvfp4,backward={mode}").log_probs(prompts, responses)
        loss = sum((-1) ** i * one.sum() for i, one in enumerate(scores))
        got = torch.autograd.grad(loss, masters)
        wanted = wanted or got
        pairs = [(got, wanted), (got, got), (wanted, wanted)]
        dots = [[torch.sum(a * b).item() for a, b in zip(*pair, strict=True)] for pair in pairs]
        cosine = sum(dots[0]) / (sum(dots[1]) * sum(dots[2])) ** 0.5
        least = min(ab / (aa * bb) ** 0.5 for ab, aa, bb in zip(*dots, strict=True))
        print(f"backward={mode:12} cosine {cosine:.4f}   in the worst layer {least:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", action="append", help="repeat it for more; default: a range")
    parser.add_argument("--answers", type=int, default=4, help="for each question")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--gradients", action="store_true")
    args = parser.parse_args()

    exact = minite.Model.from_pretrained(args.model, "bf16", args.device)
    tokenizer = AutoTokenizer.from_pretrained(exact.folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    done = minite.Sampler(exact).generate(prompts, n=args.answers, max_new_tokens=192, seed=0)
    if args.gradients:
        repeated = [prompt for prompt in prompts for _ in range(args.answers)]
        compare_gradients(exact, repeated, [one.tokens for one in done])
        return
    pairs = [([prompts[i // args.answers]], [one.tokens]) for i, one in enumerate(done)]
    wanted = [exact.logits(*pair)[0] for pair in pairs]
    lengths = [len(logits) for logits in wanted]
    print(f"{sum(lengths)} tokens in {len(done)} answers; ± is the standard error over answers")

    for recipe in args.recipe or RECIPES:
        model = exact.with_recipe(recipe)
        sums, same = [], 0
        for pair, reference in zip(pairs, wanted, strict=True):
            p, q = (x.float().log_softmax(1) for x in (reference, model.logits(*pair)[0]))
            sums.append(torch.sum(p.exp() * (p - q)).item())
            same += int((p.argmax(1) == q.argmax(1)).sum())
        mean = sum(sums) / sum(lengths)
        spread = statistics.stdev(s - mean * n for s, n in zip(sums, lengths, strict=True))
        error = spread * len(sums) ** 0.5 / sum(lengths)
        print(
            f"{recipe:28} KL {mean:.4f} ± {error:.4f}   same top token {same / sum(lengths):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
