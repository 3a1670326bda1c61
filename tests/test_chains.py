"""Chains: one step after another."""

import asyncio
import json
import signal
import time

import pytest
from pydantic import RootModel

from messenger import (
    Batch,
    Chain,
    Context,
    InvalidMessage,
    Message,
    RoutingError,
    Status,
    Step,
    Unrecoverable,
    handler,
)
from support.flows import Flows, Local, Part, Tenant, part, parts, run_part, watch_sends
from support.waiting import wait_until


@pytest.fixture
def everywhere(project, any_dsn):
    flows = Flows(project, any_dsn)
    flows.configure()
    return flows


@pytest.fixture
def flows(project):
    flows = Flows(project, "in-memory://")
    flows.configure()
    return flows


def test_each_step_waits_for_the_one_before_even_through_its_retries(everywhere):
    steps = [part("a"), part("b", fail_times=2), part("c", discards=True), part("d")]
    sent = everywhere.bus.dispatch(Chain(steps, catch=part("catch")))
    assert sent.status is Status.SENT
    everywhere.drain()
    assert everywhere.names() == list("abbbcd")
    assert everywhere.run("a")["id"] == sent.id


def test_a_final_failure_sends_catch_once_and_a_replay_resumes_the_chain(everywhere):
    bus = everywhere.bus
    bus.dispatch(Chain([part("a"), part("b", breaks=True), part("c")], catch=part("catch")))
    everywhere.drain()
    assert everywhere.names() == ["a", "b", "catch"]
    assert everywhere.run("catch")["failure"] == {
        "id": everywhere.run("b")["id"],
        "type": "part",
        "error": "Unrecoverable: b broke",
        "attempts": 1,
    }
    bus.failed.retry(all=True)
    everywhere.drain()
    everywhere.replay()
    assert everywhere.names() == ["a", "b", "catch", "b", "b", "c"]
    assert (everywhere.run("c")["failure"], bus.failed.show()) == (None, [])


def test_a_later_step_that_fails_after_a_replay_is_caught_too(flows):
    flows.bus.dispatch(Chain([part("a", breaks=True), part("b", fail_times=9)], catch=part("!")))
    flows.drain()
    flows.replay()
    assert flows.names() == list("a!abbbb!")
    assert flows.project.runs()[-1]["failure"]["attempts"] == 4


def test_a_chain_needs_no_store_and_each_step_takes_its_own_route(project, amqp_url):
    transports = {"first": amqp_url, "second": amqp_url}
    flows = Flows(project, amqp_url)
    bus = flows.configure(store=None, transports=transports, routing={"part": "first"})
    assert not bus.application.storage.is_set
    bus.dispatch(Chain([part("a"), Step(part("b"), transport="second"), part("c")]))
    for transport, names in (("first", "a"), ("first", "a"), ("second", "ab"), ("first", "abc")):
        flows.drain(transport)
        assert flows.names() == list(names)


def test_a_step_is_its_own_json_with_the_rest_as_one_more_field(flows, monkeypatch):
    bodies = []
    watch_sends(flows.bus, monkeypatch, lambda packet: bodies.append(packet.body) or [packet])
    steps = parts(['}"$chain":é', "b"])
    flows.bus.dispatch(Chain(steps))
    flows.drain()
    first, last = map(json.loads, bodies)
    rest = first.pop("$chain")
    assert [first, last] == [each.model_dump(mode="json") for each in steps]
    [[step]] = [chain["steps"] for chain in rest["data"]]
    assert (rest["v"], json.loads(step["body"])) == (1, last)


def test_a_step_with_no_fields_or_that_forbids_unknown_ones_can_carry_the_rest(make_bus):
    class Strict(Message, extra="forbid"):
        pass

    seen = []

    @handler
    def note(message: Strict):
        seen.append(message)

    bus = make_bus(note)
    bus.dispatch(Chain([Strict(), Strict()]))
    bus.consume(stop_when_empty=True)
    assert seen == [Strict(), Strict()]


def test_a_handler_can_prepend_and_append_and_only_its_success_counts(flows):
    first = part("a", fail_times=1, prepends=parts("12"), appends=[part("y", appends=parts("z"))])
    flows.bus.dispatch(Chain([first, part("b")]))
    flows.drain()
    assert flows.names() == list("aa12byz")


