"""The format of checkpoints: what it holds, what it notices, and what it never runs."""

import os
import pickle
import random
import shutil

import pytest
import torch

import minite
from minite.data.prompts import load_tokenizer
from minite.distributed.ranks import Ranks
from minite.runs import checkpoints
from minite.runs.checkpoints import Saved, save_checkpoint
from minite.runs.model_state import load_model_state, save_model_state
from minite.support.errors import InputError

ALONE = Ranks(torch.device("cpu"))


def save_steps(folder, *steps):
    for step in steps:
        tensors = {"weight/w": torch.randn(40, 8), "moment": torch.randn(40, 8)}
        save_checkpoint(
            folder / f"step-{step:06d}",
            tensors,
            {"step": step},
            ALONE,
            lambda draft: (draft / "config.json").write_text("{}" * 50),
        )


def zero_the_middle(file):
    content = file.read_bytes()
    middle = len(content) // 2
    file.write_bytes(content[:middle] + bytes(40) + content[middle + 40 :])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_checkpoint_is_a_model_and_gives_back_all_its_state(
    family, tiny_folder, tiny_chat, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 300_000)
    source = shutil.copytree(tiny_chat, tmp_path / "source")
    shutil.copytree(tiny_folder(family), source, dirs_exist_ok=True)
    model, other = (minite.Model.from_pretrained(source) for _ in range(2))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 100)
    model.rounding = {"model.layers.1.self_attn.q_proj.weight": torch.rand(128, 144).bfloat16()}
    values = {"phase": "warm", "losses": [0.1, 1e-30], "scales": {"b": 1, "a": None}}
    tokenizer, extra = load_tokenizer(tiny_chat), {"count": torch.tensor(7)}
    save_model_state(tmp_path / "saved", model, extra, values, ALONE)

    saved, count = Saved(tmp_path / "saved"), torch.tensor(0)
    saved.verify()
    load_model_state(saved, other, {"count": count}, ALONE)
    assert saved.values == values and count == 7
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    loaded = minite.Model.from_pretrained(saved.path)
    for restored in (other, loaded):
        torch.testing.assert_close(dict(restored.rounding), dict(model.rounding), rtol=0, atol=0)
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    assert load_tokenizer(saved.path).chat_template == tokenizer.chat_template


@pytest.mark.parametrize("harm", [zero_the_middle, os.remove, lambda file: os.truncate(file, 20)])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "tensors-00000.safetensors", "config.json", "state.json"]
)
def test_damage_names_the_file_and_the_last_whole_checkpoint(name, harm, tmp_path):
    save_steps(tmp_path, 1, 2, 3, 4)
    for step in (3, 4):
        harm(tmp_path / f"step-00000{step}" / name)
    with pytest.raises(InputError, match=f"step-000004/{name}.*step-000002 is whole"):
        Saved(tmp_path / "step-000004").verify()


def test_transformers_loads_a_checkpoint_of_several_files(tiny_chat, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 300_000)
    model = minite.Model.from_pretrained(tiny_chat)
    save_model_state(tmp_path / "saved", model, {"moment": torch.ones(2)}, {}, ALONE)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype="auto")
    torch.testing.assert_close(theirs.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_changed_value_is_damage(tmp_path):
    save_steps(tmp_path, 1)
    state = tmp_path / "step-000001/state.json"
    state.write_text(state.read_text().replace('"step": 1', '"step": 7'))
    with pytest.raises(InputError, match=r"state\.json does not match.*no earlier whole"):
        Saved(state.parent)


def test_the_released_format_of_ranks_reads_as_torch_reads_it(stored):
    import torch.distributed.checkpoint as dcp

    saved = Saved(stored / "two-ranks/checkpoints/step-000002")
    ours = {name: saved.read(name) for name in saved.names}
    theirs = {name: torch.empty_like(tensor) for name, tensor in ours.items()}
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.load(theirs, checkpoint_id=saved.path, no_dist=True)
    assert set(ours) == set(Saved(stored / "one-process/checkpoints/step-000002").names)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_pickle_in_a_checkpoint_is_never_run(stored, cli):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(stored / "ran"),)

    (stored / "two-ranks/checkpoints/step-000002/.metadata").write_bytes(
        pickle.dumps(MakesFolder())
    )
    status, _, errors = cli("train", "run.yaml", "out=two-ranks", "steps=3")
    assert status == 2 and ".metadata" in errors and "posix.mkdir" in errors
    assert not (stored / "ran").exists()


def test_damage_to_the_released_format_of_ranks_is_an_input_error(stored):
    folder, draw = stored / "two-ranks/checkpoints/step-000002", random.Random(0)
    shutil.copy(folder / ".metadata", stored / "index")

    def read_all():
        saved = Saved(folder)
        return [saved.read(name) for name in saved.names]

    for _ in range(20):
        index = (stored / "index").read_bytes()
        (folder / ".metadata").write_bytes(index[: draw.randrange(len(index))])
        with pytest.raises(InputError, match=r"\.metadata"):
            read_all()
    shutil.copy(stored / "index", folder / ".metadata")
    with (folder / "__1_0.distcp").open("r+b") as file:
        file.seek(2000)
        file.write(bytes(1000))
    with pytest.raises(InputError, match=r"__1_0\.distcp.*CRC"):
        read_all()
