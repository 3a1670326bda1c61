"""Routing, the options of `dispatch`, and what arrives at the other end."""

import asyncio
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, SecretStr

from messenger import (
    Bus,
    Context,
    DispatchManyError,
    HeadersStamp,
    InvalidMessage,
    Message,
    MessageTooLarge,
    RoutingError,
    SentStamp,
    Stamp,
    Status,
    handler,
)
from support.jobs import Job
from support.servers import free_ports
from support.waiting import wait_until


class Order(Message, name="shop.order"):
    number: int = 0
    text: str = ""


class RushOrder(Order, name="shop.rush.order"):
    pass


class Other(Message):
    pass


@dataclass
class Unchecked:
    number: int


class Note(Stamp):
    text: str


def destinations(routing, message):
    bus = Bus(transports=dict.fromkeys("abc", "in-memory://"), routing=routing, messages=[__name__])
    sent = [stamp.transport for stamp in bus.dispatch(message).all(SentStamp)]
    assert {name for name, stats in bus.stats().items() for _ in range(stats.ready)} == set(sent)
    assert sum(stats.ready for stats in bus.stats().values()) == len(sent)
    return sent


@pytest.mark.parametrize(
    ("routing", "expected"),
    [
        ({RushOrder: "a", "*": "b"}, ["a"]),
        ({Order: "a", "*": "b", "shop.*": "c"}, ["a"]),
        ({Order: ["b", "a"], RushOrder: "a"}, ["a", "b"]),
        ({"shop.rush.order": "a"}, ["a"]),
        ({"test_dispatch.RushOrder": {"senders": ["c"]}}, ["c"]),
        ({"*": "a", "test_dispatch.*": "b"}, ["b"]),
        ({"*": "a", "shop.*": "b", "shop.rush.*": "c"}, ["c"]),
        ({Other: "a", "*": "b"}, ["b"]),
    ],
)
def test_class_rules_add_up_and_wildcards_are_fallbacks(routing, expected):
    assert destinations(routing, RushOrder()) == expected


def recording_bus(make_bus, **settings):
    seen = []

    @handler
    async def record(message: Message | Unchecked, context: Context):
        seen.append(context.envelope)

    return make_bus(record, **settings), seen


def test_an_unrouted_message_runs_inline_unless_the_bus_forbids_it(make_bus):
    bus, _ = recording_bus(make_bus, routing={Order: "async"})
    assert bus.dispatch(Other()).status is Status.HANDLED
    strict, _ = recording_bus(
        make_bus, routing={Order: "async"}, default_middleware={"allow_no_senders": False}
    )
    with pytest.raises(RoutingError, match="has no route"):
        strict.dispatch(Other())


def test_handle_ignores_the_routing(make_bus):
    bus, seen = recording_bus(make_bus)
    bus.handle(Order())
    assert (len(seen), bus.stats()["async"].ready) == (1, 0)


def test_sync_handles_at_once_and_refuses_what_a_queue_would(make_bus):
    bus, seen = recording_bus(make_bus, dsn="sync://")
    assert bus.dispatch(Order()).status is Status.HANDLED
    with pytest.raises(InvalidMessage):
        bus.dispatch(Unchecked("seven"))
    with pytest.raises(RoutingError, match="cannot have a delay"):
        bus.dispatch(Order(), delay=1)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"transport": "asinc"}, "Did you mean 'async'"),
        ({"queue": "nowhere"}, "has no queue 'nowhere'"),
        ({"transport": [], "delay": 5}, "would be handled inline"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 1}, "not both"),
        ({"delay": -1}, "between zero"),
        ({"delay": math.nan}, "between zero"),
        ({"delay": "5"}, "seconds or a timedelta"),
    ],
)
def test_options_that_cannot_be_honoured_raise(make_bus, options, complaint):
    bus = make_bus()
    with pytest.raises(RoutingError, match=complaint):
        bus.dispatch(Order(), **options)
    assert bus.stats()["async"].ready == 0


@pytest.mark.parametrize(
    ("message", "stamps", "error"),
    [
        (Unchecked("seven"), [], InvalidMessage),
        (Order().model_copy(update={"number": None}), [], InvalidMessage),
        (Order(text="x" * 2000), [], MessageTooLarge),
        (Order(), [Note(text="x" * 8192)], MessageTooLarge),
        (Order(), [HeadersStamp(headers={"type": "forged"})], InvalidMessage),
        (Order(), ["tenant"], InvalidMessage),
    ],
)
def test_what_a_worker_could_not_read_raises_at_dispatch(make_bus, message, stamps, error):
    bus = make_bus(max_body_size="1k")
    with pytest.raises(error):
        bus.dispatch(message, stamps=stamps)
    assert bus.stats()["async"].ready == 0


