"""Guards: handler middleware that the bus completes at start-up, as it needs the store."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError, StoreError
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.pipeline import CallNext, build
from messenger.shared.locks import Lock
from messenger.shared.rate_limit import RateLimit
from messenger.shared.storage import Storage
from messenger.units import parse_duration, to_seconds

logger = logging.getLogger("messenger.worker")

Seconds = float | timedelta | str
Ending = Callable[[bool], Awaitable[None]]

STORE_PAUSE = 1.0


class Run:
    """One call of one handler."""

    result: Any = None
    follow_ons: Sequence[Envelope[Any]] = ()
    endings: tuple[Ending, ...] = ()
    """Each is told, after the follow-ons, whether the handler's work now counts as done."""
    locks: tuple[Lock, ...] = ()
    """Those that its guards hold."""
    tickets: tuple[Any, ...] = ()
    """For the rate limits that it has passed, which must all count it from its real start."""
    least_wait = 0.0
    """Before a retry."""

    def __init__(self, given: Values, host: Host, in_worker: bool) -> None:
        self.given = given
        self.host = host
        self.in_worker = in_worker
        """Its message came from a queue, and so can be released."""


# How a run finds its way through the handler's middleware, which passes only the envelope on.
current_run: ContextVar[Run] = ContextVar("messenger.run")

Check = Callable[[Envelope[Any], CallNext, Run], Awaitable[Envelope[Any]]]


@dataclass(frozen=True)
class Site:
    """Where a guard stands."""

    storage: Storage
    rate_limits: Mapping[str, RateLimit]
    shared: tuple[Guard, ...] = ()
    """Those that stand around every handler."""
    handler: str = ""
    message_classes: tuple[type, ...] = ()


class Guard(ABC):
    @abstractmethod
    def bind(self, site: Site) -> Check:
        """Raises `ConfigurationError` if it could not work there."""

    @staticmethod
    def of(item: object) -> Guard | None:
        """The guard that an item of a `middleware` list is, or builds with no argument."""
        if isinstance(item, type) and issubclass(item, Guard):
            item = build(item)
        return item if isinstance(item, Guard) else None


def seconds_in(duration: Seconds, argument: str) -> float:
    """In YAML, a guard's duration is text such as `10m`."""
    try:
        return parse_duration(duration) if isinstance(duration, str) else to_seconds(duration)
    except ValueError as error:
        raise ConfigurationError(f"{argument} cannot be used: {error}") from None


async def insist(host: Host, write: Callable[[], Awaitable[object]]) -> None:
    """For what follows work that is done. A worker waits for the store; nobody fails for it."""
    while True:
        try:
            await write()
        except StoreError as error:
            logger.warning("%s", error)
            if host.home and await host.wait(STORE_PAUSE):
                continue
        return
