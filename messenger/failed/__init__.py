"""Parked messages: listing, replaying and removing them, wherever they are kept."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Unpack

from messenger import headers as wire
from messenger.errors import RoutingError, suggest
from messenger.failed.message import FailedMessage, Place
from messenger.failed.paging import (
    ENDED,
    Bookmark,
    FailedPage,
    fill_page,
    key_of,
    read_bookmark,
    when,
)
from messenger.failed.reader import Found, Reader, open_reader
from messenger.failed.selection import Matcher, Selection, View
from messenger.link import Link
from messenger.loops import acall_io, call_io
from messenger.transport import CanSift, Delivery, Packet, dead_letter_queue

__all__ = ["FailedMessage", "FailedMessages", "FailedPage", "Place", "ReplayReport", "Selection"]


@dataclass(frozen=True)
class ReplayReport:
    replayed: list[str]
    """The ids of those that went back."""
    kept: dict[str, str]
    """The ids of those that could not, each with the reason. They are still parked."""


class FailedMessages:
    """`bus.failed`. With no id and no filter, `show` takes every parked message."""

    def __init__(self, links: Mapping[str, Link], failure_transports: Collection[str]) -> None:
        self._links = links
        self._failure_transports = failure_transports

    def show(
        self, *ids: str, limit: int | None = None, **selection: Unpack[Selection]
    ) -> list[FailedMessage]:
        """The first `limit` that match, oldest first. Looking changes nothing."""
        return call_io(self._show(Matcher(ids, selection), limit))

    async def ashow(
        self, *ids: str, limit: int | None = None, **selection: Unpack[Selection]
    ) -> list[FailedMessage]:
        return await acall_io(self._show(Matcher(ids, selection), limit))

    def page(
        self,
        *ids: str,
        limit: int = 50,
        after: str | None = None,
        patience: float = inf,
        view: View | None = None,
        **selection: Unpack[Selection],
    ) -> FailedPage:
        """Up to `limit` that match, newest first where the place is searchable.

        after: the `next` of the page before.
        patience: the seconds after which searchable places give what they have, and a `next`.
        view: changes each message before it is searched and given, as to hide its secrets.
        """
        return call_io(self._page(Matcher(ids, selection, view), limit, after, patience))

    async def apage(
        self,
        *ids: str,
        limit: int = 50,
        after: str | None = None,
        patience: float = inf,
        view: View | None = None,
        **selection: Unpack[Selection],
    ) -> FailedPage:
        return await acall_io(self._page(Matcher(ids, selection, view), limit, after, patience))

    def retry(self, *ids: str, all: bool = False, **selection: Unpack[Selection]) -> ReplayReport:
        """Put them back on their queues, attempts reset. It takes ids, a filter or `all=True`."""
        return call_io(self._retry(Matcher(ids, selection), all))

    async def aretry(
        self, *ids: str, all: bool = False, **selection: Unpack[Selection]
    ) -> ReplayReport:
        return await acall_io(self._retry(Matcher(ids, selection), all))

    def remove(self, *ids: str, all: bool = False, **selection: Unpack[Selection]) -> list[str]:
        """Delete them for good, and give their ids. It takes ids, a filter or `all=True`."""
        return call_io(self._remove(Matcher(ids, selection), all))

    async def aremove(
        self, *ids: str, all: bool = False, **selection: Unpack[Selection]
    ) -> list[str]:
        return await acall_io(self._remove(Matcher(ids, selection), all))

    def places(self, transport: str | None = None) -> list[Place]:
        """The queues in which messages, or those of one transport, may be parked."""
        if transport is not None and transport not in self._links:
            raise RoutingError(
                f"There is no transport {transport!r}. {suggest(transport, self._links)}"
            )
        places = []
        for name, link in self._links.items():
            holds_failures = name in self._failure_transports
            if holds_failures or transport in (None, name):
                can_sift = isinstance(link.transport, CanSift)
                for queue in link.queues:
                    places.append(Place(name, dead_letter_queue(queue), queue, can_sift))
                    if holds_failures:
                        places.append(Place(name, queue, queue, can_sift))
        return places

    async def _show(self, matcher: Matcher, limit: int | None) -> list[FailedMessage]:
        messages: list[FailedMessage] = []
        async with self._readers(matcher) as readers:
            for reader in readers:
                enough = inf if limit is None else len(messages) + limit
                while len(messages) < enough and not reader.is_done:
                    messages += [found.message for found in await reader.read()]
        return sorted(messages, key=when)[:limit]

    async def _page(
        self, matcher: Matcher, limit: int, after: str | None, patience: float
    ) -> FailedPage:
        if limit < 1:
            raise ValueError("A page's limit is at least 1.")
        deadline, marks = monotonic() + patience, read_bookmark(after)
        async with self._readers(matcher, marks) as readers:
            return await fill_page(readers, marks, limit, deadline)

    async def _retry(self, matcher: Matcher, all: bool) -> ReplayReport:
        report = ReplayReport([], {})
        if not (all or matcher.narrows):
            return report
        async with self._readers(matcher) as readers:
            for reader in readers:
                while not reader.is_done:
                    groups: dict[tuple[str, str], list[Found]] = {}
                    for found in await reader.read():
                        origin = found.message.transport, found.message.queue
                        groups.setdefault(origin, []).append(found)
                    for origin, group in groups.items():
                        # Each is confirmed on its queue before it leaves the one it is parked in.
                        await reader.cursor.remove(await self._replay(group, *origin, report))
        return report

    async def _replay(
        self, group: list[Found], transport: str, queue: str, report: ReplayReport
    ) -> list[Delivery]:
        link = self._links.get(transport)
        if link is None or queue not in link.queues:
            reason = f"its queue, {queue!r} of the transport {transport!r}, is not in the settings"
            report.kept.update((message.id, reason) for message, *_ in group)
            return []
        packets = [Packet(m.id, m.body, wire.for_replay(d.headers), queue) for m, d, _ in group]
        results = await link.send(packets)
        sent = []
        for (message, delivery, _), error in zip(group, results, strict=True):
            if error is None:
                report.replayed.append(message.id)
                sent.append(delivery)
            else:
                report.kept[message.id] = str(error)
        return sent

    async def _remove(self, matcher: Matcher, all: bool) -> list[str]:
        if not (all or matcher.narrows):  # A list of ids may happen to be empty.
            return []
        removed: list[str] = []
        async with self._readers(matcher) as readers:
            for reader in readers:
                while not reader.is_done:
                    matches = await reader.read()
                    await reader.cursor.remove([found.delivery for found in matches])
                    removed += [found.message.id for found in matches]
        return removed

    @asynccontextmanager
    async def _readers(
        self, matcher: Matcher, marks: Bookmark | None = None
    ) -> AsyncIterator[list[Reader]]:
        """With `marks`, they go newest first from there."""
        chosen, readers = matcher.selection.get("places"), []
        async with AsyncExitStack() as stack:
            # All are opened first, so that what fails again during a replay is not met twice.
            for place in self.places(matcher.selection.get("transport")):
                after = (marks or {}).get(key_of(place), "")
                if (chosen is None or place in chosen) and after != ENDED:
                    transport = self._links[place.transport].transport
                    reader = await open_reader(transport, place, matcher, marks is not None, after)
                    stack.push_async_callback(reader.cursor.close)
                    readers.append(reader)
            yield readers
