"""On-policy distillation in `minite train`."""

import json
import shutil

import pytest

from minite.runs.folder import RunFolder


@pytest.fixture
def teacher(tiny_chat, tiny_folder, tmp_path):
    """`teacher(**config_changes)` is another model with the student's tokenizer."""

    def make(**changes):
        size = json.loads((tiny_chat / "config.json").read_text())["vocab_size"]
        folder = shutil.copytree(tiny_chat, tmp_path / "teacher")
        weights = tiny_folder(**{"vocab_size": size} | changes)
        return shutil.copytree(weights, folder, dirs_exist_ok=True)

    return make


def test_a_larger_teacher_draws_the_student_to_it_without_labels(teacher, tiny_run, cli, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n')
    settings = [f"teacher.path={teacher(num_hidden_layers=3, vocab_size=320)}", "reward=none"]
    sizes = ["steps=21", "rollout.n=16", "rollout.max_new_tokens=1", "optim.lr=3e-4"]
    status, _, console = cli("train", *tiny_run, *settings, *sizes)
    assert status == 0 and "equal rewards" not in console, console
    metrics = list(RunFolder(tmp_path / "run").read("metrics"))
    divergence = [line["teacher_kl"] for line in metrics]
    assert sum(divergence[-3:]) < 0.7 * sum(divergence[:3])
    assert all(line["gap_max_abs"] == 0 for line in metrics)


def test_a_teacher_with_other_ids_is_refused(teacher, tiny_run, cli):
    file = teacher() / "tokenizer.json"
    content = json.loads(file.read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(content))
    status, _, error = cli("train", *tiny_run, f"teacher.path={file.parent}")
    assert status == 2 and "another vocabulary" in error and "'a'" in error


def test_a_teacher_with_a_smaller_head_is_refused(teacher, tiny_run, cli):
    status, _, error = cli("train", *tiny_run, f"teacher.path={teacher(vocab_size=256)}")
    assert status == 2 and "its head has 256 ids" in error


def test_no_reward_needs_a_teacher(tiny_run, cli):
    status, _, error = cli("train", *tiny_run, "reward=none")
    assert status == 2 and "teacher.path" in error
