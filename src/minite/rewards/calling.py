"""Calls a user's function, plain or async, and again if it raises."""

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minite.support.errors import InputError
from minite.support.terminal import warn

Function = Callable[..., Any]
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Caller:
    def __init__(self, name: str, function: Function, pauses: Sequence[float]) -> None:
        self._name, self._function, self._pauses = name, function, pauses
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self.named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.takes_any_position = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def by_name(self, offered: Mapping[str, Any]) -> Arguments:
        """Those of the offered values that the function takes."""
        for p in self.named:
            if p.default is p.empty and p.name not in offered:
                raise InputError(
                    f"takes '{p.name}', which is not one of: {', '.join(sorted(offered))}"
                )
        leading = {p.name: p.default for p in self.named if p.kind is p.POSITIONAL_ONLY}
        taken = offered if self.takes_any_keyword else [p.name for p in self.named]
        keywords = {key: offered[key] for key in taken if key in offered and key not in leading}
        return [offered.get(key, default) for key, default in leading.items()], keywords

    def each(self, calls: Sequence[Arguments]) -> list[Any]:
        """The result of each call. Coroutines run side by side, and only what failed runs again."""
        results = self._attempt(calls)
        for pause in self._pauses:
            failed = [
                index for index, result in enumerate(results) if isinstance(result, Exception)
            ]
            if not failed:
                break
            error = results[failed[0]]
            warn(f"the reward {self._name} raised {error!r:.200}; trying again")
            time.sleep(pause)
            for index, result in zip(
                failed, self._attempt([calls[i] for i in failed]), strict=True
            ):
                results[index] = result
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def _attempt(self, calls: Sequence[Arguments]) -> list[Any]:
        """Each call's result, or its exception."""
        results = []
        for positions, keywords in calls:
            try:
                results.append(self._function(*positions, **keywords))
            except MemoryError:
                raise
            except Exception as error:
                results.append(error)
        if not any(map(inspect.isawaitable, results)):
            return results

        async def settle(result: Any) -> Any:
            return await result if inspect.isawaitable(result) else result

        async def gather() -> list[Any]:
            return await asyncio.gather(*map(settle, results), return_exceptions=True)

        return _event_loop().run_until_complete(gather())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One for the process: a function may keep a client that is bound to it.
    return asyncio.new_event_loop()
