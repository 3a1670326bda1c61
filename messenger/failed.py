"""Parked messages: listing, replaying and removing them, wherever they are kept."""

from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import blake2b
from typing import TypedDict, Unpack

from messenger import headers as wire
from messenger.errors import RoutingError, TransportError, UndecodableMessage, suggest
from messenger.link import Link
from messenger.loops import acall_io, call_io
from messenger.transport import CanBrowse, Cursor, Delivery, Packet, dead_letter_queue

_FIRST_PAGE = 16
_LARGEST_PAGE = 1000
_PAGE_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class FailedMessage:
    id: str
    type: str | None
    transport: str
    """Where it failed, and where a replay sends it."""
    queue: str
    attempts: int
    error: str
    failed_at: datetime | None
    handlers: tuple[str, ...]
    traceback: str = field(repr=False)
    body: bytes = field(repr=False)
    batch: str | None = None
    """The id of the batch that it is a member of."""


class Selection(TypedDict, total=False):
    type: str | None
    """The name on the wire, or its last part."""
    since: datetime | None
    transport: str | None
    """Where they failed, or the failure transport that holds them."""
    batch: str | None


@dataclass(frozen=True)
class ReplayReport:
    replayed: list[str]
    """The ids of those that went back."""
    kept: dict[str, str]
    """The ids of those that could not, each with the reason. They are still parked."""


@dataclass(frozen=True)
class _Place:
    """A queue that holds parked messages, and the work queue that it belongs to."""

    link: Link
    queue: str
    owner: str


_Page = list[tuple[FailedMessage, Delivery]]


