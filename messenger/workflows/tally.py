"""A worker's dealings with batches, joined up so that many members cost one round trip."""

import asyncio
from math import inf
from time import monotonic

from messenger.batch_status import BatchStatus
from messenger.loops import in_thread
from messenger.threads import Answer, answer_of_coroutine, unwrap
from messenger.workflows.batches import Batches
from messenger.workflows.ledger import Count, Ledger
from messenger.workflows.record import Sheet

# A member may start this long after another process has cancelled its batch.
_FRESH_FOR = 0.1
_MOST_REMEMBERED = 1000


class Tally:
    def __init__(self, ledger: Ledger, batches: Batches) -> None:
        self._ledger = ledger
        self._batches = batches
        self._seen: dict[str, tuple[float, int, BatchStatus | None]] = {}
        self._reads: dict[str, asyncio.Task[Answer]] = {}
        self._gathering: dict[str, tuple[list[Count], asyncio.Future[Answer]]] = {}
        self._writes: dict[str, asyncio.Task[None]] = {}
        self._unpaid: list[tuple[float, Sheet]] = []

    async def look(self, id: str) -> BatchStatus | None:
        fresh_since = monotonic() - _FRESH_FOR
        while True:
            at, cancellations, status = self._seen.get(id, (-inf, 0, None))
            if at >= fresh_since and cancellations == self._batches.cancellations:
                return status
            if (read := self._reads.get(id)) is None:
                read = self._reads[id] = asyncio.create_task(answer_of_coroutine(self._read(id)))
            unwrap(await asyncio.shield(read))

    def join(self, id: str, count: Count) -> asyncio.Future[Answer]:
        """Have it committed with others. The answer is True if no callback came due for them."""
        if (group := self._gathering.get(id)) is None:
            group = self._gathering[id] = ([], asyncio.get_running_loop().create_future())
            if id not in self._writes:
                self._writes[id] = asyncio.create_task(self._write(id))
        group[0].append(count)
        return group[1]

    async def count(self, id: str, count: Count) -> Sheet | None:
        """It may give a sheet with callbacks that are due, for the caller to pay."""
        unwrap(await asyncio.shield(self.join(id, count)))
        # What has waited too long is left to whoever takes it over, or both would send it.
        since = monotonic() - self._ledger.storage.lease / 2
        self._unpaid = [(at, sheet) for at, sheet in self._unpaid if at > since]
        for index, (_, sheet) in enumerate(self._unpaid):
            if sheet.record.id == id:
                return self._unpaid.pop(index)[1]
        return None

    async def _read(self, id: str) -> None:
        before, cancellations = self._seen.get(id), self._batches.cancellations
        try:
            status = await self._batches.afind(id)
        finally:
            del self._reads[id]
        if self._seen.get(id) is before:  # Or else a write has brought something newer.
            self._remember(id, cancellations, status)

    async def _write(self, id: str) -> None:
        while group := self._gathering.pop(id, None):
            cancellations = self._batches.cancellations
            sheet, error = await answer_of_coroutine(in_thread(self._ledger.count, id, group[0]))
            if sheet:
                self._remember(id, cancellations, self._batches.status(sheet.record))
                if sheet.due:
                    self._unpaid.append((monotonic(), sheet))
            group[1].set_result((not (error or (sheet and sheet.due)), error))
        del self._writes[id]

    def _remember(self, id: str, cancellations: int, status: BatchStatus | None) -> None:
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        self._seen[id] = (monotonic(), cancellations, status)
