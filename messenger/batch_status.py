"""A batch as users see it: its counts at one moment, and what they can do to it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from messenger.stamps import Failure
from messenger.steps import Members


class BatchActions(Protocol):
    def find(self, id: str) -> BatchStatus | None: ...
    async def afind(self, id: str) -> BatchStatus | None: ...
    def cancel(self, id: str, *, force: bool = False) -> BatchStatus: ...
    async def acancel(self, id: str, *, force: bool = False) -> BatchStatus: ...
    def add(self, id: str, members: Members) -> None: ...
    async def aadd(self, id: str, members: Members) -> None: ...


@dataclass(frozen=True)
class BatchStatus:
    id: str
    name: str
    total: int
    succeeded: int
    """Those that were discarded, or refused as duplicates, count here too."""
    failed: int
    skipped: int
    """Not run, or not to its end, because the batch was cancelled."""
    created_at: datetime
    cancelled_at: datetime | None
    finished_at: datetime | None
    failure: Failure | None
    """The first."""
    actions: BatchActions = field(repr=False, compare=False)
    parent: tuple[str, int] | None = None
    """The id of the batch that it is in, and its place there."""

    @property
    def processed(self) -> int:
        """Those that have ended, in whichever way."""
        return self.succeeded + self.failed + self.skipped

    @property
    def pending(self) -> int:
        return self.total - self.processed

    @property
    def progress(self) -> int:
        """From 0 to 100, and 100 only when it has finished."""
        return 100 if self.finished else min(99, 100 * self.processed // max(self.total, 1))

    @property
    def finished(self) -> bool:
        return self.finished_at is not None

    @property
    def cancelled(self) -> bool:
        return self.cancelled_at is not None

    @property
    def state(self) -> str:
        """In a word: running, cancelling, cancelled, failed or succeeded."""
        if not self.finished:
            return "cancelling" if self.cancelled else "running"
        if self.failed:
            return "failed"
        return "cancelled" if self.skipped or self.cancelled else "succeeded"

    def fresh(self) -> BatchStatus:
        """As it is now."""
        return self.actions.find(self.id) or self

    async def afresh(self) -> BatchStatus:
        return await self.actions.afind(self.id) or self

    def cancel(self, *, force: bool = False) -> BatchStatus:
        """Skip the members that have not started. With `force`, finish without waiting for any."""
        return self.actions.cancel(self.id, force=force)

    async def acancel(self, *, force: bool = False) -> BatchStatus:
        return await self.actions.acancel(self.id, force=force)

    def add(self, members: Members) -> None:
        """Raises `BatchError` if it has finished."""
        self.actions.add(self.id, members)

    async def aadd(self, members: Members) -> None:
        await self.actions.aadd(self.id, members)
