"""The transport over a queue table, for any database with a blocking DB-API driver."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from pydantic import Field

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.threads import ThreadPool, wait_for_event
from messenger.transport import (
    Counts,
    Delivery,
    Packet,
    Position,
    Sieve,
    TransportConfig,
    TransportOptions,
)
from messenger.units import LONGEST, Seconds
from messenger_transports.patience import ADMIN_TIMEOUT, REPLY_TIMEOUT, FetchTimeout, send_timeout
from messenger_transports.sql.database import CommitUnknown, Database, SqlCursor
from messenger_transports.sql.schema import Schema
from messenger_transports.sql.table import QueueTable

# A queue that was lately in use is polled most often.
_SHORTEST_POLL = 0.01
_LONGEST_POLL = 0.15
_POLL_PER_IDLE_SECOND = 0.1
# For lapsed leases, and rows that nobody announced.
_POLL_WHILE_LISTENING = 0.2
_CLOSE_TIMEOUT = 2.0
# A call that is ended at its deadline may know that it wrote nothing. Let it say so.
_GRACE = 0.25


class SqlOptions(TransportOptions):
    # The one thing that is written into statements, so it can be nothing but a plain name.
    table_name: str = Field(default="messenger_queue", pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,49}$")
    queue_name: str | None = None
    """Symfony's way to name the one queue."""
    redeliver_timeout: Seconds | None = Field(default=None, gt=0)
    """Symfony's name for `lease`."""


class SqlTransport:
    max_delay = LONGEST
    table_class = QueueTable

    def __init__(
        self, config: TransportConfig, options: SqlOptions, database: Database, *, is_server: bool
    ) -> None:
        if options.queue_name:
            self.queues = [options.queue_name]
        elif is_server or options.queues is not None:
            self.queues = config.server_queue_names(options)
        else:
            self.queues = config.queue_names(options)
        self.lease = options.redeliver_timeout or options.lease
        self.table = self.table_class(options.table_name, database.dialect, self.lease)
        self._database = database
        self._schema = Schema(
            database, options.table_name, database.dialect.create, options.auto_setup
        )
        self._threads: ThreadPool | None = None
        self._turn = asyncio.Lock()

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        deadline = monotonic() + timeout
        try:
            await self.run(partial(self._insert, packets), send_timeout(packets, timeout))
        except CommitUnknown as error:
            return [OutcomeUnknown(str(error), packet.id) for packet in packets]
        except MessageRejected as error:
            if len(packets) == 1:
                return [error]
            return [await self._send_alone(packet, deadline) for packet in packets]
        return [None] * len(packets)

    def try_send(self, packet: Packet, timeout: float) -> bool:
        deadline = monotonic() + send_timeout([packet], timeout)
        try:
            self._schema.transact(partial(self._insert, [packet]), deadline, writes=True)
        except CommitUnknown as error:
            raise OutcomeUnknown(str(error), packet.id) from None
        return True

    def _insert(self, packets: Sequence[Packet], cursor: SqlCursor) -> None:
        self.table.insert(packets, self.queues[0], cursor)

    def listen(self, queue: str, news: asyncio.Event) -> bool:
        """Have the event set whenever the queue is sent to. False while that cannot be done."""
        return False

    async def _send_alone(self, packet: Packet, deadline: float) -> TransportError | None:
        try:
            return (await self.send([packet], deadline - monotonic()))[0]
        except TransportError as error:
            return error

    async def receiver(self, queue: str) -> SqlReceiver:
        await self.run(partial(self.table.next_due, queue), writes=False)
        return SqlReceiver(self, queue)

    async def setup(self) -> None:
        deadline = monotonic() + ADMIN_TIMEOUT
        await self._in_turn(partial(self._schema.create, deadline), deadline)

    def setup_sql(self) -> list[str]:
        return self._schema.statements()

    async def count(self, queue: str) -> Counts:
        return await self.run(partial(self.table.count, queue), writes=False)

    async def purge(self, queue: str) -> int:
        total = 0
        while purged := await self.run(partial(self.table.purge_some, queue)):
            total += purged
        return total

    async def browse(self, queue: str) -> SqlBrowser:
        return await self.sift(queue, Sieve())

    async def sift(self, queue: str, sieve: Sieve) -> SqlBrowser:
        return SqlBrowser(self, queue, sieve, await self.run(self.table.last_id, writes=False))

    async def close(self) -> None:
        if self._threads is None and not self._schema.is_checked:
            return
        with suppress(TransportError):
            await self._in_turn(self._database.close, monotonic() + _CLOSE_TIMEOUT)
        if self._threads:
            self._threads.close()
        self._threads, self._schema.is_checked = None, False

    async def run[T](
        self,
        work: Callable[[SqlCursor], T],
        timeout: float = ADMIN_TIMEOUT,
        *,
        writes: bool = True,
        alone: bool = False,
    ) -> T:
        deadline = monotonic() + timeout
        transact = partial(self._schema.transact, work, deadline, writes, alone)
        return await self._in_turn(transact, deadline)

    async def _in_turn[T](self, function: Callable[[], T], deadline: float) -> T:
        """Calls wait here, not in the thread's queue, so that one that times out never runs."""
        try:
            async with asyncio.timeout(deadline - monotonic()):
                await self._turn.acquire()
        except TimeoutError:
            raise TransportUnavailable("The database stayed busy for too long.") from None
        call = asyncio.create_task(self._on_thread(function))
        call.add_done_callback(self._end_turn)
        await asyncio.wait([call], timeout=deadline - monotonic() + _GRACE)
        if not call.done():
            raise CommitUnknown("The database did not answer in time.")
        return call.result()

    def _end_turn(self, call: asyncio.Task[Any]) -> None:
        self._turn.release()
        if not call.cancelled():
            call.exception()  # Its caller may have stopped waiting.

    async def _on_thread[T](self, function: Callable[[], T]) -> T:
        self._threads = self._threads or ThreadPool(1, "messenger-sql")
        return await self._threads.run(function)


