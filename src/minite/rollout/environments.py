"""Users' environments and tools, called as TRL calls them.

Methods that run users' code are generators: they yield each call, and are sent its outcome.
"""

import copy
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from minite.data.chats import Messages
from minite.data.examples import DataOptions, Example, load_examples
from minite.rewards import BUILT_IN, Score
from minite.rewards.functions import as_score
from minite.rewards.snapshots import Snapshot
from minite.rollout import tools as toolbox
from minite.rollout.lanes import Call, Lanes, Outcome
from minite.rollout.tool_calls import Turn
from minite.support.errors import InputError, suggest
from minite.support.terminal import named
from minite.support.user_code import describe, load

T = TypeVar("T")
Steps = Generator[Call, Outcome, T]

SECONDS = 60.0
_ROLES = ("user", "tool", "system")


class TimedOut(InputError):
    """A method of an environment ran into the time limit."""


class Environment:
    """All that a model acts on, from the `rollout.*` settings of the same names. Close it."""

    def __init__(
        self,
        environment: str | None = None,
        tools: str | Sequence[str] = (),
        max_turns: int | None = None,
        max_turn_tokens: int | None = None,
        tool_time_limit: float | None = None,
    ) -> None:
        self.name, self.max_turns, self.max_turn_tokens = environment, max_turns, max_turn_tokens
        self.fingerprint: dict[str, str] = {}
        """The SHA-256 of each file of the user's code."""
        self.keeps_state = False
        """Whether episodes end with a snapshot, for reward functions to read."""
        names = [tools] if isinstance(tools, str) else tools
        self.functions = [self._load(name, "tool", "function") for name in names]
        if not all(map(callable, self.functions)):
            raise InputError(f"{named('rollout.tools')} takes functions, got a dict in {tools}")
        found = self._load(environment, "environment", "class") if environment else object
        self.factories: dict[Any, Any] = found if isinstance(found, dict) else {None: found}
        self.lanes = Lanes(tool_time_limit or SECONDS)
        self.schemas: dict[Any, list[dict[str, Any]]] = {}
        self.gives_rewards = False
        try:
            for kind in self.factories:
                self._inspect(kind)
        except BaseException:
            self.close()
            raise

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self | None:
        """From a run's `rollout` section. None if its answers have one turn."""
        if not (settings.get("environment") or settings.get("tools")):
            return None
        keys = "environment", "tools", "max_turns", "max_turn_tokens", "tool_time_limit"
        return cls(**{key: settings[key] for key in keys if settings.get(key)})

    def choose_rewards(self, asked: str | list[str]) -> list[str]:
        """The default gives way to `get_reward`. As a list, `[math]` counts beside it."""
        names = [asked] if isinstance(asked, str) else asked
        self.keeps_state = any(name not in BUILT_IN for name in names)
        return ["none"] if asked == "math" and self.gives_rewards else names

    def load_examples(self, options: DataOptions, **needs: Any) -> list[Example]:
        """`reset` gets the whole row, and may write the prompt: even a file is optional."""
        if not self.name:
            return load_examples(options, **needs)
        if options.path:
            needs.update(keep_records=True, need_prompts=False)
            examples = load_examples(options, **needs)
        elif needs["need_labels"] or None not in self.factories:
            raise InputError(
                f"{named('data.path')} is not set. Only a single environment with get_reward or a "
                "reward function of your own does without data."
            )
        else:
            examples = [Example([{"role": "user", "content": ""}], "", "the prompt", {})]
        for example in examples:
            self.kind_of(example)
        return examples

    def kind_of(self, example: Example) -> Any:
        """With a dict of factories, the row's `environment` column chooses."""
        if None in self.factories:
            return None
        kind = (example.record or {}).get("environment")
        if not isinstance(kind, str | int) or kind not in self.factories:
            raise InputError(
                f"{example.source.path}, {example.where}: the column 'environment' must be a key "
                f"of {self.name}, got {kind!r:.60}. {suggest(str(kind), map(str, self.factories))}"
            )
        return kind

    def session(self, kind: Any, lane: int) -> Steps["Session"]:
        """A lane makes one instance of each kind, and uses it again."""
        kept = self.lanes.kept(lane)
        if kind not in kept:
            kept[kind] = yield from self.checked("its constructor", self.factories[kind])
        return Session(self, kind, kept[kind])

    def checked(self, title: str, call: Call) -> Steps[Any]:
        """Unlike a tool's, this code's errors are no part of the task."""
        value, error, timed_out = yield call
        if timed_out:
            raise TimedOut(
                f"in the environment {self.name}, {title} took over {self.lanes.seconds:g} s. If "
                f"it is only slow, raise {named('rollout.tool_time_limit')}."
            )
        if error is not None:
            raise InputError(
                f"in the environment {self.name}, {title} raised {describe(error)}"
            ) from error
        return value

    def close(self) -> None:
        self.lanes.close()

    def _load(self, name: str, kind: str, noun: str) -> Any:
        found, digests = load(name, kind, noun)
        for file, digest in digests.items():
            if self.fingerprint.setdefault(file, digest) != digest:
                self.fingerprint[f"{file} of {name}"] = digest
        return found

    def _inspect(self, kind: Any) -> None:
        steps = self.session(kind, lane=0)
        self.lanes.start(0, next(steps))
        try:
            steps.send(self.lanes.finished(wait=True)[0][1])
        except StopIteration as end:
            session = end.value
        if self.name and not session.method("reset"):
            raise InputError(f"the environment {self.name} needs a method reset(self, **row)")
        self.schemas[kind] = toolbox.schemas(session.tools)
        self.gives_rewards |= bool(session.method("get_reward"))


