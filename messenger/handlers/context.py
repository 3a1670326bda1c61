"""What a handler can ask about the message that it is handling."""

from collections.abc import AsyncIterable, Iterator
from dataclasses import replace
from datetime import datetime
from hashlib import blake2b
from typing import Any, Unpack

from messenger.batch_status import BatchActions, BatchStatus
from messenger.envelope import DispatchOptions, Envelope, Status, wrap
from messenger.errors import BatchError, MessengerError
from messenger.message import wire_name
from messenger.stamps import BatchStamp, ChainStamp, Failure, HoldStamp, ScheduledStamp
from messenger.steps import Addition, Amendment, Batch, Members


class Context:
    """Annotate a handler's parameter with this class to be given one."""

    __slots__ = ("_follow_ons", "_handler", "envelope")

    def __init__(self, envelope: Envelope[object], handler: str = "") -> None:
        self.envelope = envelope
        self._handler = handler
        self._follow_ons: list[Envelope[Any]] | None = []

    @property
    def id(self) -> str:
        """The message's id, the same on every attempt."""
        return self.envelope.id

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self.envelope.attempt

    @property
    def correlation_id(self) -> str:
        return self.envelope.correlation_id

    @property
    def causation_id(self) -> str | None:
        return self.envelope.causation_id

    @property
    def failure(self) -> Failure | None:
        """In a `catch`, or the `finally_` of a batch that had one: what failed, and why."""
        return self.envelope.last(Failure)

    @property
    def scheduled_at(self) -> datetime | None:
        """The tick for which a schedule sent it."""
        return stamp.at if (stamp := self.envelope.last(ScheduledStamp)) else None

    @property
    def batch(self) -> BatchStatus | None:
        """The batch of which it is a member or a callback. What is added to it is a follow-on."""
        if (stamp := self.envelope.last(BatchStamp)) is None:
            return None
        batch: BatchStatus = stamp.batch
        return replace(batch, actions=_AddingOnSuccess(self, batch, stamp.member))

    @property
    def chain(self) -> RestOfChain | None:
        """The chain of which it is a step."""
        return RestOfChain(self) if self.envelope.last(ChainStamp) else None

    def dispatch[M](self, message: M, **options: Unpack[DispatchOptions]) -> Envelope[M]:
        """Dispatch a message only if this handler succeeds, before its own is acknowledged.

        There is nothing to await. The id derives from the parent's, so it survives a redelivery.
        """
        follow_ons = self._open()
        if options.get("id") is None:
            place = (self.id, self._handler, len(follow_ons), wire_name(type(message)))
            options["id"] = blake2b(repr(place).encode(), digest_size=16).hexdigest()
        if isinstance(message, Batch | Addition) and isinstance(message.members, Iterator):
            message = replace(message, members=list(message.members))  # While its file is open.
        envelope = wrap(message, **options)
        if self.envelope.stamps and (hold := self.envelope.last(HoldStamp)):
            envelope = replace(envelope, stamps=(hold, *envelope.stamps))
        if envelope.status is Status.PENDING:
            follow_ons.append(envelope)
        return envelope

    def take(self) -> list[Envelope[Any]]:
        """What it has dispatched, for a transaction to send. Raises if it has timed out."""
        taken = (follow_ons := self._open()).copy()
        follow_ons.clear()
        return taken

    def close(self) -> list[Envelope[Any]]:
        """Called as the handler ends; gives what it dispatched."""
        follow_ons, self._follow_ons = self._follow_ons or [], None
        return follow_ons

    def _open(self) -> list[Envelope[Any]]:
        if (follow_ons := self._follow_ons) is None:
            raise MessengerError("This handler has ended. Use bus.dispatch, not its context.")
        return follow_ons


class RestOfChain:
    """Changes to it count only if the handler succeeds."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def prepend(self, *steps: object) -> None:
        """Run these next."""
        self._context.dispatch(Amendment(steps, at_front=True))

    def append(self, *steps: object) -> None:
        """Run these last."""
        self._context.dispatch(Amendment(steps, at_front=False))


class _AddingOnSuccess:
    def __init__(self, context: Context, batch: BatchStatus, member: int | None) -> None:
        actions: BatchActions = batch.actions
        self.find, self.afind = actions.find, actions.afind
        self.cancel, self.acancel = actions.cancel, actions.acancel
        self._context = context
        self._is_finished = batch.finished
        self._member = member

    def add(self, id: str, members: Members) -> None:
        if self._is_finished and self._member is None:
            raise BatchError(f"The batch {id} has finished, so nothing can be added to it.")
        self._context.dispatch(Addition(id, members, self._member))

    async def aadd(self, id: str, members: Members) -> None:
        is_async = isinstance(members, AsyncIterable)
        self.add(id, [member async for member in members] if is_async else members)  # type: ignore[union-attr]