class SqlReceiver:
    def __init__(self, transport: SqlTransport, queue: str) -> None:
        self._run = transport.run
        self._table = transport.table
        self._listen = transport.listen
        self._queue = queue
        self._news = asyncio.Event()
        self._is_stopped = False
        self._is_busy = False
        self._claimed_at = 0.0
        self._timeout = FetchTimeout()

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        next_due = partial(self._table.next_due, self._queue)
        while prefetch and not self._is_stopped:
            # An idle worker only reads, so that it never keeps a writer waiting.
            is_likely = self._is_busy or self._news.is_set()
            self._news.clear()
            due_in = 0 if is_likely else await self._run(next_due, REPLY_TIMEOUT, writes=False)
            if due_in <= 0 and (claimed := await self._claim(limit)):
                return claimed
            if (remaining := deadline - monotonic()) <= 0:
                break
            if not is_likely:  # Or else look at once for what is due next.
                await wait_for_event(self._news, min(self._pause(due_in), remaining))
        return []

    def _pause(self, due_in: float) -> float:
        if self._listen(self._queue, self._news):
            pause = _POLL_WHILE_LISTENING
        else:
            idle_for = monotonic() - self._claimed_at
            pause = min(_SHORTEST_POLL + idle_for * _POLL_PER_IDLE_SECOND, _LONGEST_POLL)
        return min(pause, due_in if due_in > 0 else _SHORTEST_POLL)

    async def _claim(self, limit: int) -> list[Delivery]:
        claim = partial(self._table.claim, self._queue, limit)
        self._is_busy = False
        with self._timeout.attempt() as timeout:
            claimed = await self._run(claim, timeout, alone=self._table.claims_alone)
        if claimed:
            self._is_busy, self._claimed_at = len(claimed) == limit, monotonic()
        return claimed

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(self._table.delete, deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(self._table.release, deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(self._table.extend, deliveries)

    async def _settle(
        self, how: Callable[[Sequence[Delivery], SqlCursor], None], deliveries: Sequence[Delivery]
    ) -> None:
        # A transaction that a dead link left open would keep the next try from these rows.
        await self._run(partial(how, deliveries), REPLY_TIMEOUT, alone=True)

    async def stop(self) -> None:
        self._is_stopped = True
        self._news.set()

    async def close(self) -> None:
        """What is still held comes back when its lease ends."""


class SqlBrowser:
    def __init__(self, transport: SqlTransport, queue: str, sieve: Sieve, last_id: int) -> None:
        self._run = transport.run
        self._table = transport.table
        self._queue = queue
        self._last_id = last_id
        self._sieve: Sieve | None = sieve
        self._latest: dict[Delivery, Position] = {}

    async def read(self, limit: int) -> list[Delivery]:
        if (sieve := self._sieve) is None:
            return []
        page = partial(self._table.page, self._queue, sieve, self._last_id, limit)
        self._latest, reached = await self._run(page, writes=False)
        self._sieve = replace(sieve, after=reached) if reached else None
        return list(self._latest)

    def reached(self) -> Position | None:
        return self._sieve.after if self._sieve else None

    def position_of(self, delivery: Delivery) -> Position:
        return self._latest[delivery]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            await self._run(partial(self._table.delete, deliveries))

    async def close(self) -> None:
        """It holds nothing."""
