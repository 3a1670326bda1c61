"""`beanstalkd://`, on greenstalk. Each queue is a tube.

A job, in format version 1, is one line of JSON, `{"id": ..., "headers": {...}}`, then the body.
"""

import asyncio
import json
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import ceil
from time import monotonic
from typing import Any

import greenstalk

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.threads import wait_for_event
from messenger.transport import Counts, Delivery, Packet, TransportConfig, TransportOptions
from messenger_transports.line import Line, require_one_host

Client = greenstalk.Client[bytes]

_VALID_NAME = re.compile(r"[A-Za-z0-9_+/;.$()][A-Za-z0-9_+/;.$()-]{0,195}")
_OLDEST_VERSION = (1, 12)
_POLL_INTERVAL = 0.05


class BeanstalkdOptions(TransportOptions):
    tube_name: str | None = None
    """Symfony's way to name the one queue."""


class _Line(Line[Client]):
    def __init__(self, address: tuple[str, int], tube: str = greenstalk.DEFAULT_TUBE) -> None:
        super().__init__(f"beanstalkd at {address[0]}:{address[1]}", (greenstalk.Error,))
        self._address = address
        self._tube = tube

    def prepare(self, client: Client | None, timeout: float) -> Client:
        if client is None:
            self._socket = socket.create_connection(self._address, timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = greenstalk.Client(self._socket, encoding=None, use=self._tube)
        self._socket.settimeout(timeout)
        return client

    def disconnect(self, client: Client) -> None:
        client.close()


def _delivery(job: greenstalk.Job[bytes]) -> Delivery:
    head, _, body = job.body.partition(b"\n")
    with suppress(ValueError, RecursionError):
        match json.loads(head):
            case {"id": str(message_id), "headers": dict(headers)}:
                return Delivery(message_id, body, headers, job)
    return Delivery(None, job.body, {}, job)  # Another program's job is handed on, to be parked.


def _reserve(limit: int, client: Client) -> list[Delivery]:
    """Not `reserve`, which needs a timeout: 1.12 drops its timers when others are talking to it."""
    deliveries: list[Delivery] = []
    with suppress(greenstalk.NotFoundError):
        while len(deliveries) < limit:
            job = client.peek_ready()
            with suppress(greenstalk.NotFoundError):  # Another worker was quicker.
                deliveries.append(_delivery(client.reserve_job(job.id)))
    return deliveries


def _tube_stats(tube: str, client: Client) -> Any:
    try:
        return client.stats_tube(tube)
    except greenstalk.NotFoundError:
        return dict.fromkeys(
            ("current-jobs-ready", "current-jobs-delayed", "current-jobs-reserved"), 0
        )


class BeanstalkdTransport:
    max_delay = 365 * 86400.0
    # A job's lease is its sender's, which may be shorter than ours. So renew as for the shortest.
    lease = 2

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(BeanstalkdOptions)
        require_one_host(config)
        if config.dsn.path.strip("/"):
            raise config.error("name the tube with ?tube_name=, not in the DSN's path", "dsn")
        self.queues = (
            [options.tube_name] if options.tube_name else config.server_queue_names(options)
        )
        for queue in self.queues:
            if not _VALID_NAME.fullmatch(queue):
                raise config.error(f"{queue!r} cannot be a tube: use letters, digits and _+/;.$()-")
        self._time_to_run = max(self.lease, ceil(options.lease))
        self._address = (config.dsn.host or "localhost", config.dsn.port or 11300)
        self._line = _Line(self._address)

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        results: list[TransportError | None] = []
        try:
            await self._line.run(partial(self._put, packets, results), timeout)
        except TransportUnavailable as error:
            results += [error] * (len(packets) - len(results))
        return results

    async def receiver(self, queue: str) -> BeanstalkdReceiver:
        line = _Line(self._address, queue)
        version = str((await line.run(greenstalk.Client.stats))["version"])
        if (0,) < tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_VERSION:
            await line.close()
            raise TransportError(
                f"{line.name} is version {version}. Messenger needs 1.12 or later."
            )
        return BeanstalkdReceiver(line)

    async def risks(self) -> list[str]:
        if (await self._line.run(greenstalk.Client.stats))["binlog-current-index"]:
            return []
        return [f"{self._line.name} keeps its jobs in memory only. Start it with -b FOLDER -f0."]

    async def count(self, queue: str) -> Counts:
        stats = await self._line.run(partial(_tube_stats, queue))
        return Counts(
            *(stats[f"current-jobs-{state}"] for state in ("ready", "delayed", "reserved"))
        )

    async def purge(self, queue: str) -> int:
        def purge_all(client: Client) -> int:
            client.use(queue)
            purged = 0
            for peek in (client.peek_ready, client.peek_delayed):
                with suppress(greenstalk.NotFoundError):
                    while job := peek():
                        with suppress(greenstalk.NotFoundError):  # A worker has just taken it.
                            client.delete(job)
                            purged += 1
            return purged

        return await self._line.run(purge_all)

    async def browse(self, queue: str) -> BeanstalkdCursor:
        return BeanstalkdCursor(_Line(self._address, queue), (await self.count(queue)).ready or 0)

    async def close(self) -> None:
        await self._line.close()

    def _put(
        self, packets: Sequence[Packet], results: list[TransportError | None], client: Client
    ) -> None:
        # Asking first also finds a dead connection while nothing is in doubt yet.
        largest = client.stats()["max-job-size"]
        tube = None
        for packet in packets:
            head = json.dumps({"id": packet.id, "headers": packet.headers}, ensure_ascii=False)
            job = head.encode(errors="backslashreplace") + b"\n" + packet.body
            if len(job) + packet.spare_bytes > largest:
                room = f"{largest - packet.spare_bytes:,} bytes"
                results.append(
                    MessageRejected(f"{self._line.name} has room for {room}. Raise its -z.")
                )
                continue
            if tube != (tube := packet.queue or self.queues[0]):
                client.use(tube)
            results.append(OutcomeUnknown(f"{self._line.name} did not confirm the job.", packet.id))
            try:
                client.put(job, delay=ceil(packet.delay), ttr=self._time_to_run)
            except greenstalk.BeanstalkdError as error:
                results[-1] = MessageRejected(f"{self._line.name} said {type(error).__name__}.")
            else:
                results[-1] = None


class BeanstalkdReceiver:
    def __init__(self, line: _Line) -> None:
        self._line = line
        self._stopped = asyncio.Event()

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        while prefetch and not self._stopped.is_set():
            deliveries = await self._line.run(partial(self._hold, limit))
            if deliveries or (remaining := deadline - monotonic()) <= 0:
                return deliveries
            await wait_for_event(self._stopped, min(_POLL_INTERVAL, remaining))
        return []

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._line.run(partial(self._each, greenstalk.Client.delete, deliveries, False))

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._line.run(partial(self._each, greenstalk.Client.release, deliveries, False))

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._line.run(partial(self._each, greenstalk.Client.touch, deliveries, True))

    async def stop(self) -> None:
        self._stopped.set()

    async def close(self) -> None:
        await self._line.close()

    def _hold(self, limit: int, client: Client) -> list[Delivery]:
        deliveries = _reserve(limit, client)
        for delivery in deliveries:
            stats: Any = client.stats_job(delivery.receipt)
            delivery.returns = stats["reserves"] - stats["releases"] - 1
        self._line.held.update(deliveries)
        return deliveries

    def _each(
        self,
        command: Callable[[Client, Any], None],
        deliveries: Sequence[Delivery],
        keep: bool,
        client: Client,
    ) -> None:
        for delivery in deliveries:
            if delivery in self._line.held:
                try:
                    command(client, delivery.receipt)
                except greenstalk.NotFoundError:
                    delivery.lost = True
                if delivery.lost or not keep:
                    self._line.held.discard(delivery)


class BeanstalkdCursor:
    """Reserves what it reads, which is the only way to see past a tube's first job."""

    def __init__(self, line: _Line, count: int) -> None:
        self._line = line
        self._unread = count
        self._seen: set[int] = set()

    async def read(self, limit: int) -> list[Delivery]:
        while self._unread > 0:
            reserved = await self._line.run(partial(_reserve, min(limit, self._unread)))
            # In a long pass, the first jobs' leases end and they come round again.
            page = [delivery for delivery in reserved if delivery.receipt.id not in self._seen]
            self._seen.update(delivery.receipt.id for delivery in page)
            self._unread -= len(page)
            if page or not reserved:
                return page
        return []

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._for_ids(greenstalk.Client.delete, [d.receipt.id for d in deliveries])

    async def close(self) -> None:
        with suppress(TransportError):  # Hanging up does the same, but not before we return.
            await self._for_ids(greenstalk.Client.release, list(self._seen))
        await self._line.close()

    async def _for_ids(self, command: Callable[[Client, Any], None], ids: list[int]) -> None:
        def each(client: Client) -> None:
            for job_id in ids:
                with suppress(greenstalk.NotFoundError):
                    command(client, greenstalk.Job(job_id, b""))

        if ids:
            await self._line.run(each)
