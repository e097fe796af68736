"""Saved models load wherever their source did, and no export is one that engines misread."""

import json
import shutil

import pytest
import torch
from exports import LAYOUTS, static_scales, tensors_in

import minite
from minite.checkpoint import experts

MIXED = [
    "nvfp4,keep_bf16=down_proj",
    "nvfp4,down_proj:activations=fp8",
    "w4a16,keep_bf16=layers.1.mlp.experts.gate_up_proj",
]


@pytest.fixture
def source(tiny_chat, tmp_path):
    """A model whose side files transformers would write otherwise."""
    folder = shutil.copytree(tiny_chat, tmp_path / "source")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7}, indent=2) + "\n")
    config = json.loads((folder / "config.json").read_text()) | {"torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def side_files(folder):
    own = ("config.json", "model.safetensors")
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in own)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_saving_keeps_the_side_files_even_once_the_source_is_gone(source, tmp_path):
    wanted, model = side_files(source), minite.Model.from_pretrained(source)
    minite.export(source, tmp_path / "of-files")
    shutil.rmtree(source)
    model.with_recipe("bf16").save_pretrained(tmp_path / "saved")
    minite.export(model, tmp_path / "of-model")
    assert side_files(tmp_path / "saved") == wanted
    assert side_files(tmp_path / "of-model").items() >= wanted.items()
    assert side_files(tmp_path / "of-files").items() >= wanted.items()
    assert json.loads((tmp_path / "saved/config.json").read_text())["torch_dtype"] == "bfloat16"


def test_a_run_keeps_the_side_files(source, tiny_run, cli, tmp_path):
    assert cli("train", *tiny_run, f"model.path={source}", "steps=1")[0] == 0
    assert side_files(tmp_path / "run/model") == side_files(source)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert side_files(checkpoint).items() >= side_files(source).items()


def test_a_tokenizer_that_the_user_saved_stays(source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.json").write_text("changed")
    minite.Model.from_pretrained(source).save_pretrained(tmp_path / "out")
    assert side_files(tmp_path / "out").keys() == {"tokenizer.json", "generation_config.json"}
    assert (tmp_path / "out/tokenizer.json").read_text() == "changed"


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_model_is_exported_as_it_is_now(tiny_folder, device, family, tmp_path):
    recipe, batch = "nvfp4,rule=max,activation_outer=static", ([[5, 6]], [[7, 8]])
    model = minite.Model.from_pretrained(tiny_folder(family), recipe, device)
    with torch.no_grad():
        for master in model.parameters():
            master.mul_(1.1)
    model.calibrate([[*range(3, 60)]])
    assert minite.export(model, tmp_path / "out")["layers"]["w4a16"] == 0
    loaded = minite.Model.from_pretrained(tmp_path / "out", device=device)
    assert torch.equal(loaded.log_probs(*batch)[0], model.log_probs(*batch)[0])
    assert minite.export(loaded, tmp_path / "again", "compressed-tensors")["layers"]["w4a4"]


def test_a_model_is_calibrated_for_its_export_as_its_folder_is(tiny_chat, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "1+1="}\n')
    for name, model in (("a", tiny_chat), ("b", minite.Model.from_pretrained(tiny_chat))):
        assert minite.export(model, tmp_path / name, data=tmp_path / "prompts.jsonl")["layers"][
            "w4a4"
        ]
    assert (tmp_path / "a/minite.json").read_text() == (tmp_path / "b/minite.json").read_text()


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(minite.InputError, match="masters=True"):
        minite.export(minite.Model.from_config("tiny", masters=False), tmp_path / "out")
    with pytest.raises(minite.InputError, match="got Linear"):
        minite.export(torch.nn.Linear(1, 1), tmp_path / "out")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", MIXED)
def test_mixed_experts_are_refused_and_fail_verify(
    tiny_folder, recipe, layout, tmp_path, monkeypatch
):
    folder, out = tiny_folder("qwen3_moe"), tmp_path / "out"
    scales, refusal = static_scales(folder), r"mlp\.experts has .* one scheme\. Give"
    with pytest.raises(minite.InputError, match=refusal):
        minite.export(folder, out, layout, recipe, input_amax=scales)
    with pytest.raises(minite.InputError, match=refusal):
        minite.packed_weights(minite.Model.from_pretrained(folder), layout, recipe, scales)
    assert not out.exists()

    with monkeypatch.context() as unchecked:
        unchecked.setattr(experts, "refuse", lambda _: None)
        minite.export(folder, out, layout, recipe, input_amax=scales)
    assert minite.verify(out, folder).faults[-1].tensor == "model.layers.1.mlp.experts"
    with pytest.raises(minite.InputError, match=refusal):
        minite.export(out, tmp_path / "converted", layout)
    minite.export(out, tmp_path / "decoded", "bf16")


def test_experts_that_are_stored_alike_are_exported(tiny_folder, tmp_path):
    """Without input scales, FP8 and NVFP4 activations both become W4A16."""
    folder = tiny_folder("qwen3_moe")
    minite.export(folder, tmp_path / "out", recipe="nvfp4,down_proj:activations=fp8")
    assert not any("input_scale" in name for name in tensors_in(tmp_path / "out"))
    assert not minite.verify(tmp_path / "out", folder).faults


def test_training_warns_of_mixed_experts(source, tiny_folder, tiny_run, cli):
    vocabulary = json.loads((source / "config.json").read_text())["vocab_size"]
    shutil.copytree(tiny_folder("qwen3_moe", vocab_size=vocabulary), source, dirs_exist_ok=True)
    status, _, errors = cli(
        "train", *tiny_run, f"model.path={source}", "steps=1", f"recipe={MIXED[0]}"
    )
    assert status == 0 and "warning: `minite export` will refuse" in errors


def test_no_key_is_one_that_older_readers_reject(tiny_folder, tmp_path):
    folder = tiny_folder()
    minite.export(folder, tmp_path / "out", "compressed-tensors", input_amax=static_scales(folder))
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    known = {"num_bits", "type", "symmetric", "group_size", "strategy", "dynamic"}  # to 0.12
    (group,) = config["config_groups"].values()
    assert group["weights"].keys() == group["input_activations"].keys() == known
