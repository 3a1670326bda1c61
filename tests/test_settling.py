"""A state machine over a worker whose transport fails, drops its link and loses its replies."""

import threading
from collections import Counter
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from messenger import (
    Bus,
    Context,
    Message,
    OutcomeUnknown,
    Release,
    TransportUnavailable,
    Unrecoverable,
    handler,
)
from messenger.worker import runner
from messenger_transports import memory
from support.waiting import wait_until


class Work(Message):
    fate: str


class Broker:
    """Stands between the worker and the in-memory queues, and checks each ack as it comes."""

    def __init__(self, patch):
        self.faults = Counter()
        self.stored = Counter()
        self.acknowledged = Counter()
        self.succeeded = set()
        self.early_acks = []
        self.receivers = set()
        send, ack = memory.MemoryTransport.send, memory.MemoryReceiver.ack
        receive, release = memory.MemoryReceiver.receive, memory.MemoryReceiver.release

        async def faulty_send(transport, packets, timeout):
            if packets[0].queue and self._strikes("send"):
                raise TransportUnavailable("down")
            self.stored.update(packet.id for packet in packets)
            results = await send(transport, packets, timeout)
            if packets[0].queue and self._strikes("reply"):
                return [OutcomeUnknown("no reply", packet.id) for packet in packets]
            return results

        async def faulty_ack(receiver, deliveries):
            if self._strikes("ack"):
                raise TransportUnavailable("down")
            for id in (delivery.id for delivery in deliveries if not delivery.lost):
                self.acknowledged[id] += 1
                if id not in self.succeeded and self.acknowledged[id] >= self.stored[id]:
                    self.early_acks.append(id)
            await ack(receiver, deliveries)

        async def faulty_receive(receiver, limit, *, prefetch, wait):
            if self._strikes("link"):
                for delivery in (held := list(receiver._held)):
                    delivery.lost = True
                    self._returned.add(delivery.receipt[1])
                await release(receiver, held)
            deliveries = await receive(receiver, limit, prefetch=prefetch, wait=min(wait, 0.01))
            for delivery in deliveries:
                delivery.returns = -(delivery.receipt[1] in self._returned)
            return deliveries

        self._returned = set()
        patch.setattr(memory.MemoryTransport, "send", faulty_send)
        patch.setattr(memory.MemoryReceiver, "ack", faulty_ack)
        patch.setattr(memory.MemoryReceiver, "receive", faulty_receive)

    def _strikes(self, fault):
        self.faults[fault] -= (strikes := self.faults[fault] > 0)
        return strikes


class Settling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(runner, "_PAUSE_BETWEEN_TRIES", 0.01)
        self.broker = Broker(self.patch)
        self.ids = count()
        self.fates = {}
        released = set()

        @handler
        def work(message: Work, context: Context):
            if message.fate == "released" and context.id not in released:
                released.add(context.id)
                raise Release
            if message.fate == "unrecoverable":
                raise Unrecoverable
            if message.fate == "failing" or (message.fate == "flaky" and context.attempt == 1):
                raise ValueError
            self.broker.succeeded.add(context.id)

        transport = {"dsn": "in-memory://", "retry_strategy": {"max_retries": 1, "delay": 0.001}}
        self.bus = Bus([work], transports={"a": transport}, routing={"*": "a"}, send_timeout=0.2)
        self.start()

    def start(self):
        self.worker = self.bus.worker(concurrency=3)
        self.thread = threading.Thread(target=self.worker.run)
        self.thread.start()

    def stop(self):
        self.worker.stop()
        self.thread.join()

    @rule(fate=st.sampled_from(["fine", "flaky", "failing", "unrecoverable", "released"]))
    def dispatch(self, fate):
        self.fates[self.bus.dispatch(Work(fate=fate), id=str(next(self.ids))).id] = fate

    @rule(fault=st.sampled_from(["send", "reply", "ack", "link"]))
    def arm(self, fault):
        self.broker.faults[fault] = 1

    @rule()
    def restart(self):
        self.stop()
        self.start()

    @invariant()
    def nothing_is_acknowledged_before_its_successor_is_stored(self):
        assert not self.broker.early_acks

    def teardown(self):
        def has_ended():
            stats = self.bus.stats()["a"]
            return (stats.ready, stats.delayed, stats.in_flight) == (0, 0, 0)

        try:
            wait_until(has_ended)
        finally:
            self.stop()
            self.patch.undo()
        doomed = {id for id, fate in self.fates.items() if fate in ("failing", "unrecoverable")}
        assert {parked.id for parked in self.bus.failed.show()} == doomed
        assert self.broker.succeeded == self.fates.keys() - doomed
        assert not self.broker.early_acks


TestSettling = Settling.TestCase
TestSettling.settings = settings(max_examples=15, stateful_step_count=25)
