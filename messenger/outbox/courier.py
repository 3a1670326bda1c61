"""Sending a batch of the outbox's rows, in order and with their sends overlapping."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from messenger import plans
from messenger.errors import StoreError
from messenger.handlers.host import Host
from messenger.link import Link
from messenger.loops import call_io, offload_for_caller, run_blocking
from messenger.outbox.tables import Outbox, Row, first_sends, shorten_delays
from messenger.plans import Plan, Send, Sequel
from messenger.workflows.engine import Engine
from messenger.workflows.outlets import packet_for

Errors = Sequence[BaseException | None]

_NO_SEQUEL = Sequel()


class _RelayHost(Host):
    def __init__(self, outbox: Outbox, home: tuple[Link, str] | None) -> None:
        super().__init__(offload_for_caller, home)
        self._outbox = outbox

    async def wait(self, seconds: float) -> bool:
        """A row that needs the store waits for it in the table, where it holds up no other."""
        return False

    async def keep(self, member: Send) -> bool:
        """As a row of its own, so that its batch goes on and no other member is sent again."""
        write = partial(self._outbox.write, planned=[member])
        await self.offload(partial(self._outbox.database.transact, write, writes=True))
        return True


class Courier:
    def __init__(self, outbox: Outbox, engine: Engine, home: tuple[Link, str] | None) -> None:
        self._engine = engine
        self._outlets = engine.tools.outlets
        self._host = _RelayHost(outbox, home)

    def send(self, rows: list[Row]) -> Errors:
        """How it went for each. It never raises."""
        if not (self._engine.watcher or self._engine.tools.lifecycle.watches_sends):
            with suppress(Exception):  # Then one by one, to find the row that is at fault.
                if (errors := self._send_as_one(rows)) is not None:
                    return errors
        return run_blocking(self._launch_each(rows))

    def _send_as_one(self, rows: list[Row]) -> Errors | None:
        """If they are all plain messages for one transport, as is usual. It takes no tasks."""
        sends: list[Send] = [_plan_of(row, Send) for row in rows]
        transports = sends[0].transports
        if len(transports) != 1 or any(s.unique or s.transports != transports for s in sends):
            return None
        [link] = self._outlets.links(sends[0])
        packets = [packet_for(send, _NO_SEQUEL, None, None) for send in sends]
        for packet in packets:
            link.check(packet)
        return call_io(link.send(packets))

    async def _launch_each(self, rows: list[Row]) -> Errors:
        outage: list[StoreError] = []
        launches = (self._launch(row, outage) for row in rows)
        return await asyncio.gather(*launches, return_exceptions=True)

    async def _launch(self, row: Row, outage: list[StoreError]) -> None:
        plan = _plan_of(row, Plan)
        if not isinstance(plan, Send) or plan.unique:
            if outage:  # Each would wait out the store's timeout in turn.
                raise outage[0]
            for send in first_sends(plan):
                self._outlets.links(send)  # Raising any later would cancel a batch.
        try:
            await self._engine.launch(plan, self._host, repeats=True)
        except StoreError as error:
            outage.append(error)
            raise


def _plan_of(row: Row, kind: object) -> Any:
    plan = plans.load(kind, row.plan)
    if not isinstance(plan, Send) or plan.delay:
        shorten_delays(plan, max(row.age - 0.001, 0))  # The age is in whole milliseconds.
    return plan
