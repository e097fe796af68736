"""What the collector makes of the reward's scores."""

import json
import math
import time
from statistics import fmean

import pytest

from minite.data.examples import DataOptions, Example
from minite.data.prompts import Prompts, load_tokenizer
from minite.engine.engine import Engine
from minite.rewards import Reward
from minite.rewards.answers import read_answer
from minite.rollout.stops import Stops
from minite.training.learner import Learner


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def train(cli, tiny_run, tmp_path):
    def train(source, *settings):
        (tmp_path / "own.py").write_text(source)
        return cli("train", *tiny_run, f"reward={tmp_path}/own.py:f", *settings)

    return train


def test_an_unscored_answer_is_left_out_of_mean_spread_and_loss(train, tmp_path, monkeypatch):
    seen, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda s, r, *a: seen.append(r) or update(s, r, *a))
    source = """
def f(completions, trainer_state, **kwargs):
    groups = [1, None, 1, 1] + [0, None, None, 4] + [None] * 4 + [None, 3, None, None]
    return [None] * 16 if trainer_state.global_step else groups[: len(completions)]
"""
    assert train(source)[0] == 0
    half = math.sqrt(0.5)
    assert [r.advantage for r in seen[0]] == pytest.approx([0, 0, 0, -half, half, 0], abs=1e-6)
    first, second = lines(tmp_path / "run/metrics.jsonl")
    assert (first["reward"], first["reward_unscored"], first["groups"]) == (10 / 6, 10, 3)
    assert (second["reward"], second["reward_unscored"], second["grad_norm"]) == (None, 16, 0)


@pytest.mark.parametrize("episodes", [False, True])
def test_groups_are_scored_while_others_are_sampled(train, tmp_path, monkeypatch, episodes):
    """The sampler is held back until a reward has run, and the run is that without overlap."""
    calls = tmp_path / "calls"
    source = f"""
class Game:
    def reset(self, **row): pass
    def respond(self, messages): return None
def f(completions):
    if len(set(completions)) > 1:  # Not the trial at the start.
        print(len(completions), file=open({str(calls)!r}, "a"))
    return [sorted(completions).index(text) * len(text) for text in completions]
"""
    settings = ["reward_workers=2", "rollout.max_batch=4", "log.samples=16", "steps=1"]
    settings += [f"rollout.environment={tmp_path}/own.py:Game"] * episodes
    step, begin, overlapped = Engine.step, Reward.begin, []

    def begin_and_wait(reward, groups):
        begin(reward, groups)
        deadline = time.monotonic() + 60
        while groups and not calls.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(Engine, "step", lambda own: overlapped.append(calls.exists()) or step(own))
    monkeypatch.setattr(Reward, "begin", begin_and_wait)
    assert train(source, *settings)[0] == 0
    assert any(overlapped) and calls.read_text().split() == ["4"] * 4
    monkeypatch.setattr(Reward, "begin", lambda *_: None)
    assert train(source, *settings, f"out={tmp_path}/after")[0] == 0
    for name in ("samples.jsonl", "model/model.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "after" / name).read_bytes()


def test_validation_gives_pass_at_n_and_saves_its_answers(train, tmp_path):
    source = "def f(completions): return [{'score': -1, 'acc': c < 'A'} for c in completions]"
    options = f"eval.path={tmp_path}/prompts.jsonl", "eval.n=3", "eval.temperature=1", "steps=1"
    assert train(source, *options)[0] == 0
    figures = lines(tmp_path / "run/eval.jsonl")[0]
    saved = [line for line in lines(tmp_path / "run/eval_answers.jsonl") if line["step"] == 0]
    right = [line["answer"] < "A" for line in saved]
    assert len(saved) == 36 and saved[3]["prompt"] == "1+1=" and saved[3]["reward"] == -1
    assert figures["pass_at_n"] == fmean(any(right[i : i + 3]) for i in range(0, 36, 3))
    assert 0 < figures["reward_acc"] == fmean(right) < figures["pass_at_n"]


def test_a_list_of_rewards_is_logged_by_name(train, tmp_path):
    rewards = f"reward=[exact, {tmp_path}/own.py:f]", "reward_weights=[3, 0.5]", "steps=1"
    assert train("def f(completions): return [4] * len(completions)", *rewards)[0] == 0
    (line,) = lines(tmp_path / "run/metrics.jsonl")
    assert (line["reward"], line["reward_exact"], line["reward_f"]) == (2, 0, 4)


def test_a_judge_that_stays_down_stops_the_run_with_a_checkpoint(train, tmp_path):
    source = """
def f(completions, trainer_state, **kwargs):
    if trainer_state.global_step:
        raise ConnectionError("down")
    return list(map(len, completions))
"""
    status, _, error = train(source, "reward_retries=1")
    assert status == 2 and "ConnectionError: down" in error and "last of 2 tries" in error
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_special_stop_tokens_and_tags_reach_the_reward(tiny_chat):
    tokenizer = load_tokenizer(tiny_chat)
    tokenizer.add_tokens(["<think>", "<stop>", "<other>"], special_tokens=True)
    example = Example("a", "", "line 1")
    prompts = Prompts([example], tokenizer, DataOptions(), 100, 1)
    stops = Stops(prompts, ["<stop>", "</s>"]).own

    def read(text, prompt="a"):
        return read_answer(prompts, example, *map(tokenizer.encode, (prompt, text)), False, stops)

    assert read("<think>a<other> b<stop>").text == "<think>a b<stop>"
    assert read("b</s>").text == "b" and not read("b</s>").starts_in_thought
    assert read("b</s>", prompt="a<think>\n").starts_in_thought
