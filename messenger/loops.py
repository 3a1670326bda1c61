"""The event loops behind the blocking and asyncio interfaces.

Connections live on one I/O loop, on a thread of its own. So one bus serves any thread and any
loop, and heartbeats go on whatever a handler does. A blocking caller that has coroutines to run,
such as middleware, borrows a loop and turns it on its own thread.
"""

import asyncio
import os
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

lazy import uvloop

from messenger.threads import Answer, SharedThreads, answer_of, resolve, unwrap

Offload = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs a blocking function somewhere other than inside a running loop."""


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


_io_loop: asyncio.AbstractEventLoop | None = None
_io_loop_lock = threading.Lock()


def io_loop() -> asyncio.AbstractEventLoop:
    global _io_loop
    if _io_loop is not None:  # Without the lock, as a finalizer may get here while it is held.
        return _io_loop
    with _io_loop_lock:
        if _io_loop is None:
            _io_loop = new_event_loop()
            threading.Thread(target=_io_loop.run_forever, name="messenger-io", daemon=True).start()
        return _io_loop


def has_io_loop() -> bool:
    return _io_loop is not None


def start_io[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    # An empty context, or a connection would keep its first caller's variables alive.
    return Context().run(asyncio.run_coroutine_threadsafe, work, io_loop())


def call_io[T](work: Coroutine[Any, Any, T]) -> T:
    """Run on the I/O loop, and block until it is done."""
    future = start_io(work)
    try:
        return future.result()
    finally:
        future.cancel()


async def acall_io[T](work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(start_io(work))


class _BorrowedLoop(asyncio.SelectorEventLoop):
    """Stops for each blocking job, so that the job sees the caller's thread and no running loop."""

    def __init__(self) -> None:
        # Unlike epoll, poll keeps nothing in the kernel that a forked child would share.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self._jobs: deque[tuple[Callable[[], Any], asyncio.Future[Answer]]] = deque()

    async def run_on_caller(self, function: Callable[[], Any]) -> Any:
        future = self.create_future()
        self._jobs.append((function, future))
        self.stop()
        return unwrap(await future)

    def complete[T](self, work: Coroutine[Any, Any, T]) -> T:
        task = self.create_task(work)
        task.add_done_callback(lambda _: self.stop())
        try:
            self._turn_until_done(task)
        finally:
            if task.cancel():  # Interrupted: let its `finally` blocks run.
                self._turn_until_done(task)
            elif not task.cancelled():
                task.exception()
        return task.result()

    def _turn_until_done(self, task: asyncio.Task[Any]) -> None:
        while not task.done():
            self._turn()
            while self._jobs:
                function, future = self._jobs.popleft()
                if not future.done():
                    resolve([(future, answer_of(function))])

    def _turn(self) -> None:
        if _running_loop() is None:
            return self.run_forever()

        # A thread cannot run two loops, and this one is inside `async def` or a notebook.
        def run() -> None:
            with suppress(SystemExit, KeyboardInterrupt):  # The task keeps these for its caller.
                self.run_forever()

        helper = threading.Thread(target=run, name="messenger-dispatch", daemon=True)
        helper.start()
        return helper.join()

    def __del__(self) -> None:
        if not self.is_running():
            self.close()


_idle_loops: list[_BorrowedLoop] = []


def run_blocking[T](work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine for a blocking caller. What it offloads runs on the caller's own thread."""
    try:
        loop = _idle_loops.pop()
    except IndexError:
        loop = _BorrowedLoop()
    try:
        return loop.complete(work)
    finally:
        if not loop.is_running():
            _idle_loops.append(loop)


def run_without_loop[T](work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that is known never to suspend."""
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("the coroutine needed an event loop")


async def offload_for_caller(function: Callable[[], Any]) -> Any:
    """On the thread of a blocking caller; on a spare thread for an asyncio one."""
    loop = _running_loop()
    if isinstance(loop, _BorrowedLoop):
        return await loop.run_on_caller(function)
    return unwrap(await asyncio.to_thread(answer_of, function))


async def offload_nowhere(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


async def on_caller[T](function: Callable[[], T]) -> T:
    """On the caller's thread and, for a blocking caller, with no loop running there."""
    loop = _running_loop()
    result: T = (
        await loop.run_on_caller(function) if isinstance(loop, _BorrowedLoop) else function()
    )
    return result


def has_blocking_caller() -> bool:
    return isinstance(_running_loop(), _BorrowedLoop)


async def in_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """For our own blocking I/O. A blocking caller does it itself."""
    loop = asyncio.get_running_loop()
    if isinstance(loop, _BorrowedLoop):
        return function(*arguments)
    result: T = unwrap(await _io_threads.submit(loop, partial(function, *arguments)))
    return result


_new_io_threads = partial(SharedThreads, 32, "messenger-store")
_io_threads = _new_io_threads()


class Pace(NamedTuple):
    """Lets one coroutine serve asyncio callers and, through `run_without_loop`, blocking ones."""

    call: Callable[..., Awaitable[Any]]
    sleep: Callable[[float], Awaitable[None]]


ASYNCIO = Pace(in_thread, asyncio.sleep)
BLOCKING = Pace(offload_nowhere, lambda seconds: offload_nowhere(time.sleep, seconds))


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


inherited: list[object] = []
"""What a forked child got from its parent. Closing it, or collecting it, would cut off both."""


def _after_fork() -> None:
    global _io_loop, _io_loop_lock, _io_threads
    inherited.extend([_io_loop, *_idle_loops])
    _idle_loops.clear()
    _io_threads = _new_io_threads()
    _io_loop, _io_loop_lock = None, threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
