"""What is stored of a batch, and the rules by which it changes. Format version 1."""

from enum import IntEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

from messenger.stamps import Failure

PAGE = 2048

CATCH, THEN, FINALLY = "catch", "then", "finally"
# Not the user's callbacks, but owed in the same way: the next step of what the batch is a part of,
# the failure of that, and the start of the time for which the batch is kept.
PROCEED, STOP, SEAL = "proceed", "stop", "seal"


class Mark(IntEnum):
    """A member's state: one byte of a page."""

    PENDING = ord(".")
    SUCCEEDED = ord("s")
    FAILED = ord("f")
    SKIPPED = ord("k")


class Feed(BaseModel):
    """Members that are counted in the total, and that someone may still be sending."""

    model_config = ConfigDict(defer_build=True)

    start: int
    end: int
    deadline: float | None
    """When its sender counts as dead. None once all are sent."""
    by_member: int | None = None


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    v: Literal[1]
    id: str
    name: str = ""
    allow_failures: bool = False
    callbacks: list[str] = []
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    skipped: int = 0
    created_at: float
    cancelled_at: float | None = None
    finished_at: float | None = None
    is_stopped: bool = False
    """Cancelled by hand or left incomplete, which no replay can mend."""
    failure: Failure | None = None
    feeds: dict[str, Feed] = {}
    fired: list[str] = []
    owed: dict[str, float] = {}
    """Callbacks not yet known to be sent, each with the time when another process may take over."""

    @property
    def needs_watching(self) -> bool:
        return bool(self.owed) or any(feed.deadline for feed in self.feeds.values())


class Sheet:
    """A record and some of its pages, being changed."""

    def __init__(self, record: Record, pages: dict[int, bytearray], now: float) -> None:
        self.record = record
        self.pages = pages
        self.now = now
        self.due: list[str] = []
        """The callbacks that whoever commits this change has to send."""

    def mark_of(self, member: int) -> int:
        page, place = self.pages[member // PAGE], member % PAGE
        return page[place] if place < len(page) else Mark.PENDING

    def count(self, member: int, mark: Mark, failure: Failure | None = None) -> None:
        """Each member counts once, except that a replay turns a failure into a success."""
        record, was = self.record, self.mark_of(member)
        if was == Mark.FAILED and mark is Mark.SUCCEEDED:
            record.failed -= 1
        elif was != Mark.PENDING or member >= record.total:
            return
        page, place = self.pages[member // PAGE], member % PAGE
        page.extend(bytes([Mark.PENDING]) * (place + 1 - len(page)))
        page[place] = mark
        if mark is Mark.SUCCEEDED:
            record.succeeded += 1
        elif mark is Mark.SKIPPED:
            record.skipped += 1
        else:
            record.failed += 1
            record.failure = record.failure or failure
            if not record.allow_failures:
                record.cancelled_at = record.cancelled_at or self.now
        for name in [name for name, feed in record.feeds.items() if feed.by_member == member]:
            self._end_feed(name)

    def cancel(self, *, force: bool = False) -> None:
        record = self.record
        if record.finished_at is None:
            record.cancelled_at, record.is_stopped = record.cancelled_at or self.now, True
        if force:
            record.feeds.clear()
            for member in range(record.total):
                self.count(member, Mark.SKIPPED)

    def abandon(self, feed: str, reason: str) -> None:
        """Nobody knows which of its members were sent, so the batch can no longer succeed."""
        if feed in self.record.feeds:
            self.cancel()
            failure = Failure(id=self.record.id, type="batch", error=reason)
            self.record.failure = self.record.failure or failure
            self._end_feed(feed)

    def settle(self, lease: float) -> None:
        """Finish the batch if it is over, and owe each callback whose time has come, once."""
        record = self.record
        is_over = record.succeeded + record.failed + record.skipped == record.total and not any(
            feed.deadline for feed in record.feeds.values()
        )
        if is_over:
            record.finished_at = record.finished_at or self.now
        succeeded = is_over and record.succeeded == record.total and not record.is_stopped
        goes_on = succeeded or (is_over and record.allow_failures and not record.cancelled_at)
        for name, has_come in (
            (CATCH, record.failure is not None),
            (THEN, succeeded),
            (FINALLY, is_over),
            (PROCEED, goes_on),
            (STOP, is_over and not goes_on),
            (SEAL, is_over),
        ):
            if has_come and name not in record.fired and name in (*record.callbacks, SEAL):
                record.fired.append(name)
                self.due.append(name)
        record.owed.update(dict.fromkeys(self.due, self.now + lease))

    def _end_feed(self, name: str) -> None:
        if (feed := self.record.feeds.pop(name)).deadline:
            for member in range(feed.start, feed.end):
                self.count(member, Mark.SKIPPED)
