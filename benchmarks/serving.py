"""The throughput of `minite serve` under concurrent clients, as a share of `generate`'s."""

import argparse
import asyncio
import random
import subprocess
import sys
import time

import openai

import minite
from minite.support.race import Trial, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = minite.Model.from_pretrained(args.model, device=args.device, masters=False)
    sampler, draw = minite.Sampler(model), random.Random(0)

    def prompts() -> list[list[int]]:
        """New ones each time, so that the server finds no prefix."""
        ids = range(model.config.vocab_size)
        return [draw.choices(ids, k=args.prompt_tokens) for _ in range(args.clients)]

    def generate() -> Trial:
        batch, start = prompts(), time.perf_counter()
        sampler.generate(batch, max_new_tokens=args.new_tokens, ignore_eos=True)
        return Trial(time.perf_counter() - start)

    async def clients(url: str) -> Trial:
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            body = {"max_tokens": args.new_tokens, "ignore_eos": True, "return_token_ids": True}
            bodies = [body | {"prompt": prompt} for prompt in prompts()]
            start = time.perf_counter()
            await asyncio.gather(
                *(client.post("/completions", body=b, cast_to=str) for b in bodies)
            )
            return Trial(time.perf_counter() - start)

    command = [sys.executable, "-m", "minite", "serve", "--model", args.model, "--port", "0"]
    with subprocess.Popen(
        [*command, "--device", args.device], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = next(line for line in server.stderr if line.startswith(("serving", "error")))
            if line.startswith("error"):
                sys.exit(line)
            url = line.split()[-1] + "/v1"
            sides = {"serve": lambda: asyncio.run(clients(url)), "generate": generate}
            race(sides, [], 1)  # Both capture their graphs.
            (served, direct), _ = race(sides, [], args.repeats)
        finally:
            server.terminate()
    for timing in (served, direct):
        print(timing.name, timing.failure or [round(trial.seconds, 3) for trial in timing.trials])
    if served.median and direct.median:
        print(
            f"share of generate's throughput: {direct.median.seconds / served.median.seconds:.1%}"
        )


if __name__ == "__main__":
    main()