def test_id_stamps_and_queue_arrive_as_dispatched(make_bus, any_dsn, app_name):
    queues = [f"{app_name}.first", f"{app_name}.second"]
    bus, seen = recording_bus(make_bus, dsn=any_dsn, options={"queues": queues})
    bus.dispatch(Order(number=1), queue=queues[1], id="mine", stamps=[Note(text="é")])
    bus.dispatch(Order(number=2))
    assert bus.consume(queues=queues[1:], stop_when_empty=True).handled == 1
    assert [(e.id, e.message, e.last(Note)) for e in seen] == [
        ("mine", Order(number=1), Note(text="é"))
    ]


def test_a_delay_or_an_instant_is_waited_for(make_bus, any_dsn):
    arrived = {}

    @handler
    def record(order: Order):
        arrived[order.number] = time.time()

    bus = make_bus(record, dsn=any_dsn)
    bus.setup()
    started = time.time()
    bus.dispatch(Order(number=0), delay=timedelta(days=400))
    bus.dispatch(Order(number=1), delay=timedelta(seconds=0.9))
    bus.dispatch(Order(number=2), at=datetime.now(UTC) + timedelta(seconds=0.6))
    bus.dispatch(Order(number=3), at=datetime(2000, 1, 1, tzinfo=UTC))
    bus.consume(limit=3, time_limit=20, concurrency=1)
    assert list(arrived) == [3, 2, 1]
    assert arrived[1] - started >= 0.9
    assert arrived[2] - started >= 0.6


class Everything(Message):
    text: str = Field(alias="Text")
    data: bytes
    ratio: float | None
    price: Decimal
    when: datetime
    secrets: dict[str, list[SecretStr]]


@given(
    st.builds(
        Everything,
        Text=st.text(),
        data=st.binary(),
        ratio=st.floats(allow_nan=False),
        price=st.decimals(allow_nan=False, allow_infinity=False),
        when=st.datetimes(timezones=st.just(UTC)),
        secrets=st.dictionaries(st.text(), st.lists(st.text().map(SecretStr))),
    )
)
def test_a_message_arrives_equal_to_what_was_sent(message):
    seen = []

    @handler
    async def record(message: Everything):
        seen.append(message)

    bus = Bus([record], transports={"t": "in-memory://"}, routing={"*": "t"})
    bus.dispatch(message)
    bus.consume(limit=1)
    assert seen == [message]


@dataclass
class Reading:
    value: float | None


class Invoice(Message):
    amount: int = Field(0, serialization_alias="amt")
    reading: Reading | None = None


@pytest.mark.parametrize(
    "message",
    [Invoice(amount=5), Invoice(reading=Reading(math.inf)), Reading(-math.inf), Reading(None)],
)
def test_what_pydantic_would_write_lossily_arrives_whole(make_bus, message):
    seen = []

    @handler
    def record(message: Invoice | Reading):
        seen.append(message)

    bus = make_bus(record)
    bus.dispatch(message)
    bus.consume(limit=1)
    assert seen == [message]


def test_each_bus_has_its_own_middleware_and_handlers_in_the_worker_too(make_bus):
    seen = []

    async def audit(envelope, call_next):
        seen.append(f"audit {envelope.received}")
        return await call_next(envelope)

    @handler(bus="commands")
    def execute(order: Order, bus: Bus):
        seen.append(f"execute on {bus.name}")

    @handler(bus="events")
    def react(order: Order, bus: Bus):
        seen.append(f"react on {bus.name}")

    buses = {
        "commands": None,
        "events": {"middleware": [audit], "default_middleware": "allow_no_handlers"},
    }
    commands = make_bus(execute, react, buses=buses, default_bus="commands")
    commands.dispatch(Order())
    commands.named("events").dispatch(Order())
    commands.consume(limit=2, concurrency=1)
    assert seen == ["audit False", "execute on commands", "audit True", "react on events"]
    assert commands.named("events").handle(Other()) is None


def test_one_bus_serves_threads_and_successive_loops(make_bus, any_dsn):
    bus, seen = recording_bus(make_bus, dsn=any_dsn)

    async def from_tasks(start):
        await asyncio.gather(*(bus.adispatch(Order(number=start + n)) for n in range(20)))

    asyncio.run(from_tasks(0))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(bus.dispatch, (Order(number=n) for n in range(20, 180))))
    bus.close()
    asyncio.run(from_tasks(180))
    bus.consume(stop_when_empty=True)
    assert sorted(envelope.message.number for envelope in seen) == list(range(200))


FORKING_SCRIPT = """
import asyncio, os, sys
from messenger import Bus
from support.jobs import Job

def send(start):
    for number in range(start, start + 10):
        bus.dispatch(Job(number=number))
    bus.dispatch_many(Job(number=number) for number in range(start + 10, start + 19))
    asyncio.run(bus.adispatch(Job(number=start + 19)))

bus = Bus.from_yaml()
send(0)
children = []
for start in (20, 40, 60):
    if not (pid := os.fork()):
        send(start)
        sys.exit()
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
send(80)
"""


