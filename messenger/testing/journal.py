"""What a faked bus has dispatched: what it sent, what it ran inline, and its chains and batches."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from messenger import headers as wire
from messenger import plans
from messenger.arrival import read_message, read_stamps
from messenger.catalog import Catalog
from messenger.codec import decode_message
from messenger.envelope import Envelope, Status
from messenger.message import wire_name
from messenger.pipeline import CallNext
from messenger.plans import BatchPlan, ChainPlan, Plan, Send
from messenger.sender import Sender
from messenger.stamps import DelayStamp, HoldStamp, ListenerStamp, ReceivedStamp
from messenger.steps import Batch, Chain
from messenger.transport import Packet
from messenger.units import format_duration
from messenger.workflows.record import CATCH, FINALLY, THEN


@dataclass(frozen=True)
class Entry:
    """A message at one of its destinations."""

    envelope: Envelope[Any]
    dispatch: object
    """Equal for the destinations of one dispatch."""
    transport: str | None
    queues: Sequence[str] = ()
    routing_key: str | None = None
    delay: float = 0
    due: datetime | None = None

    @property
    def is_for_a_listener(self) -> bool:
        return self.envelope.last(ListenerStamp) is not None

    def __str__(self) -> str:
        listener = self.envelope.last(ListenerStamp)
        facts = (
            f"transport={self.transport!r}" if self.transport else "inline",
            *(f"queue={queue!r}" for queue in self.queues),
            self.routing_key is not None and f"routing_key={self.routing_key!r}",
            self.delay and f"delay={format_duration(self.delay)}",
            listener and f"for {listener.handler}",
        )
        return f"{self.envelope.message!r}  [{', '.join(fact for fact in facts if fact)}]"


@dataclass(frozen=True, eq=False)
class _Sent:
    transport: str
    packet: Packet
    queues: Sequence[str]
    delay: float
    due: datetime


@dataclass(frozen=True, eq=False)
class _Inline:
    transport: str | None
    envelope: Envelope[Any]


class Journal:
    def __init__(
        self, catalog: Catalog, transports: Container[str], muted: tuple[type, ...]
    ) -> None:
        self._transports = transports
        self._catalog = catalog
        self._muted = muted
        self._classes: dict[str, type] = {}
        """The catalog lacks those that only another service handles."""
        self._delays: dict[str, DelayStamp | None] = {}
        """As they were asked for: the wait for a commit is taken off a packet's."""
        self._dispatched: list[_Sent | _Inline] = []
        self._plans: list[Plan] = []

    def clear(self) -> None:
        self._dispatched.clear()
        self._plans.clear()

    def note_sent(self, transport: str, packet: Packet, queues: Sequence[str]) -> None:
        due = datetime.now(UTC) + timedelta(seconds=packet.delay)
        delay = asked.seconds if (asked := self._delays.get(packet.id)) else packet.delay
        self._dispatched.append(_Sent(transport, packet, queues, delay, due))

    def note_launched(self, plan: Plan, status: Status) -> None:
        if status is Status.DUPLICATE:
            return
        # A unique chain or batch is the one step of a chain that holds its key.
        self._plans += plan.steps if isinstance(plan, ChainPlan) and plan.unique else [plan]

    async def watch(
        self, sender: Sender, envelope: Envelope[Any], call_next: CallNext
    ) -> Envelope[Any]:
        """Note a message that runs inline, which no transport will see."""
        self._classes[wire_name(type(envelope.message))] = type(envelope.message)
        if received := envelope.last(ReceivedStamp):
            # With no queue, it is a part of a chain or a batch that runs where it was launched.
            is_inline = is_only_inline = not received.queue
            transport = received.transport if received.transport in self._transports else None
        else:
            route, hold = sender.route(envelope), envelope.last(HoldStamp)
            is_held = hold and (hold.holder.holds_inline or route.is_deferred)
            is_later = is_held or route.waits_for_response
            self._delays[envelope.id] = envelope.last(DelayStamp)
            is_inline = route.runs_inline and not is_later
            is_only_inline, transport = not route.links, route.sync_transport
        if not is_inline:
            return await call_next(envelope)
        self._dispatched.append(noted := _Inline(transport, envelope))
        if is_only_inline and isinstance(envelope.message, self._muted):
            return envelope.with_status(Status.SKIPPED)
        envelope = await call_next(envelope)
        if envelope.status is Status.DUPLICATE and noted in self._dispatched:
            self._dispatched.remove(noted)
        return envelope

    def entries(self) -> list[Entry]:
        entries, times = [], Counter[object]()
        for each in list(self._dispatched):
            envelope = each.envelope if isinstance(each, _Inline) else self._open(each.packet)
            times[place := (envelope.id, each.transport)] += 1
            dispatch = (envelope.id, times[place])
            if isinstance(each, _Inline):
                entries.append(Entry(envelope, dispatch, each.transport))
                continue
            where = (each.transport, each.queues, each.packet.routing_key, each.delay, each.due)
            entries.append(Entry(envelope, dispatch, *where))
        return entries

    def chains(self) -> dict[str, Chain]:
        return {p.id: self._chain(p) for p in self._plans if isinstance(p, ChainPlan)}

    def batches(self) -> dict[str, Batch]:
        return {p.id: self._batch(p) for p in self._plans if isinstance(p, BatchPlan)}

    def _open(self, packet: Packet) -> Envelope[Any]:
        state = wire.read_state(packet.headers)
        body = plans.split(packet.body, state.chain)[0] if state.chain else packet.body
        message = self._read(packet.subject, body)
        return Envelope(message, packet.id, read_stamps(packet.headers, state), Status.SENT)

    def _read(self, name: str, body: bytes) -> object:
        if name in self._classes:
            return decode_message(self._classes[name], body)
        return read_message(self._catalog, name, body)

    def _part(self, plan: Plan | None) -> object:
        if isinstance(plan, Send):
            return self._read(plan.headers[wire.TYPE], plan.body)
        if isinstance(plan, ChainPlan):
            return self._chain(plan)
        return plan and self._batch(plan)

    def _chain(self, plan: ChainPlan) -> Chain:
        return Chain([self._part(step) for step in plan.steps], catch=self._part(plan.catch))

    def _batch(self, plan: BatchPlan) -> Batch:
        return Batch(
            [self._part(member) for member in plan.members],
            name=plan.name,
            then=self._part(plan.callbacks.get(THEN)),
            catch=self._part(plan.callbacks.get(CATCH)),
            finally_=self._part(plan.callbacks.get(FINALLY)),
            allow_failures=plan.allow_failures,
        )


@dataclass(frozen=True)
class Watcher:
    """The last middleware of a faked bus."""

    journal: Journal
    sender: Sender

    async def __call__(self, envelope: Envelope[Any], call_next: CallNext) -> Envelope[Any]:
        return await self.journal.watch(self.sender, envelope, call_next)
