"""What is stored of a batch, and the rules by which it changes. Format version 1."""

from collections.abc import Callable
from enum import IntEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

from messenger.stamps import Failure

PAGE = 2048

CATCH, THEN, FINALLY = "catch", "then", "finally"
# Not the user's callbacks, but owed in the same way: telling the chain or the batch around this
# one that it may go on, or that it may not.
PROCEED, STOP = "proceed", "stop"


class Mark(IntEnum):
    """A member's state: one byte of a page."""

    PENDING = ord(".")
    SUCCEEDED = ord("s")
    FAILED = ord("f")
    SKIPPED = ord("k")


_PENDING, _SKIPPED = bytes([Mark.PENDING]), bytes([Mark.SKIPPED])


class Feed(BaseModel):
    """Members that are counted in the total, and that someone may still be sending."""

    model_config = ConfigDict(defer_build=True)

    start: int
    end: int
    deadline: float
    """When its sender counts as dead."""
    by_member: int | None = None


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    v: Literal[1]
    id: str
    name: str = ""
    allow_failures: bool = False
    parent: tuple[str, int] | None = None
    """The batch that it is in, and its place there."""
    callbacks: list[str] = []
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    skipped: int = 0
    created_at: float
    cancelled_at: float | None = None
    finished_at: float | None = None
    expires_at: float | None = None
    """When all its keys go. None until it has finished, and while it owes a callback."""
    is_stopped: bool = False
    """Cancelled by hand or left incomplete, which no replay can mend."""
    failure: Failure | None = None
    feeds: dict[str, Feed] = {}
    fired: list[str] = []
    owed: dict[str, float] = {}
    """Callbacks not yet known to be sent, each with the time when another process may take over."""

    @property
    def needs_watching(self) -> bool:
        return bool(self.owed or self.feeds)

    @property
    def has_succeeded(self) -> bool:
        return bool(self.finished_at) and self.succeeded == self.total and not self.is_stopped


class Sheet:
    """A record and its pages, being changed."""

    def __init__(self, record: Record, read_page: Callable[[int], bytes], now: float) -> None:
        self.record = record
        self.now = now
        self.pages: dict[int, bytearray] = {}
        """Those that have been looked at."""
        self.due: list[str] = []
        """The callbacks that whoever commits this change has to send."""
        self._read_page = read_page

    def mark_of(self, member: int) -> int:
        return self._page(member // PAGE)[member % PAGE]

    def count(self, member: int, mark: Mark, failure: Failure | None = None) -> None:
        """Each member counts once, except that a replay turns a failure into a success."""
        record, was = self.record, self.mark_of(member)
        if was == Mark.FAILED and mark is Mark.SUCCEEDED:
            record.failed -= 1
            if not (record.failed or record.skipped or record.is_stopped):
                record.cancelled_at = None
        elif was != Mark.PENDING or member >= record.total or record.finished_at:
            return
        self.pages[member // PAGE][member % PAGE] = mark
        if mark is Mark.SUCCEEDED:
            record.succeeded += 1
        elif mark is Mark.SKIPPED:
            record.skipped += 1
        else:
            record.failed += 1
            record.failure = record.failure or failure
        if mark is Mark.SKIPPED or (mark is Mark.FAILED and not record.allow_failures):
            record.cancelled_at = record.cancelled_at or self.now
        for name in [name for name, feed in record.feeds.items() if feed.by_member == member]:
            feed = record.feeds.pop(name)
            self._skip_pending(feed.start, feed.end)

    def cancel(self, *, force: bool = False) -> None:
        record = self.record
        if record.finished_at is None:
            record.cancelled_at, record.is_stopped = record.cancelled_at or self.now, True
            if force:
                record.feeds.clear()
                self._skip_pending(0, record.total)

    def abandon(self, name: str, reason: str, *, all_sent: bool = False) -> None:
        """The feed broke off. Unless `all_sent`, its members may never come, so none is awaited."""
        record = self.record
        if feed := record.feeds.pop(name, None):
            self.cancel()
            record.failure = record.failure or Failure(id=record.id, type="batch", error=reason)
            if not all_sent:
                self._skip_pending(feed.start, feed.end)

    def settle(self, lease: float, keep: float) -> None:
        """Finish the batch if it is over, and owe each callback whose time has come, once."""
        record = self.record
        ended = record.succeeded + record.failed + record.skipped
        if is_over := ended == record.total and not record.feeds:
            record.finished_at = record.finished_at or self.now
        goes_on = is_over and not record.cancelled_at
        for name, has_come in (
            (CATCH, record.failure is not None),
            (THEN, record.has_succeeded),
            (FINALLY, is_over),
            (PROCEED, goes_on),
            (STOP, is_over and not goes_on),
        ):
            if has_come and name in record.callbacks and name not in record.fired:
                record.fired.append(name)
                self.due.append(name)
        record.owed.update(dict.fromkeys(self.due, self.now + lease))
        is_at_rest = is_over and not record.owed
        record.expires_at = (record.expires_at or self.now + keep) if is_at_rest else None

    def _page(self, number: int) -> bytearray:
        if number not in self.pages:
            self.pages[number] = unpacked(self._read_page(number))
        return self.pages[number]

    def _skip_pending(self, start: int, end: int) -> None:
        for first in range(start - start % PAGE, end, PAGE):
            page, span = self._page(first // PAGE), slice(max(start - first, 0), end - first)
            self.record.skipped += page[span].count(_PENDING)
            page[span] = page[span].replace(_PENDING, _SKIPPED)


def packed(page: bytearray) -> bytes:
    return bytes(page.rstrip(_PENDING))


def unpacked(stored: bytes) -> bytearray:
    return bytearray(stored.ljust(PAGE, _PENDING))
