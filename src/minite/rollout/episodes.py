"""Plays episodes: each alternates between the engine and its environment, at its own pace."""

import hashlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from minite.data.chats import Messages
from minite.data.examples import Example
from minite.data.prompts import Prompts
from minite.engine.engine import Completion, Engine
from minite.rewards import Score
from minite.rewards.answers import Ending, Episode, read_answer
from minite.rollout.chat import Chat
from minite.rollout.environments import Environment, TimedOut
from minite.rollout.lanes import Call
from minite.rollout.stops import Stops
from minite.rollout.tool_calls import CLOSE, OPEN, parse_turn
from minite.rollout.trajectory import Trajectory
from minite.support.errors import InputError

# Episodes under way, each with a thread and an instance of the environment.
MAX_LANES = 1024
# Text with more characters for each free token cannot fit, and would take long to tokenise.
_MOST_CHARS = 256


class Draws(NamedTuple):
    """As `Sampler.generate` takes them."""

    n: int
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    keep_routes: bool = False


class _Request(NamedTuple):
    tokens: list[int]
    max_new_tokens: int
    turn: int


class Episodes:
    """`draws.n` for each example.

    Neither an episode's lane nor its random draws depend on when any other ends.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: Prompts,
        examples: Sequence[Example],
        request_ids: Sequence[int],
        draws: Draws,
        stops: Stops,
        environment: Environment,
    ) -> None:
        self._engine, self._prompts, self._examples = engine, prompts, examples
        self._request_ids, self._draws, self._stops = request_ids, draws, stops
        self._environment, self._lanes = environment, environment.lanes
        self._kinds = list(map(environment.kind_of, examples))
        self._chats = [
            Chat(prompts, example, environment.schemas[kind])
            for example, kind in zip(examples, self._kinds, strict=True)
        ]
        self._count = len(examples) * draws.n
        self._playing: dict[int, tuple[int, Generator[Call | _Request, Any, Trajectory]]] = {}
        self._sampling: dict[int, int] = {}
        """The lane of each request in the engine."""
        self._ended: dict[int, Trajectory] = {}

    def play(
        self, on_step: Callable[[dict[int, Trajectory]], object] = lambda _: None
    ) -> list[Trajectory]:
        """`on_step` gets the episodes that have ended since its last call, by their places."""
        played: dict[int, Trajectory] = {}
        try:
            for index in range(min(self._count, MAX_LANES)):
                self._begin(index)
            while self._playing:
                for lane, outcome in self._lanes.finished(wait=not self._sampling):
                    self._resume(lane, outcome)
                for request_id, done in self._engine.step() if self._sampling else ():
                    self._resume(self._sampling.pop(request_id), done)
                ended, self._ended = self._ended, {}
                played |= ended
                on_step(ended)
        except BaseException:
            self._lanes.close()
            self._engine.clear()
            raise
        return [played[index] for index in range(self._count)]

    def _begin(self, index: int) -> None:
        lane = index % MAX_LANES
        self._playing[lane] = index, self._episode(index // self._draws.n, lane)
        self._resume(lane, None)

    def _resume(self, lane: int, result: Any) -> None:
        index, episode = self._playing[lane]
        try:
            wanted = episode.send(result)
        except StopIteration as end:
            self._ended[index] = end.value
            del self._playing[lane]
            if index + MAX_LANES < self._count:
                self._begin(index + MAX_LANES)
            return
        if not isinstance(wanted, _Request):
            self._lanes.start(lane, wanted)
            return
        draws = self._draws
        group, place = divmod(index, draws.n)
        request_id = _request_id(self._request_ids[group], place, wanted.turn)
        self._engine.add(
            wanted.tokens,
            request_id=request_id,
            max_new_tokens=wanted.max_new_tokens,
            temperature=draws.temperature,
            top_p=draws.top_p,
            top_k=draws.top_k,
            seed=draws.seed,
            **self._stops.arguments,
        )
        self._sampling[request_id] = lane

    def _episode(self, group: int, lane: int) -> Generator[Call | _Request, Any, Trajectory]:
        environment, example, chat = self._environment, self._examples[group], self._chats[group]
        session = yield from environment.session(self._kinds[group], lane)
        opening, prompt = chat.opening((yield from session.reset(example)))
        limit = len(prompt) + self._room(example, len(prompt))
        tokens, sampled = list(prompt), list[bool]()
        messages: Messages = []
        turns: list[Completion] = []
        ending: Ending | None = None
        try:
            while ending is None:
                room = min(limit - len(tokens), environment.max_turn_tokens or limit)
                done, shown = self._stops.cut((yield _Request(tokens, room, len(turns))))
                shown = shown + self._prompts.special_ids([OPEN, CLOSE])
                is_cut = done.finish_reason == "length"
                said = read_answer(self._prompts, example, tokens, done.tokens, is_cut, shown)
                turn = parse_turn(
                    said.text,
                    has_tools=bool(session.tools),
                    starts_in_thought=said.starts_in_thought,
                )
                turns.append(done)
                messages.append(turn.message())
                tokens, sampled = tokens + done.tokens, sampled + [True] * len(done.tokens)

                # Also after a last turn, which the environment has to see to score it.
                replies = yield from session.react(turn, opening + messages)
                room = limit - len(tokens)
                if not replies:
                    ending = "length" if is_cut and not room else "stop"
                elif len(turns) == environment.max_turns:
                    ending = "length" if is_cut and not room else "turns"
                elif (given := _fitting(chat, tokens[-1], replies, room)) is None:
                    ending = "length"
                else:
                    messages += replies
                    tokens, sampled = tokens + given, sampled + [False] * len(given)
            score = yield from session.score()
        except TimedOut:
            ending, score = "timeout", Score(None, timed_out=True)

        state = session.snapshot()
        episode = Episode(opening, messages, ending, sum(sampled), session.title, score, state)
        tokens, truncated = tokens[len(prompt) :], ending == "length"
        return Trajectory(
            prompt,
            tokens,
            torch.cat([done.log_probs for done in turns]),
            truncated=truncated,
            sampled=sampled,
            entropy=torch.cat([done.entropy for done in turns]),
            answer=said._replace(
                prompt_tokens=prompt,
                tokens=tokens,
                truncated=truncated,
                group=group,
                episode=episode,
            ),
        )

    def _room(self, example: Example, prompt_length: int) -> int:
        positions = self._prompts.max_positions
        if not 0 < prompt_length < positions:
            raise InputError(
                f"{example.source.path}, {example.where}: with its tools and opening text, "
                f"the prompt has {prompt_length} tokens. It must have 1 to {positions - 1}."
            )
        return min(self._draws.max_new_tokens, positions - prompt_length)


def _fitting(chat: Chat, last_token: int, replies: Messages, room: int) -> list[int] | None:
    """The replies' tokens, if they leave room for an answer."""
    if sum(len(reply["content"]) for reply in replies) > _MOST_CHARS * room:
        return None
    given = chat.between(last_token, replies)
    return given if len(given) < room else None


def _request_id(*parts: int) -> int:
    """The engine's random draws follow from it."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
