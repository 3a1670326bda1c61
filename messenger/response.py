"""The work that waits for the response to the web request being served."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Job = Callable[[], Awaitable[None]]
"""It deals with its own errors."""

_current: ContextVar[AfterResponse | None] = ContextVar("messenger.response", default=None)


class AfterResponse:
    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._is_open = True

    @staticmethod
    def is_collecting() -> bool:
        return (current := _current.get()) is not None and current._is_open

    @staticmethod
    def add(job: Job) -> bool:
        """False outside a request, and in a task or a thread that has outlived its own."""
        if (current := _current.get()) is None:
            return False
        with current._lock:
            if current._is_open:
                current._jobs.append(job)
            return current._is_open

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def close(self) -> bool:
        """Take no more, and say whether there is anything to run."""
        with self._lock:
            self._is_open = False
        return bool(self._jobs)

    async def run(self) -> None:
        with self.collecting():  # So that a middleware around this one does not defer them again.
            while self._jobs:
                await self._jobs.popleft()()
