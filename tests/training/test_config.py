from dataclasses import FrozenInstanceError, asdict, replace
from pathlib import Path

import pytest
import yaml

from minite.quant.recipe import Recipe
from minite.support.errors import InputError, likely_typo
from minite.support.options import describe
from minite.training.config import ModelOptions, RolloutOptions, TrainConfig

CLEAN = """\
model:
  path: café
data:
  path: d.jsonl
  label_key: no
steps: 1000
optim:
  lr: 0.000001
  offload: true
loss:
  correction: none
"""
PATHS = ["model=m", "data=d"]


def load(tmp_path, content, *overrides):
    file = tmp_path / "run.yaml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return TrainConfig.load(file, overrides)


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "tabs": CLEAN.replace("  ", "\t").replace("steps: ", "steps:\t"),
    "exponent": CLEAN.replace("0.000001", "1e-6").replace("1000", "1e3"),
    "quoted": CLEAN.replace("1000", '"1000"').replace("true", "'True'"),
    "case": CLEAN.replace("steps", "Steps").replace("label_key", "Label-Key"),
    "dotted": CLEAN.replace("model:\n  path", "model.path").replace("none", "null"),
    "merge": CLEAN.replace("  lr: 0.000001", "  <<: {lr: 1e-6, offload: false}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_read_alike(form, tmp_path):
    config = load(tmp_path, FORMS[form])
    assert config == load(tmp_path, CLEAN)
    assert (config.optim.lr, config.steps, config.data.label_key) == (1e-6, 1000, "no")


def test_overrides_win_and_text_stays_as_typed(tmp_path):
    config = load(
        tmp_path,
        CLEAN,
        "optim.lr=3e-5",
        "data.prompt_template={Body}: {Question} # a=b",
        "data.chat_template_args.enable_thinking=false",
        "rollout.stop_tokens=[7, '8', </a>]",
        "recipe=w4a8",
        "recipe.kv_cache=fp8",
        "out=007",
    )
    assert (config.optim.lr, config.optim.offload, config.out) == (3e-5, True, "007")
    assert config.data.prompt_template == "{Body}: {Question} # a=b"
    assert config.data.chat_template_args == {"enable_thinking": False}
    assert config.rollout.stop_tokens == [7, "8", "</a>"]
    assert Recipe.resolve(config.recipe) == Recipe.named("w4a8").replace(kv_cache="fp8")


def test_shown_settings_read_back(tmp_path):
    config = load(tmp_path, CLEAN, "recipe.keep_bf16=[a, b]", "rollout.stop_tokens=['8']")
    assert load(tmp_path, yaml.safe_dump(asdict(config))) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'"),
        ("max_new_tokens=9", "Did you mean 'rollout.max_new_tokens'"),
        ("steps=many", "steps must be a whole number, got 'many'"),
        ("steps=2.5", "whole number"),
        ("optim.lr=0,5", "must be a number"),
        ("optim.lr=nan", "must be a number"),
        ("rollout.n=1", "rollout.n must be at least 2"),
        ("rollout.n=1e9", "rollout.n must be at most 65,536"),
        ("eval.n=1e9", "eval.n must be at most 65,536"),
        ("rollout.prompts=1e9", "rollout.prompts must be at most 524,288"),
        ("rollout.prompts=200000", "prompts times rollout.n must be at most 1,048,576"),
        ("steps=1.000", "whole number"),
        ("out=~no-such-user/a", "names no user's home folder"),
        ("steps=yes", "whole number"),
        ("optim.offload=2", "true or false"),
        ("rollout.top_p=2", "at most 1"),
        ("loss.correction=triag", "Did you mean 'triage'"),
        ("optim=adam", "is a section"),
        ("model.path=", "model.path is not set"),
        ("steps", "expected key=value"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(InputError, match=message):
        TrainConfig.load(None, [*PATHS, override])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("loss.entropy_wieght_x", "loss.entropy_weight"),
        ("loss.entropy_wieght", "loss.entropy_weight"),
        ("loss.length_weight", None),
        ("rollout.min_p", None),
        ("rollout.min_new_tokens", None),
        ("optim.momentum", None),
        ("lora.r", None),
        ("data.batch", None),
        ("log.name", None),
        ("rollout.stop", "rollout.stop_tokens"),
        ("loss.repair_wieght", "loss.repair_weight"),
        ("rolout.n", "rollout.n"),
        ("rollout.temp", "rollout.temperature"),
        ("rollout.topp", "rollout.top_p"),
        ("optim.rl", "optim.lr"),
        ("step", "steps"),
        ("lr", "optim.lr"),
    ],
)
def test_only_a_likely_typo_gets_a_suggestion(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean '{meant}'" if meant else "Choose from"):
        TrainConfig.load(None, [*PATHS, f"{typed}=1"])


def test_a_shared_word_makes_no_typo():
    assert likely_typo("loss.entropy_weight", ["loss.repair_weight", "kl_weight"]) is None


@pytest.mark.parametrize("word", ["recipe.base=0x_", "recipe=~x/a.yaml", "recipe=bf16,rule=\udc80"])
def test_odd_recipes_get_a_message(word):
    with pytest.raises(InputError):
        TrainConfig.load(None, [*PATHS, word]).recipes()


def test_programs_build_options_as_frozen_dataclasses():
    rollout = replace(RolloutOptions(4, 2), top_k=3)
    assert [asdict(rollout)[name] for name in ("prompts", "n", "top_k")] == [4, 2, 3]
    assert ModelOptions(Path("m")).path == "m"
    with pytest.raises(FrozenInstanceError):
        rollout.n = 3
    with pytest.raises(InputError, match=r"rollout\.n must be at least 2, got 1"):
        RolloutOptions(4, 1)
    with pytest.raises(TypeError):
        RolloutOptions(m=1)


def test_every_setting_has_a_line_for_the_reference():
    rows = {key: (default, line) for key, default, line in describe(TrainConfig)}
    assert rows["rollout.n"] == (8, "Answers to each prompt")
    assert [key for key, (_, line) in rows.items() if not line or "\n" in line] == []


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2: 'steps' is given twice"),
        ("steps: [1\nseed: 2\n", "line 2: not valid YAML"),
        ('out: "\\UFFFFFFFF"', "not valid YAML"),
        ("- a\n- b\n", "key: value"),
        ("a: &a [*a]\n", "nested more than 32"),
        ("[" * 2000, "nested more than 32"),
        (ALIASES, "aliases included"),
    ],
    ids=range(7),
)
def test_bad_files_are_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, *PATHS)
