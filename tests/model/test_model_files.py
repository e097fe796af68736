"""Reading and writing model folders, and what a bad one says."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import minite

BATCH = [[5, 6, 7]], [list(range(20, 60))]
DOWN = "model.layers.1.mlp.down_proj.weight"


def scores(folder):
    return minite.Model.from_pretrained(folder).log_probs(*BATCH)[0]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """An untied model that a test may damage."""
    return shutil.copytree(tiny_folder(tie_word_embeddings=False), tmp_path / "model")


@pytest.mark.parametrize("shard", ["5GB", 200_000])
@pytest.mark.parametrize("tied", [True, False])
def test_a_trained_model_survives_saving(tiny_folder, tmp_path, tied, shard):
    model = minite.Model.from_pretrained(tiny_folder(tie_word_embeddings=tied))
    model.log_probs(*BATCH)[0].sum().backward()
    torch.optim.AdamW(model.parameters(), 1e-3).step()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path, max_shard_size=shard)

    assert (tmp_path / "model.safetensors.index.json").exists() == (shard != "5GB")
    assert torch.equal(scores(tmp_path), model.log_probs(*BATCH)[0])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert theirs.config.tie_word_embeddings == tied
    assert theirs.state_dict().keys() == model.state_dict().keys()
    for name, value in theirs.state_dict().items():
        assert torch.equal(value, model.state_dict()[name].bfloat16()), name


@pytest.mark.parametrize("scaling", [{}, {"factor": 4.0}])
def test_every_spelling_of_rope_settings_gives_one_model(tiny_folder, tmp_path, scaling):
    kind = "linear" if scaling else "default"
    spellings = [
        {"rope_theta": 1e6, "rope_scaling": {"type": kind, **scaling}},
        {"rope_theta": 1e6, "rope_scaling": {"rope_type": kind, **scaling}},
        {"rope_theta": None, "rope_parameters": {"rope_theta": 1e6, "type": kind, **scaling}},
        {"rope_theta": None, "rope_parameters": {"rope_theta": 1e6, "rope_type": kind, **scaling}},
    ]
    expected = scores(tiny_folder(**spellings[0]))
    assert not torch.equal(expected, scores(tiny_folder()))
    for spelling in spellings:
        minite.Model.from_pretrained(tiny_folder(**spelling)).save_pretrained(tmp_path)
        assert torch.equal(scores(tiny_folder(**spelling)), expected)
        assert torch.equal(scores(tmp_path), expected)


def test_the_lowest_rope_frequency():
    table = minite.ModelConfig.named("qwen3-4b").rope.table(2, 128, "cpu")
    assert table[1, -1].item() == pytest.approx(1.24e-6, rel=0.01)


def test_a_model_without_masters_scores_alike(tiny_folder, device, tmp_path):
    lean = minite.Model.from_pretrained(tiny_folder(), device=device, masters=False)
    full = minite.Model.from_pretrained(tiny_folder(), device=device)
    assert torch.equal(lean.log_probs(*BATCH)[0], full.log_probs(*BATCH)[0])
    assert lean.memory()["master_bytes"] == lean.memory()["learner_copy_bytes"] == 0
    with pytest.raises(ValueError, match="masters=True"):
        lean.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("lm_head.weight", None, "no tensor lm_head.weight"),
        (DOWN, None, f"no tensor {DOWN}"),
        (DOWN, torch.zeros(128, 256), rf"{DOWN} has shape \[128, 256\].*\[128, 272\]"),
        (DOWN, torch.zeros(128, 272, dtype=torch.uint8), f"{DOWN} is U8"),
        ("model.layers.2.mlp.up_proj.weight", torch.zeros(1), "layers.2.mlp.up_proj.*not use"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, tensor, message):
    weights = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({k: v.clone() for k, v in weights.items() if v is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(minite.InputError, match=message):
        minite.Model.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*not supported"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a positive integer"),
        ({"num_key_value_heads": 3}, "multiple of its num_key_value_heads"),
        ({"intermediate_size": 40}, "down_proj.*multiple of 16, got 40"),
        ({"hidden_act": "gelu"}, "must be silu"),
        ({"layer_types": ["sliding_attention"] * 2}, "use_sliding_window is off"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"tie_word_embeddings": True}, "set tie_word_embeddings to false"),
    ],
)
def test_a_bad_config_is_named(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        minite.Model.from_pretrained(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(folder, file):
    content = (folder / file).read_bytes()
    (folder / file).write_bytes(content[: len(content) // 2])
    with pytest.raises(minite.InputError, match=file):
        minite.Model.from_pretrained(folder)
    (folder / file).unlink()
    with pytest.raises(minite.InputError, match=file):
        minite.Model.from_pretrained(folder)
