"""Fixtures for all tests. Those that take `device` run on the CPU, and on a GPU if there is one."""

import functools
import json
import shutil
from pathlib import Path

import conformance
import pytest
import torch
from safetensors.torch import save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 272,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="run device tests on this one only")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: a kernel test sized for a GPU")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("device")
    devices = [chosen] if chosen else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices, scope="session")
    if "target" in metafunc.fixturenames:
        found = conformance.backends(devices)
        metafunc.parametrize("target", found, ids=[name for name, _ in found], indirect=True)


@pytest.fixture
def target(request):
    """Each back end in turn, for the kernel conformance tests."""
    name, device = request.param
    if device == "cpu" and request.node.get_closest_marker("large"):
        pytest.skip("sized for a GPU")
    return conformance.find_target(name, device)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data, beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "vectors").is_dir():
        pytest.skip("no ../shared folder with outside data")
    return folder


@pytest.fixture
def stored(shared, tmp_path, monkeypatch):
    """A writable copy of what the release stored, as the working directory."""
    copy = shutil.copytree(shared / "released/10fd55a", tmp_path / "stored")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o755)
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real pretrained model."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    for local_only in (True, False):
        try:
            folder = snapshot_download(SMOLLM, allow_patterns=patterns, local_files_only=local_only)
        except Exception:  # The hub's client has many ways to say that it is offline.
            continue
        if (Path(folder) / "model.safetensors").exists():
            return Path(folder)
    pytest.skip(f"cannot download {SMOLLM}")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """`tiny_folder(family="qwen3", **config_changes)` gives a folder with a small random model.

    A change to None leaves that key out. Folders are shared between tests: do not write to them.
    """

    @functools.cache
    def write(text):
        config = json.loads(text)
        folder = tmp_path_factory.mktemp(config["model_type"])
        (folder / "config.json").write_text(text)
        save_file(_random_weights(config), folder / "model.safetensors", {"format": "pt"})
        return folder

    def make(family="qwen3", **changes):
        config = {"model_type": family, **TINY, **(EXPERTS if "moe" in family else {}), **changes}
        return write(json.dumps({key: value for key, value in config.items() if value is not None}))

    return make


@pytest.fixture(scope="session")
def tiny_chat(tiny_folder, tmp_path_factory):
    """The folder of a small random model with a chat template, and one token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
        "{% if add_generation_prompt %}bot:{{ 'hm' if enable_thinking }}{% endif %}"
    )
    folder = tmp_path_factory.mktemp("chat")
    shutil.copytree(tiny_folder(vocab_size=len(names)), folder, dirs_exist_ok=True)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def tiny_run(tiny_chat, tmp_path):
    """Settings for a short run in `tmp_path / "run"` that rewards small letters."""
    rows = [json.dumps({"prompt": f"{i}+{i}=", "label": f"= {2 * i}"}) for i in range(12)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows) + "\n")
    (tmp_path / "reward.py").write_text(
        "def letters(prompts, completions, labels):\n"
        "    return [sum('a' <= c <= 'z' for c in text) / 4 for text in completions]\n"
        "def too_few(prompts, completions, labels):\n"
        "    return [0]\n"
    )
    return [
        f"out={tmp_path}/run",
        f"model.path={tiny_chat}",
        f"data.path={tmp_path}/prompts.jsonl",
        f"reward={tmp_path}/reward.py:letters",
        *("device=cpu", "steps=2", "optim.lr=3e-3", "log.tensorboard=false"),
        *("rollout.prompts=4", "rollout.n=4", "rollout.max_new_tokens=4"),
    ]


@pytest.fixture
def cli(capsys, monkeypatch):
    """`cli(*arguments)` runs the command in this process: exit status, stdout and stderr."""
    from minite.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["minite", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return (ending.value.code or 0, *capsys.readouterr())

    return run


def _random_weights(config):
    generator = torch.Generator().manual_seed(0)
    family, hidden = config["model_type"], config["hidden_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    weights = {}

    def add(name, *shape, mean=0.0, bias=False):
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        weights[name] = (mean + spread * torch.randn(shape, generator=generator)).bfloat16()
        if bias:
            add(name.replace("weight", "bias"), shape[0])

    gemma = family == "gemma3_text"
    gain = 0.0 if gemma else 1.0
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] * gemma)]
    add("model.embed_tokens.weight", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        biased = config.get("attention_bias", False)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            path = f"{layer}.self_attn.{name}"
            add(f"{path}_proj.weight", rows, hidden, bias=biased or family == "qwen2")
            if family.startswith(("qwen3", "gemma3")) and name != "v":
                add(f"{path}_norm.weight", head_dim, mean=gain)
        add(f"{layer}.self_attn.o_proj.weight", hidden, queries, bias=biased)
        wide, biased = config["intermediate_size"], config.get("mlp_bias", False)
        mlps = [f"{layer}.mlp"]
        if (
            "num_experts" in config
            and index not in config.get("mlp_only_layers", [])
            and (index + 1) % config.get("decoder_sparse_step", 1) == 0
        ):
            add(f"{layer}.mlp.gate.weight", config["num_experts"], hidden)
            mlps = [f"{layer}.mlp.experts.{e}" for e in range(config["num_experts"])]
            wide = config["moe_intermediate_size"]
        for mlp in mlps:
            add(f"{mlp}.gate_proj.weight", wide, hidden, bias=biased)
            add(f"{mlp}.up_proj.weight", wide, hidden, bias=biased)
            add(f"{mlp}.down_proj.weight", hidden, wide, bias=biased)
        for norm in norms:
            add(f"{layer}.{norm}_layernorm.weight", hidden, mean=gain)
    add("model.norm.weight", hidden, mean=gain)
    if not config.get("tie_word_embeddings"):
        add("lm_head.weight", config["vocab_size"], hidden)
    return weights
