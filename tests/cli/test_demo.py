"""The demo's task and command. `make demo` itself is too slow for a test."""

import json
import subprocess
import sys

from minite.demo import HELD_OUT, arithmetic_problems, ends_on_the_result


def test_problems_are_right_and_distinct():
    problems = arithmetic_problems()
    seen = set()
    for problem in problems:
        first, sign, second = problem["prompt"].removesuffix("?").split()[2:]
        assert int(first) + int(sign + second) == int(problem["label"])
        seen.add((sign, frozenset([first, second])))
    assert len(seen) == len(problems) > 3 * HELD_OUT


def test_only_the_last_number_counts():
    answers = ["38 + 6 = 44", "It is 44.", "38 + 6", "44 or 45", "-44", "44.5", "144", ""]
    assert ends_on_the_result([""] * 8, answers, ["44"] * 8) == [1, 1, 0, 0, 0, 0, 0, 0]


def test_the_command_prints_accuracy_and_keeps_other_files(cli, tiny_chat, tmp_path):
    settings = [f"model={tiny_chat}", f"out={tmp_path}", "steps=1", "eval.limit=4", "rollout.n=2"]
    status, output, _ = cli("demo", *settings)
    assert status == 0 and "before: " in output and "gap in 1 steps: 0\n" in output
    train, held_out = ((tmp_path / f"{n}.jsonl").read_text() for n in ("train", "held_out"))
    assert not set(train.splitlines()) & set(held_out.splitlines())
    mine = json.dumps({"prompt": "mine"})
    (tmp_path / "train.jsonl").write_text(mine)
    assert cli("demo", *settings)[0] == 2 and (tmp_path / "train.jsonl").read_text() == mine


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "minite", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "demo" in done.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy"}
