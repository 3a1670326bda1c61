"""Events and their listeners, and the events by which the bus tells of its own work."""

import asyncio

import pytest

from messenger import (
    Bus,
    Chain,
    ConfigurationError,
    Context,
    Event,
    LifecycleEvent,
    Message,
    MessageEvent,
    MessageFailed,
    MessageHandled,
    MessageReceived,
    MessageSent,
    Status,
    Unrecoverable,
    WorkerStopped,
    handler,
)
from support.flows import Tenant


class OrderEvent(Event):
    number: int = 0


class Placed(OrderEvent, name="placed"):
    pass


class Shipped(OrderEvent, name="shipped"):
    pass


class Task(Message, name="task"):
    fail_times: int = 0


@handler
def run_task(task: Task, context: Context):
    if context.attempt <= task.fail_times:
        raise ValueError("not yet")


def listener(name, heard, *, gives=None, fail_times=0, **options):
    def listen(event: Placed, context: Context):
        heard.append(name)
        if context.attempt <= fail_times:
            raise ValueError(name)
        return gives

    return handler(name=name, **options)(listen)


def drain(bus, *transports):
    return bus.consume(*transports, stop_when_empty=True, time_limit=60)


def test_functions_classes_and_subscribers_listen_by_priority_and_to_base_classes():
    heard = []

    @handler(priority=-1)
    async def audit(event: OrderEvent):
        heard.append(f"audit {type(event).__name__}")

    @handler
    class Mailer:
        def __call__(self, event: Placed):
            heard.append("mail")

    class Stock:
        @handler(priority=5)
        def reserve(self, event: Placed):
            heard.append("reserve")

        @handler
        def release(self, event: Shipped):
            heard.append("release")

    bus = Bus([audit, Mailer, Stock])
    bus.dispatch(Placed())
    bus.dispatch(Shipped())
    assert heard == ["reserve", "mail", "audit Placed", "release", "audit Shipped"]


@pytest.mark.parametrize(("gives", "expected"), [(False, "ab"), (None, "abc"), (0, "abc")])
def test_only_false_stops_the_later_listeners(gives, expected):
    async def passes(envelope, call_next):
        return await call_next(envelope)

    heard = []
    second = listener("b", heard, gives=gives, middleware=[passes])
    Bus([listener("a", heard), second, listener("c", heard)]).dispatch(Placed())
    assert heard == list(expected)


def test_a_retry_reaches_neither_those_that_succeeded_nor_those_that_were_stopped(
    make_bus, any_dsn
):
    heard = []
    listeners = listener("a", heard, fail_times=1), listener("b", heard, gives=False)
    bus = make_bus(*listeners, listener("c", heard), dsn=any_dsn)
    bus.dispatch(Placed())
    drain(bus)
    assert heard == list("aba")


def test_a_worker_that_listens_to_a_base_class_reads_its_subclasses(make_bus):
    heard = []

    @handler
    def audit(event: OrderEvent):
        heard.append(event)

    bus = make_bus(audit)
    bus.dispatch(Shipped(number=7))
    drain(bus)
    assert heard == [Shipped(number=7)]


def test_an_event_with_no_listener_is_no_error(make_bus):
    assert Bus([]).dispatch(Placed()).status is Status.HANDLED
    bus = make_bus(run_task, messages=[Placed])
    bus.dispatch(Placed())
    assert (drain(bus).handled, bus.failed.show()) == (1, [])


def test_each_queued_listener_is_a_message_of_its_own_with_its_own_retries(make_bus, any_dsn):
    heard = []
    bus = make_bus(
        listener("inline", heard),
        listener("steady", heard, queue_on="async"),
        listener("flaky", heard, queue_on="async", fail_times=2),
        listener("broken", heard, queue_on="async", fail_times=9, retry={"max_retries": 0}),
        dsn=any_dsn,
        routing={},
    )
    bus.dispatch(Placed())
    assert heard == ["inline"]
    drain(bus)
    assert sorted(heard) == ["broken", *["flaky"] * 3, "inline", "steady"]
    bus.failed.retry(all=True)
    drain(bus)
    assert heard[6:] == ["broken"]


def test_a_queued_listener_has_the_events_stamps_and_can_be_stopped_before_it_is_queued(make_bus):
    heard = []

    @handler(priority=1)
    def veto(event: Placed):
        return event.number != 13

    @handler(queue_on="async")
    def mail(event: Placed, context: Context):
        heard.append((event.number, context.envelope.last(Tenant).name, context.causation_id))

    bus = make_bus(veto, mail, routing={})
    sent = [bus.dispatch(Placed(number=n), stamps=[Tenant(name="t")]) for n in (7, 13)]
    drain(bus)
    assert heard == [(7, "t", sent[0].id)]


