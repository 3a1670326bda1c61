"""Any kombu broker that confirms a publish and keeps a message until it is acknowledged.

kombu has no delay. In format version 1 a delayed message waits in `QUEUE.delayed` with the header
`messenger-due`, and workers turn that queue over, passing on what is due.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic, sleep, time
from typing import Any
from urllib.parse import quote

from amqp.exceptions import AMQPError, MessageNacked
from kombu import Connection, Producer, Queue
from kombu.exceptions import KombuError
from pydantic import Field

from messenger.errors import OutcomeUnknown, TransportError, TransportUnavailable
from messenger.threads import wait_for_event
from messenger.transport import (
    UNCOUNTED,
    Counts,
    Delivery,
    Packet,
    TransportConfig,
    TransportOptions,
    with_companions,
)
from messenger.units import LONGEST
from messenger_transports.line import Line, require_one_host

_DUE = "messenger-due"
_BROKER_HEADERS = ("x-delivery-count", "x-acquired-count")
# For RabbitMQ. Other brokers ignore these.
_QUEUE_ARGUMENTS = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_POLL_INTERVAL = 0.05
_TURN_INTERVAL = 0.5
_MOST_TURNED = 200
_PATIENCE = 2.0


class KombuOptions(TransportOptions):
    transport_options: dict[str, Any] = Field(default={}, repr=False)
    """Passed to kombu."""


def _waiting_room(queue: str) -> str:
    return f"{queue}.delayed"


class _Session:
    def __init__(self, connection: Any, may_declare: bool) -> None:
        self.connection = connection
        self.timeout = 0.0
        self._channel = connection.channel()
        self._may_declare = may_declare
        self._queues: dict[str, Any] = {}

    def queue(self, name: str, declare: bool = False) -> Any:
        if declare or name not in self._queues:
            queue = Queue(name, channel=self._channel, queue_arguments=_QUEUE_ARGUMENTS)
            queue.queue_declare(passive=not (declare or self._may_declare))
            self._queues[name] = queue
        return self._queues[name]

    def size(self, name: str) -> int:
        return int(self.queue(name).queue_declare(passive=True).message_count)

    def put(self, name: str, message_id: str | None, body: bytes, headers: dict[str, Any]) -> None:
        Producer(self._channel).publish(
            body,
            routing_key=self.queue(name).name,
            headers=headers,
            message_id=message_id,
            content_type="application/json",
            content_encoding="binary",
            delivery_mode=2,
            mandatory=True,
            timeout=self.timeout,
        )

    def get(self, name: str) -> Delivery | None:
        if (message := self.queue(name).get(no_ack=False)) is None:
            return None
        body = message.body.encode() if isinstance(message.body, str) else bytes(message.body)
        headers = {k: v for k, v in message.headers.items() if k not in _BROKER_HEADERS}
        returns = UNCOUNTED if message.delivery_info.get("redelivered") else 0
        return Delivery(message.properties.get("message_id"), body, headers, message, returns)

    def turn_over(self, queue: str) -> None:
        waiting_room = _waiting_room(queue)
        for _ in range(min(self.size(waiting_room), _MOST_TURNED)):
            if (delayed := self.get(waiting_room)) is None:
                return
            due = delayed.headers.get(_DUE)
            is_due = not isinstance(due, int) or due <= time() * 1000
            if is_due:
                delayed.headers.pop(_DUE, None)
            self.put(queue if is_due else waiting_room, delayed.id, delayed.body, delayed.headers)
            delayed.receipt.ack()


class _KombuLine(Line[_Session]):
    def __init__(self, config: TransportConfig, options: KombuOptions) -> None:
        super().__init__(str(config.dsn), (AMQPError, KombuError, MessageNacked))
        dsn = config.dsn
        login = ":".join(quote(part or "", safe="") for part in (dsn.user, dsn.password))
        server = str(dsn).partition("://")[2].rpartition("@")[2]
        self._url = f"{dsn.scheme.removeprefix('kombu+')}://{login}@{server}"
        self._options = options

    def prepare(self, client: _Session | None, timeout: float) -> _Session:
        if client is None:
            limits = {"read_timeout": timeout, "write_timeout": timeout}
            options = {**limits, **self._options.transport_options, "confirm_publish": True}
            connection = Connection(self._url, connect_timeout=timeout, transport_options=options)
            client = _Session(connection.ensure_connection(max_retries=0), self._options.auto_setup)
        client.timeout = timeout
        return client

    def disconnect(self, client: _Session) -> None:
        client.connection.release()

    def abandon(self, client: _Session) -> None:
        client.connection.collect()


class KombuTransport:
    lease = None
    max_delay = LONGEST

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(KombuOptions)
        require_one_host(config)
        self.queues = config.server_queue_names(options)
        self._new_line = partial(_KombuLine, config, options)
        self._line = self._new_line()

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        results: list[TransportError | None] = []
        deadline = monotonic() + timeout

        def put_all(session: _Session) -> None:
            for packet in packets:
                queue, headers = packet.queue or self.queues[0], packet.headers
                if packet.delay:
                    due = int((time() + packet.delay) * 1000) + 1
                    queue, headers = _waiting_room(queue), {**headers, _DUE: due}
                session.queue(queue)
                if (remaining := deadline - monotonic()) <= 0:
                    raise TransportUnavailable(f"{self._line.name} did not answer in time.")
                session.timeout = min(session.timeout, remaining)
                results.append(OutcomeUnknown(f"{self._line.name} did not confirm it.", packet.id))
                session.put(queue, packet.id, packet.body, headers)
                results[-1] = None

        try:
            await self._line.run(put_all, timeout)
        except TransportUnavailable as error:
            results += [error] * (len(packets) - len(results))
        return results

    async def receiver(self, queue: str) -> KombuReceiver:
        line = self._new_line()
        await line.run(lambda session: session.queue(queue))
        return KombuReceiver(line, queue)

    async def setup(self) -> None:
        for queue in self.queues:
            for name in (*with_companions(queue), _waiting_room(queue)):
                await self._line.run(partial(_Session.queue, name=name, declare=True))

    async def count(self, queue: str) -> Counts:
        ready = await self._line.run(lambda session: session.size(queue))
        return Counts(ready, delayed=None, in_flight=None)

    async def purge(self, queue: str) -> int:
        names = (queue, _waiting_room(queue))
        return await self._line.run(lambda s: sum(s.queue(name).purge() for name in names))

    async def browse(self, queue: str) -> KombuCursor:
        receiver = KombuReceiver(self._new_line(), queue)
        return KombuCursor(receiver, (await self.count(queue)).ready or 0)

    async def close(self) -> None:
        await self._line.close()


class KombuReceiver:
    def __init__(self, line: _KombuLine, queue: str) -> None:
        self._line = line
        self._queue = queue
        self._stopped = asyncio.Event()
        self._next_turn = 0.0

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        while prefetch and not self._stopped.is_set():
            if monotonic() > self._next_turn:
                await self._line.run(lambda session: session.turn_over(self._queue))
                self._next_turn = monotonic() + _TURN_INTERVAL
            if (deliveries := await self.take(limit)) or (remaining := deadline - monotonic()) <= 0:
                return deliveries
            await wait_for_event(self._stopped, min(_POLL_INTERVAL, remaining))
        return []

    async def take(self, limit: int) -> list[Delivery]:
        def get_some(session: _Session) -> list[Delivery]:
            taken: list[Delivery] = []
            while len(taken) < limit and (delivery := session.get(self._queue)):
                taken.append(delivery)
            self._line.held.update(taken)
            return taken

        return await self._line.run(get_some)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(deliveries, requeue=False)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(deliveries, requeue=True)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """The connection is the lease."""

    async def stop(self) -> None:
        self._stopped.set()

    async def close(self) -> None:
        await self._line.close()

    async def put_back(self, deliveries: Sequence[Delivery]) -> None:
        """Release, and wait for the broker to have done so, for the sake of the next look."""

        def wait_for_them(expected: int, session: _Session) -> None:
            deadline = monotonic() + _PATIENCE
            while session.size(self._queue) < expected and monotonic() < deadline:
                sleep(0.01)

        ready = await self._line.run(lambda session: session.size(self._queue))
        await self.release(deliveries)
        await self._line.run(partial(wait_for_them, ready + len(deliveries)))

    async def _settle(self, deliveries: Sequence[Delivery], requeue: bool) -> None:
        def settle(_: _Session) -> None:
            for delivery in deliveries:
                if delivery in self._line.held:
                    (delivery.receipt.requeue if requeue else delivery.receipt.ack)()
                    self._line.held.discard(delivery)

        if not all(delivery.lost for delivery in deliveries):
            await self._line.run(settle)


class KombuCursor:
    """Holds what it has read, which is the only way to see further into a queue."""

    def __init__(self, receiver: KombuReceiver, count: int) -> None:
        self._receiver = receiver
        self._unread = count
        self._kept: dict[Delivery, None] = {}

    async def read(self, limit: int) -> list[Delivery]:
        page = await self._receiver.take(min(limit, self._unread)) if self._unread else []
        self._unread -= len(page)
        self._kept.update(dict.fromkeys(page))
        return page

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._receiver.ack(deliveries)
        for delivery in deliveries:
            del self._kept[delivery]

    async def close(self) -> None:
        if self._kept:
            with suppress(TransportError):
                await self._receiver.put_back(list(self._kept))
        await self._receiver.close()
