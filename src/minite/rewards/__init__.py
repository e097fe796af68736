"""Rewards, under a time limit. docs/rewards.md describes the built-in ones and users' own."""

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from minite.rewards.answers import Answer
from minite.rewards.functions import BUILT_IN
from minite.rewards.pool import Pool, Setup
from minite.rewards.scores import Score
from minite.support.errors import InputError
from minite.support.terminal import named, warn

__all__ = ["BUILT_IN", "Answer", "Reward", "Score"]

MATH_SECONDS = 5.0
FUNCTION_SECONDS = 60.0
RETRIES = 3
_DEFAULT_WORKERS = 8
_MAX_WEIGHT = 1e6


class Reward:
    """The reward called `name`: a built-in, `file.py:function` or `package.module:function`.

    Several names give the sum of their rewards, each times its entry in `weights`. `time_limit` is
    CPU seconds for one answer under `math`, and otherwise wall-clock seconds for one call.
    `settings` are what a slime function gets as `args`. Any thread may call it. Close it when done.
    """

    def __init__(
        self,
        name: str | Sequence[str],
        time_limit: float | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        weights: Sequence[float] = (),
        workers: int | None = None,
        retries: int = RETRIES,
    ) -> None:
        names = [name] if isinstance(name, str) else list(name)
        self._weights = _checked_weights(names, weights)
        self._lock = threading.Lock()
        self._terms: list[_Term] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for one in names:
                seconds = time_limit or (MATH_SECONDS if one == "math" else FUNCTION_SECONDS)
                self._terms.append(
                    _Term(Setup(one, dict(settings or {}), seconds, retries), workers)
                )
            on_failure.pop_all()
        traits = [term.pool.traits for term in self._terms]
        self.num_timeouts = 0
        """How many answers so far ran into a limit."""
        self.needs_labels = any(one in BUILT_IN and one != "none" for one in names)
        self.is_built_in = all(one in BUILT_IN for one in names)
        self.needs_records = any(one.needs_records for one in traits)
        """Whether a function reads other columns than the prompt and the label."""
        self.fingerprint: dict[str, str] = {}
        """The SHA-256 of each file of the user's code, by a name that survives moving it."""
        for place, term in enumerate(self._terms, 1):
            for file, digest in term.pool.traits.files.items():
                if self.fingerprint.setdefault(file, digest) != digest:
                    self.fingerprint[f"{file} of reward {place}"] = digest

    def begin(self, groups: Sequence[Answer]) -> None:
        """Starts on the answers of whole groups, which a later `score` must get as they are.

        It does not wait, and the work goes on only as it is called again, with or without answers.
        """
        with self._lock:
            for term in self._terms:
                term.begin(groups)

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        """Each answer's reward and its parts. The value is None if it could not be scored."""
        with self._lock:
            by_term = [term.score(answers) for term in self._terms]
            scores = [self._combine(*each) for each in zip(answers, *by_term, strict=True)]
            self.num_timeouts += sum(score.timed_out for score in scores)
            return scores

    def __call__(self, answers: Sequence[Answer]) -> list[float]:
        """The values alone. Use `score` to tell an answer that could not be scored from a 0."""
        return [score.value or 0.0 for score in self.score(answers)]

    def close(self) -> None:
        """Ends the workers and whatever they started."""
        for term in self._terms:
            term.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _combine(self, answer: Answer, *given: Score) -> Score:
        episode = answer.episode
        if self._weights == [1] and not (episode and episode.score):
            return given[0]
        rows = [
            (term.title(self._terms), term.name in BUILT_IN, weight, score)
            for term, weight, score in zip(self._terms, self._weights, given, strict=True)
            if term.name != "none" or not (episode and episode.score)
        ]
        if episode and episode.score:
            rows.append((episode.environment, False, 1.0, episode.score))
        parts: dict[str, float] = {}
        shares = []
        for title, is_built_in, weight, score in rows:
            if score.value is not None:
                shares.append(weight * score.value)
                parts[title] = score.value
                if is_built_in:
                    parts.setdefault("acc", score.value)
            for key, value in score.parts.items():
                parts[f"{title}_{key}" if key in parts else key] = value
        scores = [row[-1] for row in rows]
        # None means that a function does not apply, as in TRL. After a time-out its share is
        # unknown, and so is the sum.
        is_unknown = not shares or any(s.timed_out and s.value is None for s in scores)
        return Score(None if is_unknown else sum(shares), parts, any(s.timed_out for s in scores))