def test_steps_added_by_one_handler_survive_the_retry_of_another(flows, make_bus):
    @handler
    def flaky(message: Part, context: Context):
        if message.name == "a" and context.attempt == 1:
            raise ValueError

    flows.bus = make_bus(run_part, flaky)
    flows.bus.dispatch(Chain([part("a", appends=parts("c")), part("b")]))
    flows.drain()
    assert flows.names() == list("abc")


def test_a_failure_in_an_inner_chain_is_caught_from_the_inside_out(flows):
    inner = Chain([part("b", breaks=True), part("c")], catch=part("inner"))
    flows.bus.dispatch(Chain([part("a"), inner, part("d")], catch=part("outer")))
    flows.drain(concurrency=1)
    flows.replay()
    assert flows.names() == ["a", "b", "inner", "outer", "b", "c", "d"]


def test_every_message_of_a_catch_is_told_the_failure(flows):
    catch = Chain([part("x"), Batch([[part("y"), part("z")]])])
    flows.bus.dispatch(Chain([part("a", breaks=True)], catch=catch))
    flows.drain()
    assert {flows.run(name)["failure"]["error"] for name in "xyz"} == {"Unrecoverable: a broke"}


def test_a_step_that_cannot_be_decoded_is_caught_and_keeps_the_rest(flows, make_bus, sqlite_dsn):
    class New(Message, name="new"):
        pass

    @handler
    def take_new(message: New): ...

    old, new = make_bus(run_part, dsn=sqlite_dsn), make_bus(run_part, take_new, dsn=sqlite_dsn)
    new.dispatch(Chain([New(), part("b")], catch=part("catch")))
    old.consume(stop_when_empty=True)
    assert "no message called 'new'" in flows.run("catch")["failure"]["error"]
    flows.bus = new
    flows.replay()
    assert flows.names() == ["catch", "b"]


def test_a_next_step_that_is_refused_parks_its_parent_whose_handler_does_not_run_again(
    flows, make_bus, sqlite_dsn
):
    full = make_bus(run_part, transports={"async": sqlite_dsn, "other": sqlite_dsn})
    full.dispatch(Chain([part("a"), Step(part("b"), transport="other")], catch=part("catch")))
    make_bus(run_part, dsn=sqlite_dsn).consume(stop_when_empty=True)
    assert "routed to 'other'" in flows.run("catch")["failure"]["error"]
    flows.bus = full
    flows.replay()
    assert flows.names() == ["a", "catch", "b"]


def test_unrouted_steps_run_at_the_caller_and_then_on_the_workers_own_queue(flows):
    bus = flows.configure(routing={})
    bus.dispatch(Chain([Local(name="a"), Step(part("b"), transport="async"), Local(name="c")]))
    assert flows.names() == ["a"]
    assert flows.drain().handled == 2
    assert flows.names() == list("abc")


def test_an_inline_failure_is_caught_and_raised(flows):
    bus = flows.configure(routing={})
    steps = [part("a", prepends=[part("b", breaks=True)]), part("c")]
    with pytest.raises(Unrecoverable, match="b broke"):
        bus.dispatch(Chain(steps, catch=part("catch")))
    assert flows.names() == ["a", "b", "catch"]


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: [m], lambda m: Batch([m])])
def test_a_long_inline_chain_does_not_overflow_the_stack(flows, wrap):
    sent = flows.configure(routing={}).dispatch(Chain(map(wrap, parts(range(400)))))
    assert (sent.status, flows.names()) == (Status.HANDLED, list(map(str, range(400))))


def test_options_of_the_dispatch_reach_every_step_but_its_delay_only_the_first(flows):
    options = {"queues": ["one", "two"]}
    transports = {"async": "in-memory://", "other": {"dsn": "in-memory://", "options": options}}
    bus, started = flows.configure(transports=transports), time.time()
    steps = [Step(part("x"), when=False), part("a"), part("b"), Step(part("c"), delay=0.1)]
    bus.dispatch(Chain(steps), delay=1, transport="other", queue="two", stamps=[Tenant(name="t")])
    bus.consume("other", queues=["two"], limit=3, time_limit=30)
    a, b, c = flows.project.runs()
    assert a["time"] - started >= 1 > b["time"] - a["time"]
    assert c["time"] - b["time"] >= 0.1
    assert [(run["name"], run["tenant"]) for run in (a, b, c)] == [(n, "t") for n in "abc"]


