"""A worker's concurrency: the slots in which handlers run."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Slots:
    def __init__(self, count: int, on_free: Callable[[], None]) -> None:
        self.count = self.free = count
        self.is_closed = False
        """No new message will be started."""
        self._on_free = on_free
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._on_close: set[asyncio.Event] = set()

    def take(self) -> None:
        """At once, even if none is free."""
        self.free -= 1

    async def take_in_turn(self) -> None:
        """Ahead of any new message. It counts as taken even if the wait is cancelled."""
        self.free -= 1
        if self.free < 0:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def give(self) -> None:
        self.free += 1
        while self._waiting and self.free + len(self._waiting) > 0:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        self._on_free()

    def close(self) -> None:
        self.is_closed = True
        for event in self._on_close:
            event.set()

    @contextmanager
    def setting_on_close(self, event: asyncio.Event) -> Iterator[None]:
        if self.is_closed:
            event.set()
        self._on_close.add(event)
        try:
            yield
        finally:
            self._on_close.discard(event)
