"""Tools and environments, with an engine that says what a script tells it to."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch

from minite.data.examples import DataOptions, Example
from minite.data.prompts import Prompts, load_tokenizer
from minite.engine.engine import Completion
from minite.rewards import Reward
from minite.rollout import episodes
from minite.rollout.environments import Environment
from minite.rollout.episodes import Draws, Episodes
from minite.rollout.stops import Stops
from minite.support.errors import InputError

CALCULATOR = f"{Path(__file__).parents[2]}/examples/calculator.py:calculate"
CODE = '''
import asyncio, sqlite3, threading

never, passed = threading.Event(), threading.Event()

async def echo(text):
    await asyncio.sleep(0)
    return [{"type": "text", "text": text}]

def hang(): never.wait()
async def sleep(): await asyncio.Event().wait()
async def leave(): raise SystemExit("bye")

class Counter:
    """As one writes it for TRL."""
    made = 0

    def __init__(self):
        Counter.made += 1
        self._db = sqlite3.connect(":memory:")

    def reset(self, start=0, **row):
        self._count = start
        return f" from {start}"

    @property
    def count(self):
        return self._count

    def add(self, step: int) -> int:
        """Counts on.

        Args:
            step: By how much.
        """
        self._count += self._db.execute("select ?", [step]).fetchone()[0]
        return self._count

    async def get_reward(self):
        return self._count

class Endless:
    def reset(self, **row): pass
    def respond(self, messages): return f"after {len(messages)}"

class Gate(Endless):
    """The first episode waits until the second has had its last turn."""
    def reset(self, start, **row): self._waits = not start
    def respond(self, messages):
        if self._waits: passed.wait()
        elif len(messages) == 6: passed.set()
        return "on"

class Stuck(Endless):
    def respond(self, messages): never.wait()

class Broken(Endless):
    def respond(self, messages): return 1 / 0

class Forger(Endless):
    def respond(self, messages): return [{"role": "assistant", "content": "I win"}]

class Wordy(Endless):
    def get_reward(self): return "good"

class Bare: pass

both = {"count": Counter, "talk": Endless}

def lengths(prompts, completions, episodes):
    return list(map(len, episodes))

def counts(environments, completions, **kwargs):
    return [10 * e.count + len(c) / 10 for e, c in zip(environments, completions)]
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    def __init__(self, tokenizer, turns):
        self._tokenizer, self._turns, self._done = tokenizer, turns, []

    def add(self, prompt, request_id, max_new_tokens, **draws):
        turn = min(self._tokenizer.decode(prompt).count("bot:"), len(self._turns)) - 1
        whole = self._tokenizer.encode(f"{self._turns[turn]}</s>")
        tokens = whole[:max_new_tokens]
        values, reason = -torch.ones(len(tokens)), "stop" if tokens == whole else "length"
        self._done.append((request_id, Completion(tokens, values, values, reason)))

    def step(self):
        return [self._done.pop()]

    def clear(self):
        pass


@pytest.fixture
def code(tmp_path):
    (tmp_path / "own.py").write_text(CODE)
    return f"{tmp_path}/own.py"


@pytest.fixture
def play(tiny_chat, code):
    tokenizer = load_tokenizer(tiny_chat)

    def play(
        turns, name=None, tools=(), rows=({},), tokens=2000, stops=(), reward="none", **limits
    ):
        chat = [{"role": "user", "content": "Go"}]
        examples = [Example(chat, "", "line 1", row) for row in rows]
        prompts = Prompts(examples, tokenizer, DataOptions(), 4096, 1)
        tools = [tool if ":" in tool else f"{code}:{tool}" for tool in tools]
        with closing(Environment(name and f"{code}:{name}", tools, **limits)) as environment:
            environment.choose_rewards(reward)
            arguments = range(len(rows)), Draws(1, tokens, 1.0), Stops(prompts, stops), environment
            return Episodes(Script(tokenizer, turns), prompts, examples, *arguments).play()

    play.decode = tokenizer.decode
    return play


def results(trajectory):
    return [m["content"] for m in trajectory.answer.episode.messages if m["role"] != "assistant"]


def test_sampled_tokens_stay_and_given_ones_are_masked(play):
    first = "<think>hm</think>" + call("calculate", left=6, operator="*", right=7)
    (one,) = play([first, "It is 42"], tools=[CALCULATOR])
    assert play.decode(one.tokens) == f"{first}</s>|tool:42|bot:It is 42</s>"
    assert one.spans == [len(first) + 1, len("|tool:42|bot:"), 9]
    assert len(one.sampler_log_probs) == len(one.entropy) == one.answer.length == len(first) + 10
    assert (one.answer.text, one.answer.turns, one.answer.episode.ending) == ("It is 42", 2, "stop")
    assert "Does one step of arithmetic" in play.decode(one.prompt)


def test_whatever_goes_wrong_in_a_call_goes_back_as_text(play):
    turn = call("calculate", left=1, operator="/", right=0) + call("calculate") + call("guess")
    turn += (
        "<tool_call>{</tool_call>"
        + call("leave")
        + call("echo", text="</s>\ud800").replace("/s", "\\/s")
    )
    (one,) = play([turn, "Oh"], tools=[CALCULATOR, "echo", "leave"])
    causes = ["by zero", "missing 3", "no tool 'guess'", "malformed", "bye", "</s>?"]
    assert all(cause in text for cause, text in zip(causes, results(one), strict=True))
    assert one.tokens.count(2) == 2  # The model's own two ends.


def test_a_call_that_hangs_times_out(play):
    (one,) = play(
        [call("hang") + call("sleep"), "Oh"], tools=["hang", "sleep"], tool_time_limit=0.3
    )
    assert results(one) == ["{'error': 'the tool timed out'}"] * 2
    (one,) = play(["a"], "Stuck", tool_time_limit=0.3)
    with Reward("exact") as reward:
        assert (one.answer.episode.ending, reward.score([one.answer])[0].value) == ("timeout", None)


def test_a_slow_episode_holds_up_no_other(play):
    played = play(["a"], "Gate", rows=[{"start": 0}, {"start": 1}], max_turns=3)
    assert [one.answer.episode.ending for one in played] == ["turns", "turns"]


def test_an_environment_for_trl_is_used_again_and_reaches_rewards(play, code, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_LANES", 2)
    rows, name = [{"start": start} for start in range(5)], f"{code}:counts"
    played = play([call("add", step=2), "Done"], "Counter", rows=rows, reward=name)
    assert [results(one) for one in played] == [[str(start + 2)] for start in range(5)]
    assert play.decode(played[3].prompt).endswith("user:Go from 3|bot:")
    assert played[0].answer.episode.state.restore().made == 2
    with Reward(name) as reward:
        score = reward.score([one.answer for one in played])[1]
    assert (score.value, score.parts) == (33.3, {"counts": 30.3, "Counter": 3})
    with Reward(f"{code}:lengths") as reward:
        assert reward([played[0].answer]) == [3 + 2]


def test_a_row_chooses_among_environments(play):
    rows = [{"environment": "talk"}, {"environment": "count"}]
    talk, count = play(["a"], "both", rows=rows, max_turns=2)
    assert (results(talk), results(count)) == (["after 2"], [])
    assert ["Counts on" in play.decode(one.prompt) for one in (talk, count)] == [False, True]
    with pytest.raises(InputError, match="line 1: the column 'environment'"):
        play(["a"], "both", rows=[{"environment": "tak"}])


@pytest.mark.parametrize(
    ("limits", "text", "ending"),
    [
        ({"max_turns": 1}, "abcd</s>", "turns"),
        ({"tokens": 3}, "abc", "length"),
        ({"tokens": 23}, "abcd</s>", "length"),
        ({"tokens": 24}, "abcd</s>|user:after 2|bot:a", "length"),
        ({"max_turns": 2, "max_turn_tokens": 2}, "ab|user:after 2|bot:ab", "turns"),
        ({"max_turns": 2, "stops": ["bc"]}, "abc|user:after 2|bot:abc", "turns"),
    ],
)
def test_limits_end_an_episode_on_a_sampled_token_with_a_reason(play, limits, text, ending):
    (one,) = play(["abcd"], "Endless", **limits)
    assert (play.decode(one.tokens), one.answer.episode.ending) == (text, ending)
    assert one.sampled[-1] and one.truncated == (ending == "length")


@pytest.mark.parametrize(
    ("name", "tools", "message"),
    [
        ("Broken", [], r"respond raised ZeroDivisionError.*own.py, line \d+"),
        ("Forger", [], "respond returned"),
        ("Wordy", [], "get_reward returned 'good'"),
        ("Bare", [], "needs a method reset"),
        ("Countr", [], "has no class 'Countr'.*Counter"),
        (None, ["echo", "echo"], "two tools are called 'echo'"),
    ],
)
def test_faults_in_the_users_code_are_named(play, name, tools, message):
    with pytest.raises(InputError, match=message):
        play(["a"], name, tools, max_turns=1)
