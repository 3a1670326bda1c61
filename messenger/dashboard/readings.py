"""Asking the brokers and the store, so that one that is slow or down holds up nothing else."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from messenger import admin
from messenger.batch_status import BatchStatus
from messenger.errors import MessengerError
from messenger.loops import in_thread, start_io
from messenger.operations.control import Control
from messenger.operations.statistics import Period, Statistics, WorkerStatus
from messenger.wiring.application import Application

_PATIENCE = 0.6
_FRESH_FOR = 1.0
_STALE_AFTER = 15.0
MOST_BATCHES = 100


@dataclass(frozen=True)
class Reading[T]:
    value: T | None = None
    problem: str | None = None


class _Probe:
    """One question, with one answer under way at most, however many people are looking."""

    def __init__(self, source: str, read: Callable[[], Awaitable[Any]]) -> None:
        self._silent = Reading[Any](problem=f"Waiting for {source} to answer.")
        self._read = read
        self._asking: Future[tuple[Reading[Any], float]] | None = None
        self._asked_at = 0.0
        self._earlier = self._silent, 0.0

    async def get(self, fresh_for: float) -> Reading[Any]:
        if self._asking and self._asking.done():
            self._earlier, self._asking = self._asking.result(), None
        reading, read_at = self._earlier
        if read_at and monotonic() - read_at < fresh_for:
            return reading
        if self._asking is None:
            self._asking, self._asked_at = start_io(self._ask()), monotonic()
        asking = self._asking
        if (left := self._asked_at + _PATIENCE - monotonic()) > 0:
            await asyncio.wait([asyncio.wrap_future(asking)], timeout=left)
        if asking.done():
            return asking.result()[0]
        return reading if reading.problem or monotonic() - read_at < _STALE_AFTER else self._silent

    async def _ask(self) -> tuple[Reading[Any], float]:
        try:
            return Reading(await self._read()), monotonic()
        except MessengerError as error:
            return Reading(problem=str(error)), monotonic()
        except Exception as error:  # Such as a record that another version wrote.
            logging.getLogger(__name__).exception("The dashboard could not take a reading.")
            return Reading(problem=f"{type(error).__name__}. See the log."), monotonic()


class Readings:
    def __init__(self, application: Application) -> None:
        self._application = application
        self._statistics = Statistics(application.storage)
        self.control = Control(application.storage, application.links_named)
        self._probes: dict[object, _Probe] = {}

    def forget(self) -> None:
        """After a change, which the next page has to show."""
        self._probes.clear()

    async def queues(
        self, fresh_for: float = _FRESH_FOR
    ) -> dict[str, Reading[dict[str, admin.Stats]]]:
        app = self._application
        links = {name: link for name, link in app.links.items() if link.queues}
        each = (
            self._get(
                f"the transport {name!r}",
                partial(admin.count_queues, link, name in app.failure_transports),
                fresh_for=fresh_for,
            )
            for name, link in links.items()
        )
        return dict(zip(links, await asyncio.gather(*each), strict=True))

    async def outbox(self) -> Reading[admin.Stats]:
        if (outbox := self._application.outbox) is None:
            return Reading()
        return await self._get("the outbox", partial(in_thread, outbox.backlog))

    async def paused(self) -> Reading[list[str]]:
        return await self._from_store(self.control.paused)

    async def workers(self) -> Reading[list[WorkerStatus]]:
        return await self._from_store(self._statistics.workers)

    async def history(self, seconds: int) -> Reading[list[Period]]:
        return await self._from_store(self._statistics.history, seconds)

    async def batches(self) -> Reading[list[BatchStatus]]:
        return await self._from_store(self._application.batches.newest, MOST_BATCHES)

    async def _from_store[T](self, read: Callable[..., T], *arguments: int) -> Reading[T]:
        if not self._application.storage.is_set:
            return Reading()
        return await self._get("the store", partial(in_thread, read, *arguments), read, *arguments)

    async def _get[T](
        self,
        source: str,
        read: Callable[[], Awaitable[T]],
        *question: object,
        fresh_for: float = _FRESH_FOR,
    ) -> Reading[T]:
        probe = self._probes.setdefault((source, *question), _Probe(source, read))
        return await probe.get(fresh_for)
