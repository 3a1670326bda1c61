"""One page out of several places, and the bookmark that leads to the next."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from heapq import merge
from itertools import islice
from time import monotonic
from zlib import crc32

from messenger.failed.message import FailedMessage, Place
from messenger.failed.reader import Found, Reader, no_such_page

Bookmark = dict[str, str]
"""A reader's mark for each place, by the place's key."""

ENDED = "_"
_MARK = re.compile(r"([0-9a-f]{8})([\w-]*)", re.ASCII)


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
            raise no_such_page()
        marks[mark[1]] = mark[2]
    return marks


async def fill_page(
    readers: Sequence[Reader], marks: Bookmark, limit: int, deadline: float
) -> FailedPage:
    found: dict[Reader, list[Found]] = {reader: [] for reader in readers}
    reading = list(readers)
    while reading := [each for each in reading if len(found[each]) <= limit and not each.is_done]:
        for reader in reading:
            found[reader] += await reader.read()
        if monotonic() > deadline:  # The others would only begin again from the front.
            reading = [reader for reader in reading if not reader.place.is_searchable]
    queues = ([(reader, each) for each in found[reader]] for reader in readers)
    page = list(islice(merge(*queues, key=lambda it: when(it[1].message), reverse=True), limit))
    new = {}
    for reader in readers:
        shown = [each for source, each in page if source is reader]
        is_all = len(shown) == len(found[reader])
        has_ended = is_all and reader.is_done
        new[key_of(reader.place)] = ENDED if has_ended else reader.mark_after(shown, is_all)
    is_over = set(new.values()) <= {ENDED}
    bookmark = ".".join(key + mark for key, mark in (marks | new).items())
    return FailedPage([each.message for _, each in page], None if is_over else bookmark)
