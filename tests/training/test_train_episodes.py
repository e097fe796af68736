"""Episodes through the real engine, the learner and the commands."""

import json

import pytest
import torch

import minite
from minite.evaluation.prompting import open_environment
from minite.objective import LossOptions
from minite.optim import OptimOptions
from minite.rollout.batches import Rollout
from minite.support.errors import InputError
from minite.training.learner import Learner

GAME = """
import random, time

class Game:
    def reset(self, label="", **row):
        self.said = ""
        return f"({label})"

    def respond(self, messages):
        time.sleep(random.random() / 100)  # So that the order in the engine differs between runs.
        self.said += messages[-1]["content"]
        return f"<b>{len(self.said)}</s>"

    def get_reward(self):
        return sum("a" <= c <= "z" for c in self.said)
"""


LOSSES = [
    {"entropy_weight": 0.1, "reduction": "response"},
    {"correction": "triage", "gate_segment": 4, "repair_segment": 4},
    {"correction": "masked_is", "weight_level": "sequence"},
    {"correction": "tis", "ratio": "gspo"},
    {"correction": "icepop", "ratio": "cispo", "reduction": "fixed", "fixed_length": 9},
]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def game(tiny_run, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    return [
        *(setting for setting in tiny_run if not setting.startswith("reward=")),
        f"rollout.environment={tmp_path}/game.py:Game",
        *("rollout.max_turns=3", "rollout.max_turn_tokens=4", "rollout.max_new_tokens=80"),
    ]


def test_a_run_has_no_gap_resumes_exactly_and_is_evaluated_and_reported(cli, game, tmp_path):
    run, data = tmp_path / "run", tmp_path / "prompts.jsonl"
    game += [f"eval.path={data}", "rollout.dynamic_sampling=true", "kl_weight=0.1"]
    assert cli("train", *game, f"out={tmp_path}/whole")[0] == 0
    assert cli("train", *game, "steps=1")[0] == cli("train", *game, "rollout.max_batch=3")[0] == 0
    whole, resumed = lines(tmp_path / "whole/metrics.jsonl"), lines(run / "metrics.jsonl")
    for key in ("reward", "reward_Game", "entropy", "loss", "grad_norm"):
        assert [line[key] for line in whole] == [line[key] for line in resumed]
    for line in whole:
        assert (line["gap_max_abs"], line["turns"], line["turn_limit_share"]) == (0, 3, 1)
        assert line["length"] <= 12 and line["grad_norm"] > 0

    status, out, _ = cli("eval", "--model", run, "--data", data, "--json", "--device", "cpu")
    (scores,) = json.loads(out)["sets"]
    assert status == 0 and scores["turns"] == 3
    assert scores["reward"] == lines(run / "eval.jsonl")[-1]["reward"]
    assert len(lines(run / "eval_answers.jsonl")[0]["messages"]) == 5

    assert cli("report", run, "--out", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "turn 3" in page and "ended by turns" in page
    assert "user:&lt;b&gt;" in page and "<b>" not in page

    (tmp_path / "game.py").write_text(GAME + "# Edited.\n")
    status, _, error = cli("train", *game, "steps=3")
    assert status == 2 and "file game.py" in error


@pytest.mark.parametrize("rows", ['{"label": "x"}\n', None], ids=["no prompts", "no data"])
def test_an_environment_may_write_the_prompts(cli, game, tmp_path, rows):
    (tmp_path / "prompts.jsonl").write_text(rows or "")
    game = [setting for setting in game if rows or not setting.startswith("data.")]
    assert cli("train", *game, "steps=1")[0] == 0
    (line,) = lines(tmp_path / "run/samples.jsonl")
    assert line["samples"][0]["prompt"] == ("(x)" if rows else "()")


def test_a_run_from_the_hub_does_not_choose_code_to_import():
    run, asked = {"tools": ["math:sqrt"]}, {"environment": None, "tools": None}
    with pytest.raises(InputError, match="give --tools"):
        open_environment("someone/model", run, asked)
    assert open_environment("someone/model", run, asked | {"tools": []}) is None


def test_the_calculator_example_trains(cli, tiny_run, monkeypatch, request, tmp_path):
    monkeypatch.chdir(request.config.rootpath)
    local = "steps=1", "eval.path=null", "data.subset=null", "rollout.prompts=1"
    assert cli("train", "examples/calculator.yaml", *tiny_run, *local)[0] == 0
    (line,) = lines(tmp_path / "run/metrics.jsonl")
    assert (line["turns"], line["gap_max_abs"]) == (1, 0)


def test_a_string_of_several_tokens_ends_a_single_answer(cli, tiny_chat):
    def answer(*options):
        model = "--model", tiny_chat, "--device", "cpu", "--temperature", "1", "--json"
        return json.loads(
            cli("generate", *model, "--prompt", "a", "--max-new-tokens", 60, *options)[1]
        )

    whole = answer()["answer"]
    stop = next(whole[i : i + 2] for i in range(3, 50) if whole[i : i + 2].isascii())
    cut = answer(f"--stop-token={stop}")
    assert cut["answer"] == whole[: whole.index(stop) + 2] and not cut["truncated"]


@pytest.mark.parametrize("loss", LOSSES)
def test_given_tokens_count_in_no_loss(tiny_folder, loss):
    """Given tokens before the sampled ones are then just a longer prompt."""

    def update(given_as_prompt):
        model, other = (
            minite.Model.from_pretrained(tiny_folder(), r, "cpu") for r in ("bf16", "nvfp4")
        )
        draw = torch.Generator().manual_seed(0)
        rollouts = []
        for size, advantage in ((3, 1.0), (9, -1.0), (5, -0.5)):
            prompt, given, said = (
                torch.randint(300, [n], generator=draw).tolist() for n in (4, 11 - size, size)
            )
            sampled = other.log_probs([prompt + given], [said])[0].detach()
            mask = [False] * len(given) + [True] * size
            rollouts.append(
                Rollout(prompt + given, said, sampled, advantage)
                if given_as_prompt
                else Rollout(prompt, given + said, sampled, advantage, sampled=mask)
            )
        pulls = {"reference": other, "kl_weight": 0.1, "teacher": other}
        metrics = Learner(model, OptimOptions(), LossOptions(**loss), **pulls).update(rollouts)
        return {key: value for key, value in metrics.items() if not key.startswith("time_")}

    assert update(False) == pytest.approx(update(True), rel=1e-3, nan_ok=True)
