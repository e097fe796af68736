"""Times minite's CPU sampler against llama.cpp with Q4_0 layers and a 16-bit head.

Needs `pip install gguf`, and llama.cpp's programs on the PATH, compiled for this processor:
conda-forge's build uses no AVX and is ten times slower. Leave OMP_WAIT_POLICY unset, or this
process's idle threads will spin against llama.cpp's.

Both sides take the same prompt and answer lengths, in turn, on the same number of threads.
llama.cpp gets the faster of an F16 and a BF16 head, and only computes logits, while minite also
draws and scores each token.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import gguf
import torch

import minite
from minite.bench.rows import compare
from minite.support.race import Trial, race

PROMPT_TOKENS = 32
NEW_TOKENS = 128


def write_gguf(model: minite.Model, path: Path) -> None:
    """For timing only: it has no tokenizer, and keeps Hugging Face's order of RoPE pairs."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_layer_norm_rms_eps(config.epsilon)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_layers)
    for name, parameter in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), parameter.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]}: {done.stderr.strip()[-300:]}")
    return done.stdout


def trial(batch: int, seconds: float) -> Trial:
    return Trial(seconds, {"tokens_per_s": batch * NEW_TOKENS / seconds})


def time_llama_cpp(path: Path, batch: int) -> Trial:
    threads = torch.get_num_threads()
    output = run(
        *("llama-batched-bench", "-m", path, "-t", threads, "-tb", threads, "-c", 256 * batch),
        *("-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", batch, "--output-format", "jsonl"),
    )
    return trial(batch, json.loads(output[output.index("{") :])["t"])


def time_minite(model: minite.Model, batch: int) -> Trial:
    prompts = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS)).tolist()
    generate = partial(minite.Sampler(model).generate, prompts, ignore_eos=True)
    generate(max_new_tokens=2)
    start = time.perf_counter()
    generate(max_new_tokens=NEW_TOKENS)
    return trial(batch, time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not shutil.which("llama-batched-bench"):
        parser.error("llama-batched-bench is not on the PATH: build llama.cpp first")

    model = minite.Model.from_pretrained(args.model, recipe="nvfp4", device="cpu")
    print(model.describe())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "f32.gguf")
        write_gguf(model, source)
        files = {f"q4_0+{head}": (head, Path(folder, f"{head}.gguf")) for head in ("f16", "bf16")}
        for head, path in files.values():
            heads = ("--token-embedding-type", head, "--output-tensor-type", head)
            run("llama-quantize", *heads, source, path, "q4_0")
        for batch in args.batches:
            ours = {"nvfp4": partial(time_minite, model, batch)}
            theirs = {name: partial(time_llama_cpp, f, batch) for name, (_, f) in files.items()}
            case = f"sampler {batch}x{PROMPT_TOKENS}+{NEW_TOKENS}"
            for row in compare(case, *race(ours, [theirs], args.repeats)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
