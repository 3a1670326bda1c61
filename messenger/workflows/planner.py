"""From a `Chain` or a `Batch` to its plan: each message goes through the bus, short of sending."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import islice
from time import monotonic
from typing import Any

from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, wrap
from messenger.errors import InvalidMessage
from messenger.loops import on_caller
from messenger.message import is_message_class
from messenger.plans import MOST_STEPS, BatchPlan, ChainPlan, Plan, Send, check_length
from messenger.shared.storage import Storage
from messenger.shared.unique import unique_for
from messenger.stamps import CauseStamp, DelayStamp, HoldStamp, Stamp, UniqueStamp
from messenger.steps import Batch, Chain, Members, Step
from messenger.workflows.record import CATCH, FINALLY, THEN

_DEEPEST = 16
_LONGEST_NAME = 200
_FIRST_CHUNK, _LARGEST_CHUNK = 16, 1000
_CHUNK_BYTES = 8 * 1024 * 1024
_CHUNK_SECONDS = 0.05

Stamps = tuple[Stamp, ...]


def derived_id(parent: str, place: object) -> str:
    """The same each time that a workflow with this id is planned."""
    return blake2b(f"{parent} {place}".encode(), digest_size=16).hexdigest()


class Planner:
    """Plans the parts of one workflow, which inherit its stamps. The first get its delay."""

    def __init__(
        self,
        bus: Dispatcher,
        storage: Storage,
        check_followable: Callable[[Send], None],
        envelope: Envelope[Any],
        depth: int = 0,
    ) -> None:
        if depth > _DEEPEST:
            raise InvalidMessage(f"Chains and batches nest at most {_DEEPEST} deep.")
        self._bus = bus
        self._storage = storage
        self._check_followable = check_followable
        self._envelope = envelope
        self._depth = depth
        own = DelayStamp | HoldStamp | UniqueStamp
        self._inherited = tuple(stamp for stamp in envelope.stamps if not isinstance(stamp, own))
        self._at_first = (*self._inherited, *envelope.all(DelayStamp))

    async def whole(self, *, is_followed: bool = False) -> Plan:
        """`is_followed` says that something will wait for it to end."""
        envelope = self._envelope
        plan: Plan
        if isinstance(workflow := envelope.message, Chain):
            plan = await self._chain(workflow, is_followed or bool(envelope.last(UniqueStamp)))
        else:
            plan = await self.empty_batch()
            async for chunk in self.chunks(workflow.members):
                plan.members += chunk
        return self.under_its_key(plan)

    def under_its_key(self, plan: Plan) -> Plan:
        if (stamp := self._envelope.last(UniqueStamp)) is None:
            return plan
        if stamp.key is None:
            raise InvalidMessage("A chain or a batch needs a key for unique=, not True.")
        self._storage.require("unique=")
        delay = self._envelope.last(DelayStamp)
        unique = unique_for(stamp, "workflow", delay.seconds if delay else 0)
        return ChainPlan(plan.id, [plan], unique=unique)

    async def empty_batch(self) -> BatchPlan:
        self._storage.require("A batch")
        batch: Batch = self._envelope.message
        if not isinstance(batch.name, str) or len(batch.name) > _LONGEST_NAME:
            raise InvalidMessage(f"A batch's name is text of up to {_LONGEST_NAME} characters.")
        plan = BatchPlan(self._envelope.id, [], batch.name, batch.allow_failures)
        for name, item in ((THEN, batch.then), (CATCH, batch.catch), (FINALLY, batch.finally_)):
            if item is not None and (callback := await self._part(item, name, self._inherited)):
                plan.callbacks[name] = callback
        return plan

    async def chunks(self, members: Members) -> AsyncIterator[list[Plan]]:
        """Members a few at a time, so that memory stays flat and a slow source is not held up."""
        source = aiter(members) if isinstance(members, AsyncIterable) else iter(_plural(members))
        size, place = _FIRST_CHUNK, 0
        while items := await _take(source, size):
            chunk = []
            for item in items:
                place += 1
                if plan := await self._part(item, place, self._at_first, is_followed=True):
                    chunk.append(plan)
            yield chunk
            fitting = len(items) * _CHUNK_BYTES // (sum(map(_size, chunk)) + 1)
            size = max(1, min(fitting, 8 * size, _LARGEST_CHUNK))

    async def steps(self, items: Iterable[object], is_followed: bool = True) -> list[Plan]:
        source = _plural(items)
        check_length(items := await on_caller(lambda: list(islice(source, MOST_STEPS + 1))))
        plans: list[Plan] = []
        stamps = self._at_first
        for place, item in enumerate(items):
            if plan := await self._part(item, place, stamps, is_followed or place + 1 < len(items)):
                plans.append(plan)
                # A message hands its correlation id to the next step, which a batch may not.
                stamps = self._inherited if isinstance(plan, Send) else self._correlated()
        return plans

    async def _chain(self, chain: Chain, is_followed: bool) -> ChainPlan:
        steps = await self.steps(chain.steps, is_followed or chain.catch is not None)
        plan = ChainPlan(self._envelope.id, steps)
        if steps and isinstance(steps[0], Send):  # So that `OutcomeUnknown` gives the chain's id.
            steps[0] = replace(steps[0], id=plan.id)
        if chain.catch is not None:
            plan.catch = await self._part(chain.catch, CATCH, self._inherited)
        return plan

    async def _part(
        self, item: object, place: object, stamps: Stamps, is_followed: bool = False
    ) -> Plan | None:
        """None if it has `when=False`, or a middleware dropped it."""
        if isinstance(item, Plan):  # An inbox has kept it.
            return item
        options: Any = {}
        if type(item) is Step:
            options, item = dict(item.options), item.message
            stamps = (*stamps, *options.pop("stamps", ()))
        if type(item) in (list, tuple):
            item = Chain(item)  # type: ignore[arg-type]
        envelope = wrap(item, id=derived_id(self._envelope.id, place), stamps=stamps, **options)
        if not options.get("when", True):
            return None
        if type(item) is Chain or type(item) is Batch:
            if envelope.last(CauseStamp) is None:
                envelope = envelope.with_stamps(CauseStamp(correlation_id=self._envelope.id))
            inner = Planner(
                self._bus, self._storage, self._check_followable, envelope, self._depth + 1
            )
            return await inner.whole(is_followed=is_followed)
        send = await self._bus.plan(envelope)
        if send and is_followed:
            self._check_followable(send)
        return send

    def _correlated(self) -> Stamps:
        return (CauseStamp(correlation_id=self._envelope.id), *self._inherited)


def _plural(items: Any) -> Iterable[object]:
    if is_message_class(type(items)) or type(items) is Step:
        return [items]
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidMessage(f"Expected a list of messages, not {type(items).__name__}.")
    return items


async def _take(source: Iterator[object] | AsyncIterator[object], size: int) -> list[object]:
    items: list[object] = []
    ends = monotonic() + _CHUNK_SECONDS

    def is_enough_with(item: object) -> bool:
        items.append(item)
        return len(items) >= size or monotonic() > ends

    if isinstance(source, Iterator):  # Outside any loop, as it may be a database cursor.
        await on_caller(partial(any, map(is_enough_with, source)))
        return items
    async for item in source:
        if is_enough_with(item):
            break
    return items


def _size(plan: Plan) -> int:
    if isinstance(plan, Send):
        return len(plan.body)
    return sum(map(_size, plan.steps if isinstance(plan, ChainPlan) else plan.members))
