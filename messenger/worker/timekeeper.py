"""Timeouts in a worker. What cannot be cancelled is stopped by ending the process."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from time import monotonic
from typing import Any

from messenger.errors import HandlerOverran
from messenger.handlers.host import timed_out
from messenger.loops import start_io
from messenger.threads import Answer, answer_of_coroutine, unwrap

logger = logging.getLogger("messenger.worker")

_TIME_TO_CLEAN_UP = 3.0

message_tasks: ContextVar[Sequence[asyncio.Task[None]]] = ContextVar("messenger.tasks")
"""The worker's own tasks that wait for this handler: one, or one for each message of a list."""


class Timekeeper:
    def __init__(self, on_overrun: Callable[[], None], on_blocked: Callable[[], None]) -> None:
        """`on_blocked` is called on the I/O loop, when the handlers' loop can do nothing."""
        self.overrunning: set[asyncio.Task[None]] = set()
        """The tasks of the messages whose handlers will not stop."""
        self.overrun: HandlerOverran | None = None
        self._on_overrun = on_overrun
        self._on_blocked = on_blocked
        self._loop = asyncio.get_running_loop()
        self._about_to_end: asyncio.Future[None] = self._loop.create_future()
        self._deadlines: dict[asyncio.Task[Any] | None, tuple[str, float]] = {}
        self._watching: Future[None] | None = None

    async def limit_coroutine(
        self, name: str, seconds: float, call: Coroutine[Any, Any, Any]
    ) -> Any:
        task = asyncio.create_task(answer_of_coroutine(call))
        self._deadlines[task] = (name, monotonic() + seconds + _TIME_TO_CLEAN_UP)
        self._watching = self._watching or start_io(self._watch_for_blocking())
        try:
            await asyncio.wait([task], timeout=seconds)
            if task.cancel():
                await asyncio.wait([task], timeout=_TIME_TO_CLEAN_UP)
                if not task.done():
                    await self._outlast(name, seconds, task)
                elif isinstance(error := task.result()[1], asyncio.CancelledError):
                    raise timed_out(name, seconds) from error
            return unwrap(task.result())
        finally:
            task.cancel()
            del self._deadlines[task]

    async def limit_thread(self, name: str, seconds: float, answer: asyncio.Future[Answer]) -> Any:
        await asyncio.wait([answer], timeout=seconds)
        if not answer.done():
            await self._outlast(name, seconds, answer)
        return unwrap(answer.result())

    def fail_the_overrunning(self) -> None:
        """Only now that the process is about to end, or a retry would run beside its original."""
        self._about_to_end.set_result(None)

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _outlast(self, name: str, seconds: float, answer: asyncio.Future[Answer]) -> None:
        error = timed_out(name, seconds, HandlerOverran)
        logger.warning("%s and cannot be cancelled, so this process has to end.", error)
        self.overrunning.update(tasks := message_tasks.get(()))
        self._on_overrun()
        either: list[asyncio.Future[Any]] = [answer, self._about_to_end]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            assert isinstance(error, HandlerOverran)
            self.overrun = error
            raise error
        self.overrunning.difference_update(tasks)

    async def _watch_for_blocking(self) -> None:
        while True:
            await asyncio.sleep(1)
            name, deadline = self._deadlines.get(asyncio.current_task(self._loop), ("", 0))
            if name and monotonic() > deadline:
                logger.warning("%s is blocking the event loop past its timeout.", name)
                return self._on_blocked()
