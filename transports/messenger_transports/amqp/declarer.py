"""Declaring a topology once, and again when part of it turns out to be gone."""

import asyncio

from messenger.errors import TransportError
from messenger_transports.amqp.connection import SETUP_ADVICE, Connection
from messenger_transports.amqp.topology import Topology


class Declarer:
    def __init__(self, topology: Topology, auto_setup: bool) -> None:
        self.auto_setup = auto_setup
        self._topology = topology
        self._has_work = self._has_delays = False
        self._declaring = asyncio.Lock()

    def is_ready(self, *, delays: bool) -> bool:
        return self._has_work and (self._has_delays or not delays)

    def forget(self) -> None:
        self._has_work = self._has_delays = False

    async def ensure(self, connection: Connection, *, delays: bool) -> None:
        if self.is_ready(delays=delays):
            return
        async with self._declaring:
            if not self._has_work:
                if self.auto_setup:
                    await connection.declare(self._topology.for_work())
                self._has_work = True
            if delays and not self._has_delays:
                if self.auto_setup:
                    await connection.declare(self._topology.for_delays())
                else:
                    await self._require_queues(connection)
                self._has_delays = True

    async def _require_queues(self, connection: Connection) -> None:
        """The broker confirms a delayed message on its first rung, whatever lies below."""
        for queue in self._topology.queues:
            if await connection.count_ready(queue) is None:
                raise TransportError(
                    f"RabbitMQ at {connection.server.address} has no queue {queue!r}, and "
                    f"`auto_setup` is off. {SETUP_ADVICE}"
                )
