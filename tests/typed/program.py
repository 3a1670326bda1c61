"""A user's program, for type checkers only. They must object to just the lines marked `wrong`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import assert_type

from messenger import (
    Batch,
    BatchStatus,
    Bus,
    CallNext,
    Chain,
    Context,
    Envelope,
    Failure,
    Message,
    Stamp,
    Status,
    Step,
    Summary,
    handler,
    provider,
)
from messenger.middleware import WithoutOverlapping
from messenger.testing import Fake


class Ship(Message, name="shop.ship"):
    order: int


class Bill(Message):
    amount: float


class Tenant(Stamp):
    name: str


class Carrier: ...


@provider
def carrier() -> Iterator[Carrier]:
    yield Carrier()


async def audit(envelope: Envelope[object], call_next: CallNext) -> Envelope[object]:
    assert_type(envelope.last(Tenant), Tenant | None)
    return await call_next(envelope)


@handler
def ship(message: Ship, context: Context, carrier: Carrier) -> str:
    assert_type(context.attempt, int)
    assert_type(context.batch, BatchStatus | None)
    assert_type(context.failure, Failure | None)
    assert_type(context.envelope, Envelope[object])
    assert_type(context.dispatch(Bill(amount=1), delay=5), Envelope[Bill])
    context.dispatch(Bill(amount=1), dealy=5)  # wrong
    return context.id


@handler(retry=3, timeout=timedelta(seconds=5), middleware=[audit, WithoutOverlapping()])
async def bill(message: Bill) -> float:
    return message.amount


@handler(priority="high")  # wrong
def badly_marked(message: Bill) -> None: ...


bus = Bus([ship, bill], providers=[carrier], middleware=[audit], transports={"a": "sync://"})


def blocking(context: Context) -> None:
    envelope = bus.dispatch(Ship(order=1), delay=timedelta(minutes=1), stamps=[Tenant(name="a")])
    assert_type(envelope, Envelope[Ship])
    widened: Envelope[object] = envelope
    assert widened.id
    assert_type(envelope.message.order, int)
    assert_type(envelope.status, Status)
    assert_type(bus.dispatch_many(Ship(order=n) for n in range(3)), int)
    assert_type(bus.dispatch(Chain([Step(Ship(order=1), delay=5)])), Envelope[Chain])
    assert_type(ship(Ship(order=1), context, Carrier()), str)
    assert_type(carrier(), Iterator[Carrier])
    assert_type(bus.cache.remember("key", 60, lambda: Ship(order=1)), Ship)
    assert_type(bus.find_batch(bus.dispatch(Batch([Ship(order=1)])).id), BatchStatus | None)

    bus.dispatch(Ship(order="1"))  # wrong
    bus.dispatch(Ship())  # wrong
    bus.dispatch(Ship(order=1), delay="1s")  # wrong
    bus.dispatch(Ship(order=1), transprot="a")  # wrong
    bus.dispatch_many([Ship(order=1)], id="one for all")  # wrong
    print(envelope.message.amount)  # wrong
    ship(Bill(amount=1), context, Carrier())  # wrong
    bus.cache.remember("key", 60, 5)  # wrong
    print(bus.find_batch("id").progress)  # wrong


async def awaiting() -> None:
    async def count() -> int:
        return 1

    assert_type(await bus.adispatch(Ship(order=1)), Envelope[Ship])
    assert_type(await bill(Bill(amount=1)), float)
    assert_type(await bus.cache.aremember("key", 60, count), int)
    assert_type(await bus.afind_batch("id"), BatchStatus | None)
    assert_type(await bus.fake().adrain(), Summary)

    bus.adispatch(Ship(order=1))  # wrong
    await bus.dispatch(Ship(order=1))  # wrong


def faking() -> None:
    def is_late(ship: Ship) -> bool:
        return ship.order > 1

    def is_a_bill(message: object) -> bool:
        return isinstance(message, Bill)

    with bus.fake() as fake:
        assert_type(fake, Fake)
        assert_type(fake.dispatched(), list[object])
        assert_type(fake.dispatched(Ship, is_late), list[Ship])
        assert_type(fake.envelopes(Ship, transport="a"), list[Envelope[Ship]])
        assert_type(fake.assert_dispatched(Ship, is_late, times=1), Ship)
        assert_type(fake.assert_dispatched(Ship(order=1), delay=60), Ship)
        assert_type(fake.assert_dispatched(is_a_bill), object)
        assert_type(fake.assert_batched([Ship, Bill(amount=1)], then=Bill), str)
        assert_type(fake.drain(within=60), Summary)
        fake.assert_not_dispatched(Ship, is_late)

        fake.assert_dispatched(Ship, lambda ship: ship.amount > 1)  # wrong
        fake.assert_dispatched(Bill, is_late)  # wrong
        fake.assert_dispatched(Ship, dealy=60)  # wrong
        fake.assert_not_dispatched(Ship, delay="1s")  # wrong
        fake.advance("1h")  # wrong