class FailedMessages:
    """`bus.failed`. With no id and no filter, `show` and `retry` take every parked message."""

    def __init__(self, links: Mapping[str, Link], failure_transports: Collection[str]) -> None:
        self._links = links
        self._failure_transports = failure_transports

    def show(
        self, *ids: str, limit: int | None = None, **selection: Unpack[Selection]
    ) -> list[FailedMessage]:
        """The first `limit` that match, oldest first. Looking changes nothing."""
        return call_io(self._show(ids, limit, selection))

    async def ashow(
        self, *ids: str, limit: int | None = None, **selection: Unpack[Selection]
    ) -> list[FailedMessage]:
        return await acall_io(self._show(ids, limit, selection))

    def retry(self, *ids: str, **selection: Unpack[Selection]) -> ReplayReport:
        """Put those that are parked now back on the queue they failed on, with attempts reset."""
        return call_io(self._retry(ids, selection))

    async def aretry(self, *ids: str, **selection: Unpack[Selection]) -> ReplayReport:
        return await acall_io(self._retry(ids, selection))

    def remove(self, *ids: str, all: bool = False, **selection: Unpack[Selection]) -> list[str]:
        """Delete them for good, and give their ids. It takes ids, a filter or `all=True`."""
        return call_io(self._remove(ids, all, selection))

    async def aremove(
        self, *ids: str, all: bool = False, **selection: Unpack[Selection]
    ) -> list[str]:
        return await acall_io(self._remove(ids, all, selection))

    async def _show(
        self, ids: Sequence[str], limit: int | None, selection: Selection
    ) -> list[FailedMessage]:
        found: list[FailedMessage] = []
        async with aclosing(self._pages(ids, selection, limit)) as pages:
            async for _, page in pages:
                found += [message for message, _ in page]
        found.sort(key=lambda message: message.failed_at or datetime.min.replace(tzinfo=UTC))
        return found[:limit]

    async def _retry(self, ids: Sequence[str], selection: Selection) -> ReplayReport:
        report = ReplayReport([], {})
        async with aclosing(self._pages(ids, selection)) as pages:
            async for cursor, page in pages:
                for origin in {(message.transport, message.queue) for message, _ in page}:
                    group = [
                        (m, delivery) for m, delivery in page if (m.transport, m.queue) == origin
                    ]
                    # Each is confirmed on its queue before it leaves the one that it is parked in.
                    await cursor.remove(await self._replay(group, *origin, report))
        return report

    async def _replay(
        self, group: _Page, transport: str, queue: str, report: ReplayReport
    ) -> list[Delivery]:
        link = self._links.get(transport)
        if link is None or queue not in link.queues:
            reason = f"its queue, {queue!r} of the transport {transport!r}, is not in the settings"
            report.kept.update((message.id, reason) for message, _ in group)
            return []
        packets = [Packet(m.id, m.body, wire.for_replay(d.headers), queue) for m, d in group]
        results = await link.send(packets)
        sent = []
        for (message, delivery), error in zip(group, results, strict=True):
            if error is None:
                report.replayed.append(message.id)
                sent.append(delivery)
            else:
                report.kept[message.id] = str(error)
        return sent

    async def _remove(self, ids: Sequence[str], all: bool, selection: Selection) -> list[str]:
        if not (ids or all or any(selection.values())):  # A list of ids may happen to be empty.
            return []
        removed: list[str] = []
        async with aclosing(self._pages(ids, selection)) as pages:
            async for cursor, page in pages:
                await cursor.remove([delivery for _, delivery in page])
                removed += [message.id for message, _ in page]
        return removed

    async def _pages(
        self, ids: Sequence[str], selection: Selection, limit: int | None = None
    ) -> AsyncGenerator[tuple[Cursor, _Page], None]:
        if unknown := selection.keys() - Selection.__annotations__.keys():
            raise TypeError(f"there is no filter {min(unknown)!r}; ids are given by position")
        wanted = set(ids)
        cursors: list[tuple[_Place, Cursor]] = []
        try:
            # All are opened first, so that what fails again during a replay is not met twice.
            for place in self._places(selection.get("transport")):
                if not isinstance(transport := place.link.transport, CanBrowse):
                    raise TransportError(f"The transport {place.link.name!r} cannot list messages.")
                cursors.append((place, await transport.browse(place.queue)))
            for place, cursor in cursors:
                size, matches = _FIRST_PAGE, 0
                while (limit is None or matches < limit) and (batch := await cursor.read(size)):
                    page = [
                        (message, delivery)
                        for delivery in batch
                        if _matches(message := _describe(delivery, place), place, wanted, selection)
                    ]
                    matches += len(page)
                    yield cursor, page
                    largest = max(len(delivery.body) for delivery in batch)
                    size = max(1, min(size * 4, _LARGEST_PAGE, _PAGE_BYTES // (largest + 1)))
        finally:
            for _, cursor in cursors:
                await cursor.close()

    def _places(self, transport: str | None) -> list[_Place]:
        if transport is not None and transport not in self._links:
            raise RoutingError(
                f"There is no transport {transport!r}. {suggest(transport, self._links)}"
            )
        places = []
        for name, link in self._links.items():
            holds_failures = name in self._failure_transports
            if holds_failures or transport in (None, name):
                for queue in link.queues:
                    places.append(_Place(link, dead_letter_queue(queue), queue))
                    if holds_failures:
                        places.append(_Place(link, queue, queue))
        return places


def _describe(delivery: Delivery, place: _Place) -> FailedMessage:
    name = delivery.headers.get(wire.TYPE)
    failure = wire.read_failure(delivery.headers)
    reason, rejected_at = delivery.rejection or ("No reason was recorded.", None)
    return FailedMessage(
        # With no id of its own it needs one that is the same at the next look.
        id=delivery.id or blake2b(repr(name).encode() + delivery.body, digest_size=16).hexdigest(),
        type=name if isinstance(name, str) else None,
        transport=failure.transport if failure else place.link.name,
        queue=failure.queue if failure else place.owner,
        attempts=failure.attempts if failure else 0,
        error=failure.error if failure else reason,
        failed_at=failure.failed_at if failure else rejected_at,
        handlers=failure.handlers if failure else (),
        traceback=failure.traceback if failure else "",
        body=delivery.body,
        batch=_batch_of(delivery),
    )


def _batch_of(delivery: Delivery) -> str | None:
    try:
        state = wire.read_state(delivery.headers)
    except UndecodableMessage:
        return None
    return state.batch if state.member else None


def _matches(message: FailedMessage, place: _Place, ids: set[str], selection: Selection) -> bool:
    name, since = selection.get("type"), selection.get("since")
    return (
        (not ids or message.id in ids)
        and (name is None or f".{message.type}".endswith((f".{name}", f"\\{name}")))
        and (since is None or (message.failed_at is not None and message.failed_at >= since))
        and selection.get("transport") in (None, message.transport, place.link.name)
        and selection.get("batch") in (None, message.batch)
    )
