"""The transport over a queue table, for any database with a blocking DB-API driver."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from pydantic import Field

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.threads import ThreadPool, wait_for_event
from messenger.transport import Counts, Delivery, Packet, TransportConfig, TransportOptions
from messenger.units import LONGEST, Seconds
from messenger_transports.sql.database import CommitUnknown, Database, SqlCursor
from messenger_transports.sql.schema import Schema
from messenger_transports.sql.table import QueueTable

T = TypeVar("T")

_TIMEOUT = 10.0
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

    def __init__(
        self, config: TransportConfig, options: SqlOptions, database: Database, *, is_server: bool
    ) -> None:
        if options.queue_name:
            self.queues = [options.queue_name]
        elif is_server or options.queues is not None:
            self.queues = config.server_queue_names(options)
        else:
            self.queues = config.queue_names(options)
        self.poll_interval = database.dialect.poll_interval
        self.lease = options.redeliver_timeout or options.lease
        self.table = QueueTable(options.table_name, database.dialect, self.lease)
        self._database = database
        self._schema = Schema(
            database, options.table_name, database.dialect.create, options.auto_setup
        )
        self._threads: ThreadPool | None = None
        self._turn = asyncio.Lock()

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        deadline = monotonic() + timeout
        try:
            await self.run(partial(self.table.insert, packets, self.queues[0]), timeout)
        except CommitUnknown as error:
            return [OutcomeUnknown(str(error), packet.id) for packet in packets]
        except MessageRejected as error:
            if len(packets) == 1:
                return [error]
            return [await self._send_alone(packet, deadline) for packet in packets]
        return [None] * len(packets)

    async def _send_alone(self, packet: Packet, deadline: float) -> TransportError | None:
        try:
            return (await self.send([packet], deadline - monotonic()))[0]
        except TransportError as error:
            return error

    async def receiver(self, queue: str) -> "SqlReceiver":
        await self.run(partial(self.table.has_ready, queue), writes=False)
        return SqlReceiver(self, queue)

    async def setup(self) -> None:
        deadline = monotonic() + _TIMEOUT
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

    async def browse(self, queue: str) -> "SqlBrowser":
        return SqlBrowser(self, queue, await self.run(self.table.last_id, writes=False))

    async def close(self) -> None:
        if self._threads is None and not self._schema.is_checked:
            return
        with suppress(TransportError):
            await self._in_turn(self._database.close, monotonic() + _CLOSE_TIMEOUT)
        if self._threads:
            self._threads.close()
        self._threads, self._schema.is_checked = None, False

    async def run(
        self, work: Callable[[SqlCursor], T], timeout: float = _TIMEOUT, *, writes: bool = True
    ) -> T:
        deadline = monotonic() + timeout
        return await self._in_turn(partial(self._schema.transact, work, deadline, writes), deadline)

    async def _in_turn(self, function: Callable[[], T], deadline: float) -> T:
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

    async def _on_thread(self, function: Callable[[], T]) -> T:
        self._threads = self._threads or ThreadPool(1, "messenger-sql")
        return await self._threads.run(function)


class SqlReceiver:
    def __init__(self, transport: SqlTransport, queue: str) -> None:
        self._run = transport.run
        self._table = transport.table
        self._queue = queue
        self._poll_interval = transport.poll_interval
        self._stopped = asyncio.Event()
        self._is_busy = False

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        while prefetch and not self._stopped.is_set():
            # An idle worker only reads, so that it never keeps a writer waiting.
            has_ready = partial(self._table.has_ready, self._queue)
            if self._is_busy or await self._run(has_ready, writes=False):
                claimed = await self._run(partial(self._table.claim, self._queue, limit))
                self._is_busy = len(claimed) == limit
                if claimed:
                    return claimed
            if (remaining := deadline - monotonic()) <= 0:
                break
            await wait_for_event(self._stopped, min(self._poll_interval, remaining))
        return []

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._run(partial(self._table.delete, deliveries))

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._run(partial(self._table.release, deliveries))

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._run(partial(self._table.extend, deliveries))

    async def stop(self) -> None:
        self._stopped.set()

    async def close(self) -> None:
        """What is still held comes back when its lease ends."""


class SqlBrowser:
    def __init__(self, transport: SqlTransport, queue: str, last_id: int) -> None:
        self._run = transport.run
        self._table = transport.table
        self._queue = queue
        self._last_id = last_id
        self._position = (-1, 0)

    async def read(self, limit: int) -> list[Delivery]:
        page = partial(self._table.page, self._queue, self._position, self._last_id, limit)
        deliveries, self._position = await self._run(page, writes=False)
        return deliveries

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            await self._run(partial(self._table.delete, deliveries))

    async def close(self) -> None:
        """It holds nothing."""
