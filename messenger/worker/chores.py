"""What a worker does besides handling: each chore on a thread, where no handler can hold it up."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Protocol, runtime_checkable

from messenger.errors import MessengerError, describe

logger = logging.getLogger("messenger.worker")

Chore = Callable[[], float]
"""Does what is due, and gives the seconds until it should be called again."""

_PAUSE_AFTER_AN_ERROR = 1.0
_TIME_TO_FINISH = 2.0


@runtime_checkable
class Supplier(Protocol):
    """A chore that adds to the queues. `stop_when_empty` waits for it to run dry."""

    settled_at: float
    found_empty_at: float

    @property
    def held(self) -> int: ...

    def __call__(self) -> float: ...

    def finish(self) -> None:
        """Called on its thread, as that ends."""


class Chores:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, chores: Mapping[str, Chore]) -> None:
        """Each name completes "Cannot ..." in the log."""
        for name, chore in chores.items():
            thread = threading.Thread(
                target=self.repeat, args=(name, chore), name=f"messenger: {name}", daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def repeat(self, name: str, chore: Chore) -> None:
        """On this thread, until `stop`."""
        problem = None
        while not self._stopping.is_set():
            try:
                pause, problem = chore(), None
            except Exception as error:
                if problem != (problem := describe(error)):
                    is_a_bug = not isinstance(error, MessengerError)
                    logger.warning("Cannot %s for now. %s", name, error, exc_info=is_a_bug)
                pause = _PAUSE_AFTER_AN_ERROR
            self._stopping.wait(pause)
        if isinstance(chore, Supplier):
            try:
                chore.finish()
            except MessengerError as error:
                logger.warning("Cannot %s to the end. %s", name, error)

    def stop(self) -> None:
        self._stopping.set()

    def join(self, farewells: Sequence[Callable[[], object]] = ()) -> None:
        """The farewells run in order, and get no more time than the chores."""

        def take_leave() -> None:
            for farewell in farewells:
                with suppress(MessengerError):
                    farewell()

        self._threads.append(last := threading.Thread(target=take_leave, daemon=True))
        last.start()
        deadline = monotonic() + _TIME_TO_FINISH
        for thread in self._threads:
            thread.join(max(0, deadline - monotonic()))