def test_the_life_of_a_worker_and_its_messages_is_told_in_order(make_bus, any_dsn):
    events = []

    @handler
    def note(event: LifecycleEvent):
        events.append(event)

    bus = make_bus(run_task, note, dsn=any_dsn, retry={"max_retries": 1, "delay": 0.01})
    good, bad = bus.dispatch(Task()), bus.dispatch(Task(fail_times=9))
    assert drain(bus).handled == 1

    def about(sent):
        own = [event for event in events if getattr(event, "id", None) == sent.id]
        assert {(e.type, e.transport, e.message) for e in own} == {("task", "async", sent.message)}
        return [(type(event).__name__.removeprefix("Message"), event.attempt) for event in own]

    assert about(good) == [("Sent", 1), ("Received", 1), ("Handled", 1)]
    assert about(bad) == [
        ("Sent", 1),
        ("Received", 1),
        ("Retried", 1),
        ("Received", 2),
        ("Failed", 2),
    ]
    started, stopped = events[2], events[-1]
    assert (type(started).__name__, started.transports) == ("WorkerStarted", ("async",))
    assert isinstance(stopped, WorkerStopped)
    assert [str(e.error) for e in events if isinstance(e, MessageFailed)] == ["not yet"]


def test_every_way_of_sending_is_heard(make_bus):
    heard = []

    @handler
    async def note(event: MessageSent):
        heard.append(event.id)

    bus = make_bus(run_task, note)
    bus.dispatch(Task(), unique=True)
    asyncio.run(bus.adispatch(Task()))
    bus.dispatch_many([Task(), Task()])
    bus.dispatch(Chain([Task(), Task()]))
    assert drain(bus).handled == len(heard) == len(set(heard)) == 6


def test_lifecycle_events_reach_only_those_that_name_them(make_bus):
    heard = []

    @handler
    def everything(message: Event | Message):
        heard.append(message)

    @handler
    def named(event: MessageHandled):
        heard.append(type(event))

    bus = make_bus(everything, named)
    bus.dispatch(Placed())
    drain(bus)
    assert heard == [Placed(), MessageHandled]


def test_no_lifecycle_event_is_built_while_nobody_listens(make_bus, monkeypatch):
    def refuse(*arguments, **fields):
        raise AssertionError

    monkeypatch.setattr(MessageEvent, "__init__", refuse)
    monkeypatch.setattr(MessageEvent, "model_construct", refuse)
    bus = make_bus(run_task)
    bus.dispatch(Task(fail_times=1))
    assert drain(bus).handled == 1


@pytest.mark.parametrize("error", [ValueError, Unrecoverable, SystemExit, asyncio.CancelledError])
def test_a_lifecycle_listener_that_fails_changes_nothing(make_bus, caplog, error):
    @handler
    async def fail(event: LifecycleEvent):
        raise (ValueError if isinstance(event, MessageSent) else error)("in the listener")

    bus = make_bus(run_task, fail)
    assert bus.dispatch(Task(fail_times=1)).status is Status.SENT
    assert (drain(bus).handled, bus.failed.show()) == (1, [])
    assert "A listener of MessageHandled failed" in caplog.text


def test_a_listener_that_sends_does_not_hear_itself(make_bus):
    heard = []

    @handler
    def echo(event: MessageSent, bus: Bus, context: Context):
        heard.append(event.type)
        if len(heard) < 5:
            bus.dispatch(Placed())
            context.dispatch(Shipped())

    bus = make_bus(run_task, echo, messages=[Placed, Shipped])
    bus.dispatch(Chain([Task(), Task()]))
    assert (drain(bus).handled, heard) == (6, ["task", "task"])


def test_a_lifecycle_listener_cannot_be_queued(make_bus):
    @handler(queue_on="async")
    def later(event: MessageReceived): ...

    with pytest.raises(ConfigurationError, match="stay in the process"):
        make_bus(later).check()


def test_a_message_that_cannot_be_decoded_is_told_as_failed(make_bus, sqlite_dsn):
    heard = []

    @handler
    def note(event: MessageFailed):
        heard.append((event.type, event.message, type(event.error).__name__))

    bus = make_bus(note, dsn=sqlite_dsn)
    bus.dispatch(Task())
    drain(bus)
    assert heard == [("task", None, "UndecodableMessage")]