def test_a_script_may_fork_and_forget_to_close(project, durable_dsn):
    bus = project.configure(durable_dsn)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING_SCRIPT]
    done = subprocess.run(
        command, cwd=project.root, env=project.environment, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, b"")
    bus.consume(stop_when_empty=True)
    assert sorted(run["number"] for run in project.runs()) == list(range(100))
    assert len({run["id"] for run in project.runs()}) == 100


def test_importing_loads_no_driver():
    code = (
        "import sys, messenger; print({'aio_pika', 'kombu', 'sqlite3', 'typer'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


class TestDispatchMany:
    @pytest.mark.parametrize("has_middleware", [False, True])
    def test_sends_a_generator_in_order(self, make_bus, any_dsn, has_middleware):
        async def stamp(envelope, call_next):
            return await call_next(envelope.with_stamps(Note(text="seen")))

        bus, seen = recording_bus(make_bus, dsn=any_dsn, middleware=[stamp] * has_middleware)
        assert bus.dispatch_many(Order(number=n) for n in range(2500)) == 2500
        bus.consume(limit=2500, concurrency=1, time_limit=60)
        assert [envelope.message.number for envelope in seen] == list(range(2500))

    def test_streams_and_reads_its_input_outside_any_loop(self, make_bus):
        bus = make_bus()
        sent_by_the_end = []

        def orders():
            with pytest.raises(RuntimeError):
                asyncio.get_running_loop()
            yield from (Order() for _ in range(5000))
            sent_by_the_end.append(bus.stats()["async"].ready)

        bus.dispatch_many(orders())
        assert sent_by_the_end[0] >= 4000

    async def test_takes_an_async_iterable_and_options(self, make_bus):
        async def orders():
            for number in range(3):
                yield Order(number=number)

        bus = make_bus()
        assert await bus.adispatch_many(orders(), delay=60) == 3
        assert (await bus.astats())["async"].delayed == 3

    async def test_an_idle_or_cancelled_async_input_holds_nothing_back(self, make_bus):
        async def orders():
            yield Order()
            yield Order()
            await asyncio.Event().wait()

        bus = make_bus()
        idle = asyncio.create_task(bus.adispatch_many(orders()))
        await asyncio.to_thread(wait_until, lambda: bus.stats()["async"].ready == 2)
        cancelled = asyncio.create_task(bus.adispatch_many(orders()))
        await asyncio.sleep(0)
        idle.cancel(), cancelled.cancel()
        await asyncio.wait([idle, cancelled])
        assert bus.stats()["async"].ready == 4

    def test_says_which_were_not_accepted_and_sends_the_rest(self, make_bus):
        bus = make_bus()
        with pytest.raises(DispatchManyError, match=r"2 of 4 .*index 1, 2") as raised:
            bus.dispatch_many([Order(), Unchecked("x"), {}, Order()])
        assert [refusal.message for refusal in raised.value.refused] == [Unchecked("x"), {}]
        assert (raised.value.accepted, raised.value.unread) == (2, None)
        assert bus.stats()["async"].ready == 2

    def test_stops_reading_at_an_outage_and_hands_back_the_rest(self, make_bus):
        bus = make_bus(dsn=f"amqp://127.0.0.1:{free_ports(1)[0]}", send_timeout=0.3)
        with pytest.raises(DispatchManyError, match="were not read") as raised:
            bus.dispatch_many(Job(number=n) for n in range(100))
        not_accepted = [
            *(refusal.message for refusal in raised.value.refused),
            *raised.value.unread,
        ]
        assert [job.number for job in not_accepted] == list(range(100))

    def test_an_input_that_raises_loses_nothing_that_it_gave(self, make_bus):
        def orders():
            yield from (Order(), Order())
            raise OSError("the file ended")

        bus = make_bus()
        with pytest.raises(OSError, match="first 2 messages were dispatched"):
            bus.dispatch_many(orders())
        assert bus.stats()["async"].ready == 2


@dataclass
class Payment:
    amount: int


@dataclass
class CardPayment(Payment):
    last_digits: str


def test_a_field_that_would_lose_a_subclasss_own_fields_is_refused(make_bus):
    class Charge(Message):
        payments: list[Payment]

    class ChargeAny(Message):
        payments: list[Payment | CardPayment]

    bus, payments = make_bus(), [Payment(1), CardPayment(2, "4242")]
    with pytest.raises(InvalidMessage, match=r"payments\[1\] is a CardPayment.*`last_digits`"):
        bus.dispatch(Charge(payments=payments))
    bus.dispatch(Charge(payments=payments[:1]))
    bus.dispatch(ChargeAny(payments=payments))
    assert bus.stats()["async"].ready == 2
