"""One pass over one place, whether its server can search or not."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from messenger.errors import TransportError
from messenger.failed.message import FailedMessage, Place, read_parked
from messenger.failed.selection import Matcher
from messenger.transport import (
    CanBrowse,
    CanSift,
    Cursor,
    Delivery,
    Position,
    SiftingCursor,
    Transport,
)

_FIRST_READ = 16
_LARGEST_READ = 1000
_BYTES_A_READ = 16 * 1024 * 1024


class Found(NamedTuple):
    message: FailedMessage
    delivery: Delivery
    position: Position


class Reader:
    def __init__(self, place: Place, cursor: SiftingCursor, matcher: Matcher) -> None:
        self.place = place
        self.cursor = cursor
        self._matcher = matcher
        self._size = _FIRST_READ
        self._has_ended = False

    @classmethod
    async def open(
        cls,
        transport: Transport,
        place: Place,
        matcher: Matcher,
        newest_first: bool,
        after: Position | None,
    ) -> Self:
        if isinstance(transport, CanSift):
            cursor = await transport.sift(place.queue, matcher.sieve(place, newest_first, after))
        elif isinstance(transport, CanBrowse):
            cursor = _InOrder(await transport.browse(place.queue), after)
        else:
            raise TransportError(f"The transport {place.transport!r} cannot list messages.")
        return cls(place, cursor, matcher)

    @property
    def is_done(self) -> bool:
        return self._has_ended or self._matcher.has_all

    async def read(self) -> list[Found]:
        """The matches among the next few messages."""
        batch = await self.cursor.read(self._size)
        self._has_ended = self.cursor.reached() is None
        if batch:
            largest = max(len(delivery.body) for delivery in batch)
            self._size = max(1, min(self._size * 4, _LARGEST_READ, _BYTES_A_READ // (largest + 1)))
        return [
            Found(message, delivery, self.cursor.position_of(delivery))
            for delivery in batch
            if (message := self._matcher.take(read_parked(delivery, self.place), self.place))
        ]


class _InOrder:
    """A position here is how many messages are in front."""

    def __init__(self, cursor: Cursor, after: Position | None) -> None:
        self._cursor = cursor
        self._skip = after[1] if after else 0
        self._read = 0
        self._latest: dict[Delivery, int] = {}

    async def read(self, limit: int) -> list[Delivery]:
        batch = await self._cursor.read(limit)
        self._latest = {delivery: self._read + n for n, delivery in enumerate(batch, 1)}
        self._read += len(batch)
        return [delivery for delivery, number in self._latest.items() if number > self._skip]

    def reached(self) -> Position | None:
        return (0, max(self._read, self._skip)) if self._latest else None

    def position_of(self, delivery: Delivery) -> Position:
        return 0, self._latest[delivery]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._cursor.remove(deliveries)

    async def close(self) -> None:
        await self._cursor.close()
