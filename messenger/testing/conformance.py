"""The behaviour that every transport has. To run it on yours:

class TestPigeonPost(TransportConformance):
    @pytest.fixture
    def dsn(self):
        return "pigeon://localhost"
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex
from time import monotonic, sleep
from typing import Any, ClassVar

import pytest

from messenger.bus import Bus
from messenger.handlers.context import Context
from messenger.handlers.decorators import handler
from messenger.loops import call_io
from messenger.message import Message
from messenger.transport import (
    CanBrowse,
    CanCount,
    CanPurge,
    Delivery,
    Packet,
    Receiver,
    Transport,
    dead_letter_queue,
)

_PATIENCE = 20.0


class Probe(Message, name="messenger.conformance.probe"):
    number: int


class Driver:
    """A transport's port, made blocking so that a test reads from top to bottom."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.queue, self.other_queue = transport.queues
        self._receivers: list[Receiver] = []

    def send(self, *ids: object, queue: str | None = None, delay: float = 0) -> None:
        self.send_packets([Packet(str(id), b"{}", {"type": "t"}, queue, delay=delay) for id in ids])

    def send_packets(self, packets: Sequence[Packet]) -> None:
        assert call_io(self.transport.send(packets, _PATIENCE)) == [None] * len(packets)

    def receiver(self, queue: str | None = None) -> Receiver:
        self._receivers.append(call_io(self.transport.receiver(queue or self.queue)))
        return self._receivers[-1]

    def take(self, receiver: Receiver, count: int) -> list[Delivery]:
        taken: list[Delivery] = []
        deadline = monotonic() + _PATIENCE
        while len(taken) < count and monotonic() < deadline:
            taken += call_io(receiver.receive(count - len(taken), prefetch=count, wait=0.2))
        assert len(taken) == count
        return taken

    def ready_now(self, receiver: Receiver) -> list[str | None]:
        return _ids(call_io(receiver.receive(100, prefetch=100, wait=0)))

    def browse(self, queue: str, remove: Sequence[str] = ()) -> list[str | None]:
        assert isinstance(self.transport, CanBrowse)
        cursor = call_io(self.transport.browse(queue))
        seen: list[Delivery] = []
        while page := call_io(cursor.read(3)):
            assert len(page) <= 3
            call_io(cursor.remove([delivery for delivery in page if delivery.id in remove]))
            seen += page
        call_io(cursor.close())
        return _ids(seen)

    def close(self) -> None:
        for receiver in self._receivers:
            call_io(receiver.close())


