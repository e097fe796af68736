"""Fixtures for all tests. Those that take `device` run on the CPU, and on a GPU if there is one."""

import functools
import json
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
        config = {"model_type": family, **TINY, **changes}
        return write(json.dumps({key: value for key, value in config.items() if value is not None}))

    return make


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

    add("model.embed_tokens.weight", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        biased = config.get("attention_bias", False)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            path = f"{layer}.self_attn.{name}"
            add(f"{path}_proj.weight", rows, hidden, bias=biased or family == "qwen2")
            if family == "qwen3" and name != "v":
                add(f"{path}_norm.weight", head_dim, mean=1.0)
        add(f"{layer}.self_attn.o_proj.weight", hidden, queries, bias=biased)
        wide, biased = config["intermediate_size"], config.get("mlp_bias", False)
        add(f"{layer}.mlp.gate_proj.weight", wide, hidden, bias=biased)
        add(f"{layer}.mlp.up_proj.weight", wide, hidden, bias=biased)
        add(f"{layer}.mlp.down_proj.weight", hidden, wide, bias=biased)
        add(f"{layer}.input_layernorm.weight", hidden, mean=1.0)
        add(f"{layer}.post_attention_layernorm.weight", hidden, mean=1.0)
    add("model.norm.weight", hidden, mean=1.0)
    if not config.get("tie_word_embeddings"):
        add("lm_head.weight", config["vocab_size"], hidden)
    return weights