@pytest.mark.parametrize("breaks", [False, True])
def test_a_unique_chain_holds_its_key_until_it_ends(flows, breaks):
    def dispatch():
        return flows.bus.dispatch(Chain([part("a"), part("b", breaks=breaks)]), unique="k").status

    assert dispatch() is Status.SENT
    flows.drain(limit=1)
    assert dispatch() is Status.DUPLICATE
    flows.drain()
    assert (dispatch(), flows.names()) == (Status.SENT, ["a", "b"])


def test_a_step_that_is_refused_as_a_duplicate_does_not_stop_the_chain(flows):
    flows.bus.dispatch(part("holder"), unique="k", delay=60)
    steps = [Step(part("a"), unique="k"), Step(part("b"), transport=())]
    assert flows.bus.dispatch(Chain(steps)).status is Status.HANDLED
    assert flows.names() == ["b"]


@pytest.mark.parametrize("routing", [{"*": "async"}, {}])
@pytest.mark.parametrize("given", [None, "request-7"])
def test_all_parts_share_a_correlation_id_and_each_is_caused_by_the_last(flows, routing, given):
    inner = Batch([part("a"), part("b")], then=part("then"))
    chain = Chain([Batch([]), inner, part("c"), part("d")])
    sent = flows.configure(routing=routing).dispatch(chain, correlation_id=given)
    flows.drain()
    runs = {run["name"]: run for run in flows.project.runs()}
    assert {run["correlation"] for run in runs.values()} == {given or sent.id}
    assert (runs["a"]["causation"], runs["b"]["causation"]) == (None, None)
    assert runs["d"]["causation"] == runs["c"]["id"]


def test_a_plain_chain_is_correlated_by_its_own_id(flows):
    sent = flows.bus.dispatch(Chain([*parts("ab"), part("c", breaks=True)], catch=part("!")))
    flows.drain()
    runs = flows.project.runs()
    assert [run["correlation"] for run in runs] == [sent.id] * 4
    assert [run["causation"] for run in runs] == [None, *(run["id"] for run in runs[:3])]


def test_a_chain_can_be_sent_from_asyncio_in_bulk_or_as_a_follow_on(flows, make_bus):
    class Start(Message):
        pass

    @handler
    def start(message: Start, context: Context):
        context.dispatch(Chain(parts("ef")))

    bus = flows.bus = make_bus(run_part, start)
    asyncio.run(bus.adispatch(Chain(parts("ab"))))
    bus.dispatch_many([Chain(parts("cd")), Start(), Chain([])])
    flows.drain(concurrency=1)
    assert sorted(flows.names()) == list("abcdef")


class Numbers(RootModel[list[int]]):
    pass


def nested(depth):
    return Chain([nested(depth - 1) if depth else part("a")])


@pytest.mark.parametrize(
    ("chain", "error", "says"),
    [
        (Chain([part("a"), "b"]), InvalidMessage, "type str is not a message"),
        (Chain([part("a")], catch=Part), InvalidMessage, "an instance of it"),
        (Chain("ab"), InvalidMessage, "Expected a list of messages"),
        (Chain(iter(lambda: part("a"), None)), InvalidMessage, "at most 1,000 steps"),
        (Chain([Numbers([1]), part("a")]), InvalidMessage, "has to be a JSON object"),
        (nested(20), InvalidMessage, "at most 16 deep"),
        (Chain([part("a"), Step(part("b"), transport="asinc")]), RoutingError, "mean 'async'"),
        (Chain([Step(part("a"), transport=["async", "b"]), part("c")]), RoutingError, "several"),
    ],
)
def test_a_mistake_in_any_step_is_explained_and_sends_nothing(flows, chain, error, says):
    bus = flows.configure(transports={"async": "in-memory://", "b": "in-memory://"})
    with pytest.raises(error, match=says):
        bus.dispatch(chain)
    assert [stats.ready for stats in bus.stats().values()] == [0, 0]


def test_a_worker_killed_between_two_steps_does_not_break_the_chain(project, sqlite_dsn):
    flows = Flows(project, sqlite_dsn)
    bus = flows.configure(options={"lease": "1s"}, handlers=["support.dying"])
    (project.root / "doom").write_text("b")
    bus.dispatch(Chain(parts("abc")))
    assert project.start_worker().process.wait(60) == -signal.SIGKILL
    assert flows.names() == ["a"]
    worker = project.start_worker()
    wait_until(lambda: "c" in flows.names(), 60, worker.log)
    assert flows.names() == list("aabc")