class Session:
    """An instance of an environment, during one episode."""

    def __init__(self, environment: Environment, kind: Any, instance: Any) -> None:
        self._environment, self._kind, self._instance = environment, kind, instance
        self.tools = toolbox.tools_of(instance, environment.functions)

    def method(self, name: str) -> Callable[..., Any] | None:
        found = getattr(self._instance, name, None)
        return found if callable(found) else None

    def reset(self, example: Example) -> Steps[str]:
        """The text to add to the prompt."""
        row = {str(key): value for key, value in copy.deepcopy(example.record or {}).items()}
        if self._kind is not None:
            del row["environment"]
        text = yield from self._call("reset", **row)
        return "" if text is None else toolbox.as_text(text)

    def react(self, turn: Turn, messages: Messages) -> Steps[Messages]:
        """What follows the model's turn. Nothing ends the episode."""
        replies = []
        for call in turn.calls:  # One after another, since they may share state.
            replies.append((yield from toolbox.answer(call, self.tools)))
        if replies or not self.method("respond"):
            return replies
        reply = yield from self._call("respond", copy.deepcopy(messages))
        if reply is None:
            return []
        return list(map(self._message, reply if isinstance(reply, list | tuple) else [reply]))

    def score(self) -> Steps[Score | None]:
        if not self.method("get_reward"):
            return None
        result = yield from self._call("get_reward")
        if (score := as_score(result, {})) is None:
            raise InputError(
                f"in the environment {self._environment.name}, get_reward returned {result!r:.60}. "
                "It must return a finite number, a mapping with such a 'score', or None."
            )
        return score

    def snapshot(self) -> Snapshot | None:
        name = self._environment.name
        return Snapshot.of(self._instance, name) if name and self._environment.keeps_state else None

    @property
    def title(self) -> str:
        return type(self._instance).__name__

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Steps[Any]:
        if (method := self.method(name)) is None:
            return None
        return (yield from self._environment.checked(name, partial(method, *args, **kwargs)))

    def _message(self, reply: Any) -> dict[str, Any]:
        message = {"role": "user", "content": reply} if isinstance(reply, str) else reply
        is_message = isinstance(message, Mapping) and message.get("content") is not None
        if not is_message or message.get("role") not in _ROLES:
            raise InputError(
                f"in the environment {self._environment.name}, respond returned {reply!r:.60}. It "
                f"must return None, text, or messages with content and a role in {_ROLES}."
            )
        name = {"name": toolbox.as_text(message["name"])} if "name" in message else {}
        return {"role": message["role"], **name, "content": toolbox.as_text(message["content"])}
