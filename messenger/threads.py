"""Passing work between threads and an event loop, with one wake-up for many items."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from itertools import count
from queue import SimpleQueue
from typing import Any

# A result or an error. Futures carry this pair because they refuse some exceptions.
Answer = tuple[Any, BaseException | None]


def answer_of(function: Callable[[], object]) -> Answer:
    try:
        return function(), None
    except BaseException as error:
        return None, error


async def answer_of_coroutine(call: Awaitable[object]) -> Answer:
    """Keeps `SystemExit` inside its task; let out, it would stop the whole loop."""
    try:
        return await call, None
    except BaseException as error:
        return None, error


def unwrap(answer: Answer) -> Any:
    result, error = answer
    if error is not None:
        raise error
    return result


def resolve[T](results: list[tuple[asyncio.Future[T], T]]) -> None:
    for future, result in results:
        if not future.done():
            future.set_result(result)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class Mailbox[T]:
    """Any thread posts; `deliver` gets all that has gathered, on the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, deliver: Callable[[list[T]], None]) -> None:
        self.linger = 0.0
        """After a delivery, gather for this many seconds before the next."""
        self._loop = loop
        self._deliver = deliver
        self._items: deque[T] = deque()
        self._scheduled = False
        self._context = Context()

    def post(self, item: T) -> None:
        self._items.append(item)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon_threadsafe(self._on_wakeup, context=self._context)

    def _on_wakeup(self) -> None:
        if self.linger and self._items:
            self._loop.call_later(self.linger, self._on_wakeup, context=self._context)
        else:
            self._scheduled = False
        self.drain()

    def drain(self) -> None:
        if items := [self._items.popleft() for _ in range(len(self._items))]:
            self._deliver(items)


class ThreadPool:
    """Runs blocking functions for one event loop, on daemon threads started as needed."""

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], object], asyncio.Future[Answer]] | None]
        self._jobs = SimpleQueue()
        self._answers: Mailbox[tuple[asyncio.Future[Answer], Answer]] = Mailbox(
            self._loop, self._on_answers
        )
        self._threads = 0
        self._unanswered = 0

    async def run[T](self, function: Callable[[], T]) -> T:
        result: T = unwrap(await self.submit(function))
        return result

    def submit(self, function: Callable[[], object]) -> asyncio.Future[Answer]:
        self._unanswered += 1
        if self._threads < self._unanswered and self._threads < self._size:
            self._threads += 1
            name = f"{self._name}-{self._threads}"
            threading.Thread(target=self._work, name=name, daemon=True).start()
        future = self._loop.create_future()
        self._jobs.put((function, future))
        return future

    def _on_answers(self, answers: list[tuple[asyncio.Future[Answer], Answer]]) -> None:
        self._unanswered -= len(answers)
        resolve(answers)

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = 0

    def _work(self) -> None:
        while job := self._jobs.get():
            function, future = job
            answer = answer_of(function)
            if not self._loop.is_closed():
                self._answers.post((future, answer))
            del job, function, future, answer  # An idle thread keeps no message alive.


class SharedThreads:
    """Like `ThreadPool`, for all loops at once. A call costs about half of an executor's."""

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Answer]]] = SimpleQueue()
        self._idle: list[None] = []
        self._wanted = count()

    def submit(
        self, loop: asyncio.AbstractEventLoop, function: Callable[[], Any]
    ) -> asyncio.Future[Answer]:
        try:
            self._idle.pop()
        except IndexError:
            if next(self._wanted) < self._size:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
        self._jobs.put((function, future := loop.create_future()))
        return future

    def _work(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, function: Callable[[], Any], future: asyncio.Future[Answer]) -> None:
        answers = [] if future.cancelled() else [(future, answer_of(function))]
        self._idle.append(None)
        with suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(resolve, answers)
