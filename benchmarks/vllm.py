"""Times an installed vLLM on the rollout of `minite bench step`, with random weights.

    python benchmarks/vllm.py [long-tail | FILE.json] [--shape NAME] [--fp8] [--fp8-cache]

Run it in vLLM's own environment: it needs this checkout, but no build of minite. Compare its time
with `time_rollout`.
"""

import argparse
import json
import os
import random
import runpy
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

HERE = Path(__file__).resolve().parent
PACKAGE = HERE.parent / "src/minite"
# Python puts a script's folder first, where `import vllm` would find this very file.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]
# minite's own import, and that of its models, would refuse vLLM's release of torch.
sys.modules["minite"] = ModuleType("minite")
sys.modules["minite"].__path__ = [str(PACKAGE)]

from minite.bench import workloads  # noqa: E402
from minite.support.errors import InputError  # noqa: E402

SHAPES = runpy.run_path(str(PACKAGE / "model/shapes.py"))["SHAPES"]


def start(folder: str, options: argparse.Namespace, workload: workloads.Workload) -> Any:
    from vllm import LLM

    config = SHAPES[options.shape]
    config |= {"architectures": [config["model_type"].title().replace("_", "") + "ForCausalLM"]}
    Path(folder, "config.json").write_text(json.dumps(config))
    # With a size, vLLM uses the share only to check that so much of the GPU is free.
    room = {"kv_cache_memory_bytes": options.cache_gib << 30, "gpu_memory_utilization": 0.1}
    return LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        quantization="fp8" if options.fp8 else None,
        kv_cache_dtype="fp8" if options.fp8_cache else "auto",
        enable_prefix_caching=True,  # minite too computes a group's prompt once.
        max_model_len=workload.prompt_tokens + max(workload.lengths) + 1,
        max_num_seqs=len(workload.lengths),
        **(room if options.cache_gib else {}),
    )


def seconds_for(engine: Any, prompts: Sequence[list[int]], lengths: list[int]) -> float:
    """Each token comes with its log-prob, as training needs, and none is turned into text."""
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    settings = {"ignore_eos": True, "logprobs": 0, "detokenize": False}
    limits = [SamplingParams(max_tokens=length, **settings) for length in lengths]
    engine.reset_prefix_cache()
    before = time.perf_counter()
    answers = engine.generate(requests, limits, use_tqdm=False)
    seconds = time.perf_counter() - before
    if [len(answer.outputs[0].token_ids) for answer in answers] != lengths:
        sys.exit("vLLM's answers have other lengths than the workload's, so the timing is void")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", nargs="?", default=workloads.LONG_TAIL)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-4b")
    parser.add_argument("--fp8", action="store_true", help="FP8 weights and activations")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--cache-gib", type=int, default=0, help="0 takes most of the GPU")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    options = parser.parse_args()
    try:
        workload = workloads.find(options.workload)
    except InputError as error:
        parser.error(str(error))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    try:
        from vllm import __version__ as version
    except ImportError as error:
        parser.error(f"{error}. Run this in an environment that has vLLM")

    draws, vocabulary = random.Random(0), range(SHAPES[options.shape]["vocab_size"])
    prompts = []
    for group in workload.groups:
        prompts += [draws.choices(vocabulary, k=workload.prompt_tokens)] * len(group)
    with tempfile.TemporaryDirectory() as folder:
        engine = start(folder, options, workload)
        seconds_for(engine, prompts, workload.warm_up_lengths)
        times = [seconds_for(engine, prompts, workload.lengths) for _ in range(options.repeats)]
    seconds = median(times)
    result = {"vllm": version, **vars(options), "time_rollout": seconds}
    result["spread"] = (max(times) - min(times)) / seconds
    print(json.dumps(result | {"tokens_per_s": sum(workload.lengths) / seconds}))


if __name__ == "__main__":
    main()