class _Term:
    """One function, and how the answers are cut into its calls."""

    def __init__(self, setup: Setup, workers: int | None) -> None:
        self.name = setup.name
        self._seconds = setup.seconds
        self._workers = workers
        self.pool = Pool(setup, workers or min(_DEFAULT_WORKERS, os.cpu_count() or 1))

    def title(self, terms: Sequence["_Term"]) -> str:
        """The function's name, with its place in the list if another has the same."""
        titles = [term.name.rpartition(":")[2] for term in terms]
        place = terms.index(self)
        return titles[place] + (f"_{place + 1}" if titles.count(titles[place]) > 1 else "")

    def begin(self, groups: Sequence[Answer]) -> None:
        """Only with the calls that `score` would make, so that no reward changes."""
        if self._is_cut:
            self.pool.begin(self._calls(groups))

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        calls = self._calls(answers)
        replies = self.pool.run(calls)
        if self.name == "math":
            # The limit is on CPU time, so an answer that passes it always would: it is wrong.
            return [reply[0] if reply else Score(0.0, timed_out=True) for reply in replies]
        late = [a for call, reply in zip(calls, replies, strict=True) if not reply for a in call]
        again = iter(self._retry(late) if late else ())
        return [
            score
            for call, reply in zip(calls, replies, strict=True)
            for score in reply or itertools.islice(again, len(call))
        ]

    @property
    def _is_cut(self) -> bool:
        """A function that takes lists may compare across groups, so only `workers` cuts them."""
        traits = self.pool.traits
        is_cut = not traits.is_async and (traits.is_per_answer or bool(self._workers))
        return is_cut or self.name == "math"

    def _calls(self, answers: Sequence[Answer]) -> list[list[Answer]]:
        if self.name == "math":
            return [[answer] for answer in answers]
        return _groups(answers) if self._is_cut or not answers else [list(answers)]

    def _retry(self, answers: list[Answer]) -> list[Score]:
        """In the smallest calls that ask the function the same, so that a hang loses least."""
        is_per_answer = self.pool.traits.is_per_answer
        warn(
            f"the reward {self.name} took over {self._seconds:g} s, so it is tried on one "
            f"{'answer' if is_per_answer else 'group'} at a time. If it is only slow, raise "
            f"{named('reward_time_limit')}."
        )
        calls = [[answer] for answer in answers] if is_per_answer else _groups(answers)
        return [
            score
            for call, reply in zip(calls, self.pool.run(calls), strict=True)
            for score in reply or [Score(None, timed_out=True)] * len(call)
        ]


def _groups(answers: Sequence[Answer]) -> list[list[Answer]]:
    return [list(group) for _, group in itertools.groupby(answers, lambda a: (a.group, a.example))]


def _checked_weights(names: Sequence[str], weights: Sequence[float]) -> list[float]:
    if not names:
        raise InputError("the list of rewards is empty. Name at least one, such as math.")
    if weights and len(weights) != len(names):
        raise InputError(
            f"got {len(weights)} reward weights for {len(names)} rewards. Give one for each."
        )
    if not all(abs(weight) <= _MAX_WEIGHT for weight in weights):
        raise InputError(f"reward weights must lie within ±{_MAX_WEIGHT:g}, got {list(weights)}")
    return list(weights) or [1.0] * len(names)
