"""A worker's dealings with batches, joined up so that many members cost one round trip."""

import asyncio
from math import inf
from time import monotonic

from messenger.batch_status import BatchStatus
from messenger.loops import in_thread
from messenger.threads import Answer, answer_of_coroutine, resolve, unwrap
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
        self._waiting: dict[str, list[tuple[Count, asyncio.Future[Answer]]]] = {}
        self._writes: set[asyncio.Task[None]] = set()

    async def look(self, id: str) -> BatchStatus | None:
        fresh_since = monotonic() - _FRESH_FOR
        while True:
            at, cancellations, status = self._seen.get(id, (-inf, 0, None))
            if at >= fresh_since and cancellations == self._batches.cancellations:
                return status
            if (read := self._reads.get(id)) is None:
                read = self._reads[id] = asyncio.create_task(answer_of_coroutine(self._read(id)))
            unwrap(await asyncio.shield(read))

    async def count(self, id: str, count: Count) -> Sheet | None:
        """Of those that are committed together, one gets the sheet, and pays what is due."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        if id not in self._waiting:
            self._waiting[id] = []
            self._writes.add(task := asyncio.create_task(self._write(id)))
            task.add_done_callback(self._writes.discard)
        self._waiting[id].append((count, future))
        sheet: Sheet | None = unwrap(await future)
        return sheet

    async def _read(self, id: str) -> None:
        before, cancellations = self._seen.get(id), self._batches.cancellations
        try:
            status = await self._batches.afind(id)
        finally:
            del self._reads[id]
        if self._seen.get(id) is before:  # Or else a write has brought something newer.
            self._remember(id, cancellations, status)

    async def _write(self, id: str) -> None:
        while group := self._waiting[id]:
            self._waiting[id], cancellations = [], self._batches.cancellations
            counting = in_thread(self._ledger.count, id, [count for count, _ in group])
            sheet, error = await answer_of_coroutine(counting)
            if sheet:
                self._remember(id, cancellations, self._batches.status(sheet.record))
            resolve([(group[-1][1], (sheet, error)), *((f, (None, error)) for _, f in group)])
        del self._waiting[id]

    def _remember(self, id: str, cancellations: int, status: BatchStatus | None) -> None:
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        self._seen[id] = (monotonic(), cancellations, status)
