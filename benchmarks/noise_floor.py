"""How far a tiny change of the weights moves each recipe's log-probs.

python benchmarks/noise_floor.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import torch

import minite
from minite.data.prompts import load_tokenizer
from minite.objective import kl_penalty

QUESTIONS = [
    "What is 17 + 26? Explain.",
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Tell a short story about a fox.",
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipes", nargs="+", default=["bf16", "w4a8", "nvfp4"])
    parser.add_argument("--change", type=float, default=1e-6, help="AdamW's first step is its rate")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("recipe | tokens | mean abs log-ratio | outside the clip | kl")
    for recipe in args.recipes:
        model = minite.Model.from_pretrained(args.model, recipe, args.device)
        tokenizer = load_tokenizer(model.folder)
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS] * 4
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        answers = minite.Sampler(model).generate(prompts, max_new_tokens=32)
        before = torch.cat([answer.log_probs for answer in answers])
        torch.manual_seed(0)
        for master in model.parameters():
            master += args.change * (2 * torch.randint_like(master, 2) - 1)
        after = torch.cat(model.log_probs(prompts, [answer.tokens for answer in answers])).cpu()
        ratio = (after - before).exp()
        outside = ((ratio < 0.8) | (ratio > 1.28)).float().mean()
        print(
            f"{recipe} | {len(ratio)} | {ratio.log().abs().mean():.3f} | {outside:.1%} | "
            f"{kl_penalty(before, after).mean():.4f}"
        )


if __name__ == "__main__":
    main()
