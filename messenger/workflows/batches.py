"""`bus.batches`: looking batches up, and changing them from outside."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from messenger.batch_status import BatchStatus
from messenger.envelope import MAX_ID_BYTES
from messenger.loops import in_thread, run_blocking
from messenger.steps import Addition, Members
from messenger.workflows.ledger import Ledger, no_such_batch
from messenger.workflows.record import Record, Sheet


class Batches:
    def __init__(
        self,
        ledger: Ledger,
        dispatch: Callable[[Addition], Awaitable[object]],
        pay: Callable[[Sheet], Awaitable[None]],
    ) -> None:
        self.cancellations = 0
        """By this process. What it has read of a batch is out of date when this changes."""
        self._ledger = ledger
        self._dispatch = dispatch
        self._pay = pay

    def find(self, id: str) -> BatchStatus | None:
        """One read. None if there is no such batch, or it has been pruned."""
        self._ledger.storage.require("A batch")
        record = self._ledger.find(id) if _is_an_id(id) else None
        return self.status(record) if record else None

    async def afind(self, id: str) -> BatchStatus | None:
        return await in_thread(self.find, id)

    def newest(self, limit: int = 50) -> list[BatchStatus]:
        self._ledger.storage.require("A batch")
        return list(map(self.status, self._ledger.newest(limit)))

    async def anewest(self, limit: int = 50) -> list[BatchStatus]:
        return await in_thread(self.newest, limit)

    def cancel(self, id: str, *, force: bool = False) -> BatchStatus:
        return run_blocking(self.acancel(id, force=force))

    async def acancel(self, id: str, *, force: bool = False) -> BatchStatus:
        if await self.afind(id) is None:
            raise no_such_batch(id)
        sheet = await in_thread(lambda: self._ledger.cancel(id, force=force))
        self.cancellations += 1
        if sheet.due:
            await self._pay(sheet)
        return self.status(sheet.record)

    def add(self, id: str, members: Members) -> None:
        run_blocking(self.aadd(id, members))

    async def aadd(self, id: str, members: Members) -> None:
        await self._dispatch(Addition(id, members))

    def status(self, record: Record) -> BatchStatus:
        return BatchStatus(
            id=record.id,
            name=record.name,
            total=record.total,
            succeeded=record.succeeded,
            failed=record.failed,
            skipped=record.skipped,
            created_at=datetime.fromtimestamp(record.created_at, UTC),
            cancelled_at=_instant(record.cancelled_at),
            finished_at=_instant(record.finished_at),
            failure=record.failure,
            actions=self,
            parent=record.parent,
        )


def _is_an_id(text: str) -> bool:
    return text.isprintable() and len(text.encode()) <= MAX_ID_BYTES


def _instant(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