class TransportConformance:
    """Subclass it under a name that starts with `Test`, and give it a `dsn` fixture.

    Each test uses the queues `{app_name}.one` and `{app_name}.two`, with their dead-letter queues.
    Override the `app_name` fixture to delete them afterwards.
    """

    is_shared: ClassVar[bool] = True
    """Two buses with one DSN see the same messages."""
    keeps_order: ClassVar[bool] = True
    ends_leases: ClassVar[bool] = True
    """The broker takes a message back from a holder that is silent but still connected."""
    crowd: ClassVar[int] = 500
    """How many messages the competing workers share."""
    lateness: ClassVar[float] = 2.0
    """How many seconds late a delay may be, on a busy test machine."""

    @pytest.fixture
    def app_name(self) -> str:
        return f"conformance{token_hex(4)}"

    @pytest.fixture
    def options(self) -> dict[str, Any]:
        return {}

    @pytest.fixture
    def make_bus(
        self, dsn: str, app_name: str, options: dict[str, Any]
    ) -> Iterator[Callable[..., Bus]]:
        buses: list[Bus] = []

        def make(*handlers: object) -> Bus:
            queues = [f"{app_name}.one", f"{app_name}.two"]
            transport = {
                "dsn": dsn,
                "options": {"queues": queues, "lease": 1, **options},
                "retry_strategy": {"max_retries": 2, "delay": 0.02},
            }
            buses.append(
                Bus(handlers, name=app_name, transports={"t": transport}, routing={Probe: "t"})
            )
            return buses[-1]

        yield make
        for bus in buses:
            bus.close()

    @pytest.fixture
    def driver(self, make_bus: Callable[..., Bus]) -> Iterator[Driver]:
        driver = Driver(make_bus().application.links["t"].transport)
        yield driver
        driver.close()

    def _arranged(self, ids: Sequence[str | None]) -> Sequence[str | None]:
        return ids if self.keeps_order else sorted(ids, key=str)

    def test_bytes_headers_and_id_arrive_unchanged(self, driver: Driver) -> None:
        bodies = [b"", bytes(range(256)), "żółć ☃".encode(), b"x" * 300_000]
        headers = {"type": "App\\Ping", "text": 'it\'s "é"; -- \n', "number": 7, "flag": True}
        driver.send_packets([Packet(f"é{i}", body, headers) for i, body in enumerate(bodies)])
        received = driver.take(driver.receiver(), len(bodies))
        assert {d.id: (d.body, d.headers) for d in received} == {
            f"é{i}": (body, headers) for i, body in enumerate(bodies)
        }

    def test_messages_arrive_in_order_and_within_the_limit(self, driver: Driver) -> None:
        driver.send(*range(200))
        receiver = driver.receiver()
        received: list[Delivery] = []
        for prefetch in (7, 50, 3, 100, 40):
            received += (batch := driver.take(receiver, prefetch))
            call_io(receiver.ack(batch))
        assert self._arranged(_ids(received)) == self._arranged(list(map(str, range(200))))

    def test_sends_that_overlap_keep_their_order(self, driver: Driver) -> None:
        async def send_overlapping() -> None:
            sends = []
            for start in range(0, 120, 3):  # From before it has connected until well after.
                packets = [Packet(str(n), b"{}", {"type": "t"}) for n in range(start, start + 3)]
                sends.append(asyncio.create_task(driver.transport.send(packets, _PATIENCE)))
                await asyncio.sleep(start % 2 * 0.01)
            assert await asyncio.gather(*sends) == [[None] * 3] * 40

        call_io(send_overlapping())
        received = _ids(driver.take(driver.receiver(), 120))
        assert self._arranged(received) == self._arranged(list(map(str, range(120))))

    def test_two_messages_may_share_an_id(self, driver: Driver) -> None:
        driver.send("same", "same")
        assert _ids(driver.take(driver.receiver(), 2)) == ["same", "same"]

    def test_queues_do_not_share_messages(self, driver: Driver) -> None:
        driver.send("default")
        driver.send("chosen", queue=driver.other_queue)
        assert driver.ready_now(driver.receiver()) == ["default"]
        assert driver.ready_now(driver.receiver(driver.other_queue)) == ["chosen"]

    def test_a_waiting_receiver_is_woken_by_a_send(self, driver: Driver) -> None:
        receiver = driver.receiver()

        async def wait_while_sending() -> list[Delivery]:
            waiting = asyncio.create_task(receiver.receive(1, prefetch=1, wait=_PATIENCE))
            await asyncio.wait([waiting], timeout=0.2)
            await driver.transport.send([Packet("late", b"", {})], _PATIENCE)
            return await asyncio.wait_for(waiting, self.lateness)

        assert _ids(call_io(wait_while_sending())) == ["late"]

    def test_stop_ends_a_wait_and_takes_no_more(self, driver: Driver) -> None:
        receiver = driver.receiver()

        async def wait_while_stopping() -> list[Delivery]:
            waiting = asyncio.create_task(receiver.receive(1, prefetch=1, wait=_PATIENCE))
            await asyncio.wait([waiting], timeout=0.2)
            await receiver.stop()
            return await asyncio.wait_for(waiting, self.lateness)

        assert call_io(wait_while_stopping()) == []
        driver.send("after")
        assert driver.ready_now(receiver) == []
        assert driver.ready_now(driver.receiver()) == ["after"]

    def test_a_prefetch_of_zero_takes_no_more_until_it_is_raised(self, driver: Driver) -> None:
        receiver = driver.receiver()
        assert driver.ready_now(receiver) == []
        assert call_io(receiver.receive(10, prefetch=0, wait=0)) == []
        driver.send("a")
        assert call_io(receiver.receive(10, prefetch=0, wait=0)) == []
        assert driver.ready_now(receiver) == ["a"]

    def test_only_what_was_not_acknowledged_comes_back_after_a_close(self, driver: Driver) -> None:
        driver.send(*range(6))
        receiver = driver.receiver()
        held = driver.take(receiver, 6)
        call_io(receiver.ack([held[0], held[1], held[4]]))
        call_io(receiver.close())
        successor = driver.receiver()
        assert sorted(map(str, _ids(driver.take(successor, 3)))) == ["2", "3", "5"]
        assert driver.ready_now(successor) == []

    def test_a_released_message_is_ready_at_once(self, driver: Driver) -> None:
        driver.send("a")
        receiver = driver.receiver()
        held = driver.take(receiver, 1)
        call_io(receiver.stop())
        call_io(receiver.release(held))
        started = monotonic()
        assert _ids(driver.take(driver.receiver(), 1)) == ["a"]
        assert monotonic() - started < (driver.transport.lease or self.lateness)

    def test_an_extended_message_is_not_handed_to_another(self, driver: Driver) -> None:
        driver.send("a")
        holder, rival = driver.receiver(), driver.receiver()
        held = driver.take(holder, 1)
        until = monotonic() + (driver.transport.lease or 0.2) * 1.25
        while monotonic() < until:
            call_io(holder.extend(held))
            assert call_io(rival.receive(1, prefetch=1, wait=0.1)) == []
        assert not held[0].lost

    def test_a_lapsed_holder_cannot_settle_for_the_new_one(self, driver: Driver) -> None:
        driver.send("a")
        lapsed, successor = driver.receiver(), driver.receiver()
        stale = driver.take(lapsed, 1)
        if driver.transport.lease is None or not self.ends_leases:
            call_io(lapsed.close())
        taken_over = driver.take(successor, 1)
        call_io(lapsed.ack(stale))
        call_io(successor.release(taken_over))
        assert _ids(driver.take(successor, 1)) == ["a"]

    def test_a_delay_is_never_early_and_holds_back_no_shorter_one(self, driver: Driver) -> None:
        receiver = driver.receiver()
        sent_at = {}
        for delay in (600, 0.73, 0.25, 0.011):
            sent_at[str(delay)] = monotonic()
            driver.send(delay, delay=delay)
        for _ in range(3):
            [delivery] = driver.take(receiver, 1)
            late = monotonic() - sent_at[str(delivery.id)] - float(str(delivery.id))
            assert 0 <= late < self.lateness
            assert delivery.headers == {"type": "t"}
            call_io(receiver.ack([delivery]))
        assert driver.ready_now(receiver) == []

    def test_a_delayed_message_reaches_only_its_queue(self, driver: Driver) -> None:
        driver.send("a", queue=driver.other_queue, delay=0.05)
        assert _ids(driver.take(driver.receiver(driver.other_queue), 1)) == ["a"]
        assert driver.ready_now(driver.receiver()) == []

    def test_it_works_again_after_a_close_with_nothing_lost(self, driver: Driver) -> None:
        driver.send("1st")
        call_io(driver.transport.close())
        driver.send("2nd")
        assert self._arranged(_ids(driver.take(driver.receiver(), 2))) == ["1st", "2nd"]

    def test_setting_up_again_keeps_the_messages(self, make_bus: Callable[..., Bus]) -> None:
        bus = make_bus()
        bus.setup()
        bus.dispatch(Probe(number=1), id="a")
        bus.setup()
        driver = Driver(bus.application.links["t"].transport)
        assert driver.ready_now(driver.receiver()) == ["a"]

    def test_it_counts_what_it_can_tell(self, driver: Driver) -> None:
        if not isinstance(transport := driver.transport, CanCount):
            pytest.skip("it cannot count")
        assert call_io(transport.count(driver.queue)).ready == 0
        driver.send(*range(5))
        driver.send("later", delay=600)
        driver.take(driver.receiver(), 2)
        counts = call_io(transport.count(driver.queue))
        assert counts.ready == 3
        assert counts.delayed in (1, None)
        assert counts.in_flight in (2, None)

    def test_purge_empties_one_queue(self, driver: Driver) -> None:
        if not isinstance(transport := driver.transport, CanPurge):
            pytest.skip("it cannot purge")
        driver.send(*range(5))
        driver.send("kept", queue=driver.other_queue)
        assert call_io(transport.purge(driver.queue)) == 5
        assert driver.ready_now(driver.receiver()) == []
        assert driver.ready_now(driver.receiver(driver.other_queue)) == ["kept"]

    def test_browsing_loses_nothing_however_often(self, driver: Driver) -> None:
        dead = dead_letter_queue(driver.queue)
        assert driver.browse(dead) == []
        driver.send(*"abcdefg", queue=dead)
        for _ in range(25):
            assert self._arranged(driver.browse(dead)) == list("abcdefg")
        driver.browse(dead, remove="bcf")
        assert self._arranged(driver.browse(dead)) == list("adeg")

    def test_a_pass_ends_though_more_keep_coming(self, driver: Driver) -> None:
        assert isinstance(driver.transport, CanBrowse)
        dead = dead_letter_queue(driver.queue)
        driver.send("a", "b", queue=dead)
        cursor = call_io(driver.transport.browse(dead))
        seen: list[Delivery] = []
        while len(seen) < 10 and (page := call_io(cursor.read(1))):
            seen += page
            driver.send("newer", queue=dead)
            call_io(cursor.remove(page))
        call_io(cursor.close())
        assert _ids(seen) == ["a", "b"] if self.keeps_order else len(seen) == 2

    def test_competing_workers_run_each_message_once(self, make_bus: Callable[..., Bus]) -> None:
        runs: list[int] = []

        @handler
        def record(message: Probe) -> None:
            sleep(0.001)
            runs.append(message.number)

        buses = [make_bus(record) for _ in range(3)] if self.is_shared else [make_bus(record)] * 3
        buses[0].dispatch_many(Probe(number=number) for number in range(self.crowd))
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda bus: bus.consume(stop_when_empty=True), buses))
        buses[0].consume(stop_when_empty=True)
        assert Counter(runs) == Counter(range(self.crowd))

    def test_a_failure_is_retried_parked_and_replayed(self, make_bus: Callable[..., Bus]) -> None:
        attempts: list[tuple[str, int]] = []

        @handler
        async def fail_three_times(message: Probe, context: Context) -> None:
            attempts.append((context.id, context.attempt))
            if len(attempts) <= 3:
                raise ValueError("not yet")

        bus = make_bus(fail_three_times)
        queue = bus.application.links["t"].queues[1]
        sent = bus.dispatch(Probe(number=1), queue=queue)
        assert bus.consume(limit=3, time_limit=_PATIENCE).failed == 1
        [parked] = bus.failed.show()
        assert (parked.id, parked.queue, parked.attempts) == (sent.id, queue, 3)
        assert (parked.error, parked.body) == ("ValueError: not yet", b'{"number":1}')
        assert bus.failed.retry(all=True).replayed == [sent.id]
        assert bus.consume(queues=[queue], limit=1, time_limit=_PATIENCE).handled == 1
        assert attempts == [(sent.id, 1), (sent.id, 2), (sent.id, 3), (sent.id, 1)]
        assert bus.failed.show() == []


def _ids(deliveries: Sequence[Delivery]) -> list[str | None]:
    return [delivery.id for delivery in deliveries]
