"""One pass over one place, whether its server can search or not."""

import re
from abc import ABC, abstractmethod
from base64 import urlsafe_b64encode
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from messenger.errors import MessengerError, TransportError
from messenger.failed.message import FailedMessage, Place, read_parked
from messenger.failed.selection import Matcher
from messenger.loops import in_thread
from messenger.transport import CanBrowse, CanSift, Cursor, Delivery, SiftingCursor, Transport

_FIRST_READ = 16
_LARGEST_READ = 1000
# A view takes its time, and patience is only looked at between reads.
_LARGEST_VIEWED_READ = 64
_BYTES_A_READ = 16 * 1024 * 1024
_POSITION = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


class Found(NamedTuple):
    message: FailedMessage
    delivery: Delivery
    mark: str


class Reader(ABC):
    """A mark is the text from which a later reader of the place goes on. The start is ""."""

    def __init__(self, place: Place, cursor: Cursor, matcher: Matcher, after: str) -> None:
        self.place = place
        self.cursor = cursor
        self._matcher = matcher
        self._after = after
        self._size = _FIRST_READ
        self._most = _LARGEST_VIEWED_READ if matcher.view else _LARGEST_READ
        self._has_ended = False

    @property
    def is_done(self) -> bool:
        return self._has_ended or self._matcher.has_all

    async def read(self) -> list[Found]:
        """The matches among the next few messages."""
        if batch := await self.cursor.read(self._size):
            largest = max(len(delivery.body) for delivery in batch)
            self._size = max(1, min(self._size * 4, self._most, _BYTES_A_READ // (largest + 1)))
        return await in_thread(self._matches, batch) if self._matcher.view else self._matches(batch)

    def _matches(self, batch: list[Delivery]) -> list[Found]:
        return [
            Found(taken, delivery, mark)
            for message, delivery, mark in self._marked(batch)
            if (taken := self._matcher.take(message, self.place))
        ]

    @abstractmethod
    def mark_after(self, shown: Sequence[Found], is_all_found: bool) -> str: ...

    @abstractmethod
    def _marked(self, batch: list[Delivery]) -> list[Found]:
        """It also notes whether that read was the last."""


class _Sifting(Reader):
    cursor: SiftingCursor

    def mark_after(self, shown: Sequence[Found], is_all_found: bool) -> str:
        if is_all_found and (reached := self.cursor.reached()):
            return "{}-{}".format(*reached)
        return shown[-1].mark if shown else self._after

    def _marked(self, batch: list[Delivery]) -> list[Found]:
        self._has_ended = self.cursor.reached() is None
        position_of = self.cursor.position_of
        return [
            Found(read_parked(d, self.place), d, "{}-{}".format(*position_of(d))) for d in batch
        ]


class _InOrder(Reader):
    """Looking can change a quorum queue's order, so a mark lists all that have been shown."""

    def __init__(self, place: Place, cursor: Cursor, matcher: Matcher, after: str) -> None:
        super().__init__(place, cursor, matcher, after)
        self._to_skip = Counter(re.findall(".{6}", after))

    def mark_after(self, shown: Sequence[Found], is_all_found: bool) -> str:
        return self._after + "".join(found.mark for found in shown)

    def _marked(self, batch: list[Delivery]) -> list[Found]:
        self._has_ended, unseen = not batch, []
        for delivery in batch:
            message = read_parked(delivery, self.place)
            mark = urlsafe_b64encode(blake2b(message.ref.encode()).digest())[:6].decode()
            if self._to_skip[mark]:
                self._to_skip[mark] -= 1
            else:
                unseen.append(Found(message, delivery, mark))
        return unseen


def no_such_page() -> MessengerError:
    return MessengerError("That is not where a page ended. Start from the first page.")


async def open_reader(
    transport: Transport, place: Place, matcher: Matcher, newest_first: bool, after: str
) -> Reader:
    if isinstance(transport, CanSift):
        if not (at := _POSITION.fullmatch(after)) and after:
            raise no_such_page()
        sieve = matcher.sieve(place, newest_first, (int(at[1]), int(at[2])) if at else None)
        return _Sifting(place, await transport.sift(place.queue, sieve), matcher, after)
    if isinstance(transport, CanBrowse):
        return _InOrder(place, await transport.browse(place.queue), matcher, after)
    raise TransportError(f"The transport {place.transport!r} cannot list messages.")
