"""The RabbitMQ transport: its parts, put behind the port."""

import asyncio
import math
from collections.abc import Sequence

from messenger.errors import OutcomeUnknown, TransportError
from messenger.transport import Counts, Packet, TransportConfig
from messenger_transports.amqp import ladder
from messenger_transports.amqp.connection import Connection
from messenger_transports.amqp.declarer import Declarer
from messenger_transports.amqp.options import AmqpOptions, Server
from messenger_transports.amqp.publisher import Publisher
from messenger_transports.amqp.receiver import AmqpCursor, AmqpReceiver
from messenger_transports.amqp.topology import Queue, Topology
lazy from messenger_transports.amqp.blocking import BlockingPublisher


class AmqpTransport:
    lease = None
    max_delay = ladder.MAX_DELAY

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(AmqpOptions)
        servers = Server.all_of(config, options)
        self._confirm_timeout = options.confirm_timeout or math.inf
        self._topology = Topology(config, options)
        self._declarer = Declarer(self._topology, options.auto_setup)
        # Under an alarm the broker stops reading a connection that publishes, acks and all.
        self._publishing = Connection(servers)
        self._consuming = Connection(servers)
        self._publisher = Publisher(self._publishing, self._topology, self._declarer)
        self._blocking: BlockingPublisher | None = None
        self._blocking_follows: object = None
        self.queues = list(self._topology.queues) if self._topology.is_consumed else []

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        return await self._publisher.send(packets, min(timeout, self._confirm_timeout))

    def try_send(self, packet: Packet, timeout: float) -> bool:
        channel = self._publisher.healthy_channel
        if channel is None or not self._declarer.is_ready(delays=packet.delay > 0):
            return False
        if (blocking := self._blocking) is None or self._blocking_follows is not channel:
            # Whatever ended the loop's last connection has probably ended these too.
            if blocking:
                blocking.close()
            blocking = self._blocking = BlockingPublisher(self._publishing.server)
            self._blocking_follows = channel
        try:
            timeout = min(timeout, self._confirm_timeout)
            return blocking.try_publish(packet, self._topology.address(packet), timeout)
        except OutcomeUnknown:
            # Each doubt costs a connection, so leave sending to the loop until the broker answers.
            self._publisher.was_answered = False
            raise

    def queues_for(self, packet: Packet) -> list[str]:
        return self._topology.queues_for(packet)

    async def receiver(self, queue: str) -> AmqpReceiver:
        receiver = AmqpReceiver(self._consuming, self._declarer, queue)
        await receiver.subscribe()
        return receiver

    async def setup(self) -> None:
        async with self._consuming.asking():
            await self._consuming.declare(self._topology.for_work())
            await self._consuming.declare(self._topology.for_delays())

    async def risks(self) -> list[str]:
        return [
            f"{queue.name} is a classic queue, which confirms a message before it is on disk. "
            "A crash of the broker can lose the newest."
            for queue in self._topology.for_work()
            if isinstance(queue, Queue) and queue.arguments.get("x-queue-type") in (None, "classic")
        ]

    async def count(self, queue: str) -> Counts:
        return Counts(await self._count_ready(queue), delayed=None, in_flight=None)

    async def purge(self, queue: str) -> int:
        if not await self._count_ready(queue):
            return 0
        async with self._consuming.asking(), self._consuming.scratch_channel() as channel:
            return (await channel.queue_purge(queue)).message_count or 0

    async def browse(self, queue: str) -> AmqpCursor:
        return AmqpCursor(self._consuming, queue, await self._count_ready(queue))

    async def close(self) -> None:
        self._publisher.was_answered = False
        if self._blocking:
            self._blocking.close()
        await asyncio.gather(self._publishing.close(), self._consuming.close())

    async def _count_ready(self, queue: str) -> int:
        async with self._consuming.asking():
            return await self._consuming.count_ready(queue) or 0
