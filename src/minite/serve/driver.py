"""Steps an engine on a thread of its own, for requests that live in an event loop.

The engine is used only between two steps, and each burst's tokens are handed over whole.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeVar

from minite.engine.engine import Completion, Engine, RequestFailed
from minite.serve.limits import Refusal

T = TypeVar("T")


class Update(NamedTuple):
    """An answer's next tokens."""

    place: int
    tokens: list[int]
    log_probs: list[float]
    finish_reason: str | None = None
    weight_version: str = ""


Updates = asyncio.Queue[Update | Exception]


@dataclass
class _Listener:
    updates: Updates
    place: int
    follows: bool
    sent: int = 0


class Driver:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self.max_queue = engine, max_queue
        self.weight_version = "default"
        self.paused = False
        """While set, new answers wait outside the engine."""
        self._listeners: dict[int, _Listener] = {}
        self._held: dict[int, dict[str, Any]] = {}
        self._chores: list[Callable[[], None]] = []
        self._ids = count()
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "minite-engine")
        self._upkeep = asyncio.Lock()
        self._idle: asyncio.Future[None] | None = None

    @property
    def unfinished(self) -> int:
        return len(self._listeners)

    def submit(self, answers: list[dict[str, Any]], updates: Updates, follows: bool) -> list[int]:
        """Each answer is the arguments of `Engine.add`. Unless it `follows`, one update comes."""
        if self.unfinished + len(answers) > self.max_queue:
            raise Refusal(
                429,
                f"{self.unfinished} answers are unfinished and {len(answers)} more were asked for, "
                f"but the queue holds {self.max_queue}. Try again later, or raise --max-queue.",
            )
        ids = [next(self._ids) for _ in answers]
        for place, (answer_id, answer) in enumerate(zip(ids, answers, strict=True)):
            self._listeners[answer_id] = _Listener(updates, place, follows)
            self._held[answer_id] = answer
        self._wake.set()
        return ids

    def abort(self, ids: list[int] | None = None) -> None:
        """Ends these answers, or all, before the next step. Ended ones are passed over."""
        chosen = list(self._listeners) if ids is None else ids

        def chore() -> None:
            for answer_id in filter(self._listeners.__contains__, chosen):
                self._held.pop(answer_id, None)
                self._end(answer_id, self.engine.abort(answer_id))

        self._chores.append(chore)
        self._wake.set()

    def resume(self) -> None:
        self.paused = False
        self._wake.set()

    async def between_steps(self, action: Callable[[], T]) -> T:
        turn: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._chores.append(lambda: None if turn.cancelled() else turn.set_result(action()))
        self._wake.set()
        return await turn

    async def when_idle(self, action: Callable[[], T]) -> T:
        """Runs `action` on the engine's thread once its answers have ended. New ones wait."""

        async def upkeep() -> T:
            loop = asyncio.get_running_loop()
            async with self._upkeep:
                self._idle = loop.create_future()
                self._wake.set()
                try:
                    await self._idle
                    return await loop.run_in_executor(self._thread, action)
                finally:
                    self._idle = None
                    self._wake.set()

        # The thread cannot be stopped, so a client that leaves must not let answers in early.
        return await asyncio.shield(upkeep())

    async def run(self) -> None:
        with self._thread:
            while True:
                self._wake.clear()
                while self._chores:
                    self._chores.pop(0)()
                if not self.paused and self._idle is None:
                    self._admit()
                # An action of when_idle() may be using the engine.
                if not (self._idle and self._idle.done()) and self.engine.busy:
                    await self._step()
                    continue
                if self._idle and not self._idle.done():
                    self._idle.set_result(None)
                await self._wake.wait()

    def _admit(self) -> None:
        held, self._held = self._held, {}
        for answer_id, answer in held.items():
            try:
                self.engine.add(request_id=answer_id, **answer)
            except Exception as error:  # It belongs to that request, whatever it is.
                self._fail(answer_id, error)

    async def _step(self) -> None:
        try:
            ended = await asyncio.get_running_loop().run_in_executor(self._thread, self.engine.step)
        except RequestFailed as failure:
            # Others may have ended in that step. They are fetched before anything can abort them.
            self._fail(failure.request_id, failure)
            return await self._step()
        except Exception as error:  # The engine has dropped its requests, and takes new ones.
            logging.getLogger(__name__).exception("a step of the engine failed")
            for answer_id in self._listeners.keys() - self._held.keys():
                self._fail(answer_id, Refusal(500, f"the engine failed: {error}"))
            return
        for answer_id, done in ended:
            self._end(answer_id, done)
        for answer_id, listener in self._listeners.items():
            if listener.follows and answer_id not in self._held:
                tokens, log_probs = self.engine.peek(answer_id, listener.sent)
                if tokens:
                    listener.sent += len(tokens)
                    listener.updates.put_nowait(
                        Update(listener.place, tokens, log_probs, None, self.weight_version)
                    )

    def _end(self, answer_id: int, done: Completion | None) -> None:
        listener = self._listeners.pop(answer_id)
        update, sent = Update(listener.place, [], [], "abort"), listener.sent
        if done:
            log_probs = done.log_probs[sent:].tolist()
            update = Update(listener.place, done.tokens[sent:], log_probs, done.finish_reason)
        listener.updates.put_nowait(update._replace(weight_version=self.weight_version))

    def _fail(self, answer_id: int, error: Exception) -> None:
        self._listeners.pop(answer_id).updates.put_nowait(error)
