"""One page out of several places, and the bookmark that leads to the next."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from heapq import merge
from itertools import islice
from time import monotonic
from zlib import crc32

from messenger.errors import MessengerError
from messenger.failed.message import FailedMessage, Place
from messenger.failed.reader import Found, Reader
from messenger.transport import Position

Bookmark = dict[str, Position | None]
"""How far each place has been shown. None is to its end."""

_MARK = re.compile(r"([0-9a-f]{8})(?:-([0-9]{1,18})-([0-9]{1,18}))?")


@dataclass(frozen=True)
class FailedPage:
    messages: list[FailedMessage]
    next: str | None
    """Give it as `after` to read on. None if there is nothing more."""


def when(message: FailedMessage) -> datetime:
    return message.failed_at or datetime.min.replace(tzinfo=UTC)


def key_of(place: Place) -> str:
    return f"{crc32(repr((place.transport, place.queue)).encode()):08x}"


def read_bookmark(text: str | None) -> Bookmark:
    marks: Bookmark = {}
    for part in text.split(".") if text else ():
        if not (mark := _MARK.fullmatch(part)):
            raise MessengerError("That is not where a page ended. Start from the first page.")
        marks[mark[1]] = (int(mark[2]), int(mark[3])) if mark[2] else None
    return marks


async def fill_page(
    readers: Sequence[Reader], marks: Bookmark, limit: int, deadline: float
) -> FailedPage:
    found: dict[Reader, list[Found]] = {reader: [] for reader in readers}
    reading = list(readers)
    while reading := [each for each in reading if len(found[each]) <= limit and not each.is_done]:
        for reader in reading:
            found[reader] += await reader.read()
        # Skipping to a position in an unsearchable place is no progress, so it is never cut short.
        if monotonic() > deadline:
            reading = [r for r in reading if r.cursor.reached() == marks.get(key_of(r.place))]
    queues = ([(reader, each) for each in found[reader]] for reader in readers)
    shown = list(islice(merge(*queues, key=lambda it: when(it[1].message), reverse=True), limit))
    last, marks = dict(shown), dict(marks)
    for reader in readers:
        if not found[reader] or last.get(reader) is found[reader][-1]:
            marks[key_of(reader.place)] = None if reader.is_done else reader.cursor.reached()
        elif reader in last:
            marks[key_of(reader.place)] = last[reader].position
    is_over = all(marks.get(key_of(reader.place), ()) is None for reader in readers)
    bookmark = ".".join("-".join((key, *map(str, at or ()))) for key, at in marks.items())
    return FailedPage([each.message for _, each in shown], None if is_over else bookmark)
