"""Batches: members side by side, and the callbacks that follow them."""

import asyncio
import json
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest
import redis

from messenger import (
    Batch,
    BatchError,
    Chain,
    ConfigurationError,
    Context,
    InvalidMessage,
    Message,
    Status,
    Step,
    StoreUnavailable,
    Unrecoverable,
    clock,
    handler,
)
from support.flows import (
    Flows,
    Part,
    callbacks,
    counts,
    part,
    parts,
    run_part,
    send_again,
    watch_sends,
)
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


@pytest.fixture
def on_sqlite(project, sqlite_dsn):
    flows = Flows(project, sqlite_dsn)
    flows.configure(options={"lease": "1s"})
    return flows


def dispatch(flows, members, **options):
    return flows.bus.find_batch(flows.bus.dispatch(Batch(members, **callbacks() | options)).id)


def called(flows):
    return sorted(name for name in flows.names() if name.endswith(("then", "catch", "finally")))


def assert_finished(flows, batch):
    assert flows.run("finally")["batch"] == {"id": batch.id, "pending": 0, "progress": 100}


@pytest.mark.parametrize("size", [0, 1, 40])
def test_then_and_finally_follow_the_last_member(flows, size):
    batch = dispatch(flows, parts(range(size)), name="import")
    assert (batch.name, batch.pending, batch.finished) == ("import", size, size == 0)
    flows.drain()
    assert sorted(flows.names()[size:]) == ["finally", "then"]
    assert_finished(flows, batch)
    batch = batch.fresh()
    assert (counts(batch), batch.processed, batch.state) == ((size, size, 0, 0), size, "succeeded")
    assert flows.run("finally")["failure"] is None


@pytest.mark.parametrize(
    ("transport", "store"),
    [("postgres",) * 2, ("mysql",) * 2, ("beanstalkd", "redis"), ("sqs", "sqlite")],
)
def test_workflows_run_on_the_other_transports_and_stores(project, dsn_of, transport, store):
    flows = Flows(project, dsn_of(transport))
    bus = flows.configure(store=dsn_of(store), retry={"max_retries": 0})
    members = [part("a", adds=parts("b")), [part("c", breaks=True), part("d")]]
    bus.dispatch(Chain([Batch(members, allow_failures=True, **callbacks()), part("e")]))
    flows.drain()
    flows.replay()
    assert sorted(flows.names()) == sorted([*"abccde", "then", "catch", "finally"])
    assert counts(bus.batches.newest()[0]) == (3, 3, 0, 0)


def test_members_run_side_by_side(flows):
    batch = dispatch(flows, [part("a", waits=True), part("b", waits=True), part("c")])
    with flows.worker_in_a_thread():
        wait_until(lambda: batch.fresh().processed == 1 and len(flows.names()) == 3)
        assert (batch.fresh().progress, batch.fresh().state) == (33, "running")
        flows.project.open_gate()
        wait_until(lambda: len(flows.names()) == 5)
    assert called(flows) == ["finally", "then"]


def test_the_first_final_failure_cancels_the_rest(everywhere):
    batch = dispatch(everywhere, [part("a"), part("b", breaks=True), *parts("cde")])
    everywhere.drain(concurrency=1)
    assert everywhere.names() == ["a", "b", "catch", "finally"]
    assert_finished(everywhere, batch)
    for name in ("catch", "finally"):
        assert everywhere.run(name)["failure"]["id"] == everywhere.run("b")["id"]
    batch = batch.fresh()
    assert (counts(batch), batch.cancelled, batch.state) == ((5, 1, 1, 3), True, "failed")
    everywhere.replay()
    assert (counts(batch.fresh()), called(everywhere)) == ((5, 2, 0, 3), ["catch", "finally"])


@pytest.mark.parametrize("allow_failures", [True, False])
def test_replays_correct_the_counts_and_send_then_but_no_second_finally(flows, allow_failures):
    members = [part("a"), *[part("b", breaks=True)] * (2 if allow_failures else 1)]
    batch = dispatch(flows, members, allow_failures=allow_failures)
    flows.drain(concurrency=1)
    flows.bus.failed.retry(all=True)
    flows.drain()
    size = len(members)
    assert (counts(batch.fresh()), called(flows)) == (
        (size, 1, size - 1, 0),
        ["catch", "finally"],
    )
    flows.replay()
    batch = batch.fresh()
    assert (counts(batch), batch.state, batch.cancelled) == ((size, size, 0, 0), "succeeded", False)
    assert called(flows) == ["catch", "finally", "then"]


def test_finally_fires_once_however_the_members_end(everywhere):
    class Unknown(Message, name="unknown"):
        pass

    everywhere.bus.dispatch(part("holder"), unique="k")
    members = [
        part("succeeds"),
        part("retries", fail_times=1),
        part("fails", fail_times=9),
        [part("link"), part("broken link", breaks=True), part("never")],
        part("discarded", discards=True),
        Step(part("never"), unique="k"),
        Step(part("never"), when=False),
        Unknown(),
    ]
    batch = dispatch(everywhere, members, allow_failures=True)
    everywhere.drain()
    assert (counts(batch.fresh()), called(everywhere)) == ((7, 4, 3, 0), ["catch", "finally"])
    assert "never" not in everywhere.names()
    assert_finished(everywhere, batch)


def test_cancelling_skips_what_has_not_started_even_deep_inside(flows):
    inner = Batch([Batch(parts("xy"), **callbacks("deep "))], **callbacks("inner "))
    chain = Chain([part("a", cancels=True), part("x")], catch=part("chain catch"))
    batch = dispatch(flows, [chain, Chain([part("y")])])
    flows.drain(concurrency=1)
    assert (counts(batch.fresh()), flows.names()) == ((2, 0, 0, 2), ["a", "finally"])

    batch = dispatch(flows, [Chain([inner, part("z")], catch=part("chain catch"))])
    assert batch.cancel().state == "cancelling"
    flows.drain()
    assert sorted(flows.names()[2:]) == ["deep finally", "finally", "inner finally"]
    assert {each.state for each in flows.bus.batches.newest()} == {"cancelled"}


def test_a_cancelled_batch_sends_no_then_and_a_finished_one_cannot_be_cancelled(flows):
    cancelled, done = dispatch(flows, [part("a", cancels=True)]), dispatch(flows, [], then=None)
    flows.drain()
    assert (cancelled.fresh().state, done.cancel().state) == ("cancelled", "succeeded")
    assert called(flows) == ["finally", "finally"]


def test_force_ends_a_batch_whose_members_were_purged(flows):
    batch = dispatch(flows, [Part()] * 5000)
    flows.drain(limit=3)
    flows.bus.purge()
    assert not batch.cancel().finished
    assert counts(batch.cancel(force=True)) == (5000, 3, 0, 4997)
    flows.drain()
    assert called(flows) == ["finally"]


def test_a_member_adds_members_once_and_only_if_it_succeeds(flows):
    adds = [part("b", adds=parts("c")), part("d")]
    members = [part("a", fail_times=1, adds=adds), part("e", breaks=True, adds=parts("x"))]
    batch = dispatch(flows, members, allow_failures=True)
    batch.add(parts("f"))
    flows.drain()
    assert counts(batch.fresh()) == (6, 5, 1, 0)
    assert sorted(flows.names()[:-1]) == sorted([*"aabcdef", "catch"])
    with pytest.raises(BatchError, match="has finished"):
        batch.add(parts("g"))


def test_a_callback_cannot_add_to_its_finished_batch(flows):
    dispatch(flows, parts("a"), then=part("then", adds=parts("b")))
    flows.drain()
    [parked] = flows.bus.failed.show()
    assert "has finished" in parked.error


def test_the_record_does_not_grow_with_the_chains_that_add_to_it(flows):
    chains = [[part("a", adds=[Part()]), Step(Part(), delay=600)] for _ in range(100)]
    batch = dispatch(flows, chains)
    flows.drain(limit=200)
    [record] = flows.bus.application.storage.store.get([f"{{batches}}:record:{batch.id}"])
    assert (counts(batch.fresh()), len(record) < 300) == ((200, 100, 0, 0), True)


def test_every_message_delivered_twice_counts_once(everywhere, monkeypatch):
    watch_sends(everywhere.bus, monkeypatch, lambda packet: [packet, packet])
    members = [part("a", adds=parts("b")), parts("cd"), [part("e"), Batch(parts("fg"))]]
    batch = dispatch(everywhere, members, finally_=None)
    everywhere.drain()
    assert counts(batch.fresh()) == (4, 4, 0, 0)
    assert called(everywhere) == ["then", "then"]
    assert len({run["id"] for run in everywhere.project.runs()}) == 8


def test_a_batch_in_a_chain_holds_up_the_next_step(flows):
    middle = Batch([part("b", fail_times=1), parts("cd")], then=part("then"))
    tolerant = Batch([part("f", breaks=True)], allow_failures=True)
    flows.bus.dispatch(Chain([part("a"), middle, Batch([]), part("e"), tolerant, part("g")]))
    flows.drain()
    names = [name for name in flows.names() if name != "then"]
    assert (names[0], sorted(names[1:5]), names[5:]) == ("a", list("bbcd"), list("efg"))
    assert called(flows) == ["then"]


def test_a_failed_batch_fails_its_chain_which_a_replay_resumes(flows):
    flows.bus.dispatch(Chain([Batch([part("a", breaks=True)]), part("b")], catch=part("catch")))
    flows.drain()
    assert flows.run("catch")["failure"]["error"] == "Unrecoverable: a broke"
    flows.replay()
    assert flows.names() == ["a", "catch", "a", "b"]


def test_a_cancelled_batch_fails_its_chain(flows):
    flows.bus.dispatch(Chain([Batch([part("a", cancels=True)]), part("b")], catch=part("catch")))
    flows.drain()
    assert flows.names() == ["a", "catch"]
    assert flows.run("catch")["failure"]["error"] == "The batch was cancelled."


def test_a_batch_that_cannot_be_sent_whole_fails_its_chain_once(flows, make_bus, sqlite_dsn):
    full = make_bus(run_part, transports={"async": sqlite_dsn, "other": sqlite_dsn})
    batch = Batch([Step(part("b"), transport="other")], finally_=part("finally"))
    full.dispatch(Chain([part("a"), batch, part("c")], catch=part("catch")))
    make_bus(run_part, dsn=sqlite_dsn).consume(stop_when_empty=True)
    assert sorted(flows.names()) == ["a", "catch", "finally"]
    assert "routed to 'other'" in flows.run("catch")["failure"]["error"]


def test_with_no_routes_a_batch_runs_at_the_caller(flows):
    bus = flows.configure(routing={})
    members = [part("a", adds=parts("b")), part("c", breaks=True), part("d")]
    sent = bus.dispatch(Batch(members, allow_failures=True, **callbacks()))
    assert (sent.status, flows.names()) == (Status.HANDLED, [*"abc", "catch", "d", "finally"])
    with pytest.raises(Unrecoverable, match="c broke"):
        bus.dispatch(Batch(members), id="strict")
    assert counts(bus.find_batch("strict")) == (4, 2, 1, 1)


def test_a_batch_dispatched_again_by_id_or_key_is_a_duplicate(flows):
    def statuses():
        ways = ({"id": "one"}, {"unique": "k"})
        return [flows.bus.dispatch(Batch(parts("a")), **way).status for way in ways]

    assert (statuses(), statuses()) == ([Status.SENT] * 2, [Status.DUPLICATE] * 2)
    flows.drain()
    assert (flows.names(), statuses()) == (["a", "a"], [Status.DUPLICATE, Status.SENT])


def test_a_unique_follow_on_whose_parent_comes_again_leaves_its_key_free(flows, make_bus):
    class Start(Message):
        pass

    @handler
    def start(message: Start, context: Context):
        context.dispatch(Batch(iter(parts("ab")), finally_=part("finally")), unique="k")

    bus = flows.bus = make_bus(run_part, start)
    for _ in range(2):
        bus.dispatch(Start(), id="same")
        flows.drain()
    assert sorted(flows.names()) == ["a", "b", "finally"]
    assert bus.dispatch(Batch(parts("c")), unique="k").status is Status.SENT


def test_asyncio_code_has_every_call_and_may_give_an_async_generator(flows):
    async def members(count):
        for message in parts(range(count)):
            yield message

    async def main():
        sent = await flows.bus.adispatch(Batch(members(100), **callbacks()))
        batch = await flows.bus.afind_batch(sent.id)
        await batch.aadd(members(5))
        await batch.acancel()
        await flows.bus.aconsume(stop_when_empty=True)
        return await batch.afresh()

    assert (counts(asyncio.run(main())), flows.names()) == ((105, 0, 0, 105), ["finally"])


def test_a_batch_stays_open_while_its_generator_is_slower_than_the_workers(flows):
    def members():
        yield from parts(range(16))
        flows.drain()
        assert (len(flows.names()), flows.bus.find_batch("slow").progress) == (16, 99)
        yield part("last")

    flows.bus.dispatch(Batch(members(), **callbacks()), id="slow")
    flows.drain()
    assert (flows.names()[16], called(flows)) == ("last", ["finally", "then"])


def test_a_failure_stops_the_generator_and_no_replay_makes_that_a_success(flows):
    def members():
        yield from [*parts(range(15)), part("bad", breaks=True)]
        flows.drain(concurrency=1)
        yield from iter(Part, None)

    batch = dispatch(flows, members())
    flows.replay()
    assert (counts(batch.fresh()), batch.fresh().state) == ((16, 16, 0, 0), "cancelled")
    assert called(flows) == ["catch", "finally"]


def test_a_generator_that_raises_cancels_its_batch(flows):
    def members():
        yield from parts(range(50))
        raise OSError("The disk is gone")

    with pytest.raises(OSError, match="The batch torn is cancelled"):
        flows.bus.dispatch(Batch(members(), **callbacks()), id="torn")
    flows.drain()
    assert sorted(flows.names()) == ["catch", "finally"]
    assert "The disk is gone" in flows.run("catch")["failure"]["error"]
    assert flows.bus.find_batch("torn").state == "cancelled"


def test_a_mistake_in_a_list_sends_nothing_and_makes_no_batch(flows):
    for batch in (Batch([*parts(range(50)), 7]), Batch([], name="x" * 201), Batch([], then=print)):
        with pytest.raises(InvalidMessage):
            flows.bus.dispatch(batch)
    assert (flows.bus.batches.newest(), flows.bus.stats()["async"].ready) == ([], 0)
    assert [flows.bus.find_batch(id) for id in ("nothing", "", "\0", "x" * 999)] == [None] * 4


def test_with_no_store_a_batch_is_refused_before_anything_is_sent(make_bus, amqp_url):
    with pytest.raises(ConfigurationError, match="A batch needs a store"):
        make_bus(run_part, dsn=amqp_url).dispatch(Chain([part("a"), Batch(parts("b"))]))


def test_a_large_batch_takes_no_more_memory_and_its_members_no_more_bytes(on_sqlite, monkeypatch):
    sizes = set()

    def measure(packet):
        sizes.add(len(packet.body) + len(packet.id) + len(json.dumps(packet.headers)))
        return [packet]

    def peak(count):
        tracemalloc.start()
        try:
            assert dispatch(on_sqlite, (Part() for _ in range(count))).total == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    watch_sends(on_sqlite.bus, monkeypatch, measure)
    monkeypatch.setattr("messenger.workflows.planner._LARGEST_CHUNK", 50)
    peak(10)
    assert peak(5000) < peak(500) + 500_000
    assert len(sizes) == 1


def test_finding_a_batch_is_one_read_of_one_small_key(flows, monkeypatch):
    batch = dispatch(flows, [Part()] * 3000)
    storage, reads = flows.bus.application.storage, []
    store = storage.store

    class OnlyGets:
        def get(self, keys):
            reads.append(store.get(keys))
            return reads[-1]

    with monkeypatch.context() as patch:
        patch.setattr(storage, "_store", OnlyGets())
        assert flows.bus.find_batch(batch.id).total == 3000
    [[record]] = reads
    assert len(record) < 300


def test_a_finished_batch_is_pruned_whole_and_an_unfinished_one_never(project, dsn_of, app_name):

    flows = Flows(project, dsn_of("redis"))
    bus = flows.configure(keep_batches="1s")
    done = dispatch(flows, [part("a", breaks=True)] * 2, allow_failures=True)
    flows.drain()
    running = dispatch(flows, [Step(part("b"), delay=600)])
    wait_until(lambda: bus.find_batch(done.id) is None)
    assert [batch.id for batch in bus.batches.newest()] == [running.id]
    with redis.Redis.from_url(flows.dsn) as client:
        assert list(client.scan_iter(f"*{app_name}*{running.id}"))
        wait_until(lambda: not list(client.scan_iter(f"*{app_name}*{done.id}")), 5)
    assert flows.replay().handled == 2


def test_a_replay_just_before_the_pruning_does_not_leave_half_a_batch(flows, monkeypatch):
    monkeypatch.setattr(clock, "_skipped", clock._skipped)
    batch = dispatch(flows, [part("a", breaks=True), part("b", fail_times=9)], allow_failures=True)
    flows.drain()
    clock.skip(6 * 86400)
    flows.replay()
    assert counts(flows.bus.find_batch(batch.id)) == (2, 1, 1, 0)
    clock.skip(2 * 86400)
    assert (flows.bus.find_batch(batch.id), flows.bus.batches.newest()) == (None, [])


def test_a_callback_that_is_refused_stays_owed_until_a_worker_can_send_it(
    flows, make_bus, sqlite_dsn
):
    short = {"dsn": sqlite_dsn, "options": {"lease": "1s"}}
    full = make_bus(run_part, transports={"async": short, "other": short})
    full.dispatch(Batch(parts("a"), finally_=Step(part("finally"), transport="other")))
    make_bus(run_part, **short).consume(stop_when_empty=True)
    assert flows.names() == ["a"]
    full.consume(limit=1, time_limit=30)
    assert flows.names() == ["a", "finally"]


@pytest.mark.parametrize("call", ["get", "commit"])
def test_members_wait_out_a_store_that_is_down_and_spend_no_attempts(flows, monkeypatch, call):
    batch, store = dispatch(flows, parts("ab")), flows.bus.application.storage.store
    works, back_at = getattr(store, call), time.monotonic() + 0.5

    def flaky(argument):
        if time.monotonic() < back_at:
            raise StoreUnavailable("The store is down.")
        return works(argument)

    monkeypatch.setattr(store, call, flaky)
    with flows.worker_in_a_thread():
        wait_until(lambda: called(flows) == ["finally", "then"])
    assert [run["attempt"] for run in flows.project.runs()] == [1] * 4
    assert counts(batch.fresh()) == (2, 2, 0, 0)


def test_a_worker_killed_between_the_last_count_and_the_callback_loses_nothing(
    project, durable_dsn, monkeypatch
):
    flows, packets = Flows(project, durable_dsn), []
    bus = flows.configure(options={"lease": "2s"}, handlers=["support.dying"])
    watch_sends(bus, monkeypatch, lambda packet: packets.append(packet) or [packet])
    (project.root / "doom").write_text("then")
    batch = dispatch(flows, [*parts(range(49)), part("49", waits=True)])
    send_again(bus, packets[0])
    workers = [project.start_worker() for _ in range(4 if "redis" in durable_dsn else 2)]
    wait_until(lambda: batch.fresh().processed == 49 and len(flows.names()) >= 51, 60)
    assert called(flows) == []
    project.open_gate()
    wait_until(lambda: {"then", "finally"} <= set(flows.names()), 60)
    assert [worker.process.poll() for worker in workers].count(-signal.SIGKILL) == 1
    ids = {(run["name"], run["id"]) for run in project.runs()}
    assert (len(ids), counts(batch.fresh())) == (52, (50, 50, 0, 0))


def test_a_worker_killed_while_sending_a_batch_is_finished_by_the_next(on_sqlite):
    project = on_sqlite.project
    bus = on_sqlite.configure(options={"lease": "1s"}, handlers=["support.dying"])
    (project.root / "doom").write_text("7")
    bus.dispatch(Chain([part("a"), Batch(parts(range(10)), **callbacks()), part("b")]))
    assert project.start_worker().process.wait(60) == -signal.SIGKILL
    worker = project.start_worker()
    wait_until(lambda: {"b", "then", "finally"} <= set(on_sqlite.names()), 60, worker.log)
    assert counts(bus.batches.newest()[0]) == (10, 10, 0, 0)


PRODUCER = """
import os, signal
from messenger import Batch, Bus
from support.flows import callbacks, parts

def members():
    yield from parts(range(200))
    os.kill(os.getpid(), signal.SIGKILL)

Bus.from_yaml().dispatch(Batch(members(), **callbacks()), id="orphan")
"""


def test_a_batch_whose_producer_is_killed_is_ended_by_a_worker(on_sqlite):
    flows, project, bus = on_sqlite, on_sqlite.project, on_sqlite.bus
    command = [sys.executable, "-c", PRODUCER]
    producer = subprocess.run(command, cwd=project.root, env=project.environment, timeout=60)
    assert (producer.returncode, bus.find_batch("orphan").finished) == (-signal.SIGKILL, False)
    worker = project.start_worker()
    wait_until(lambda: called(flows) == ["catch", "finally"], 60, worker.log)
    batch = bus.find_batch("orphan")
    assert (batch.state, batch.pending, 0 < batch.total <= 200) == ("cancelled", 0, True)
    assert "producer stopped" in flows.run("catch")["failure"]["error"]


def test_the_commands_list_show_retry_and_cancel(on_sqlite):
    flows, project = on_sqlite, on_sqlite.project
    flows.bus.dispatch(part("stranger", breaks=True))
    members = [part("a"), part("b", breaks=True)]
    failed = dispatch(flows, members, name="[red]\x1b[2Jrows", allow_failures=True)
    flows.drain()
    waiting = dispatch(flows, [Step(part("c"), delay=600)])
    listed = [(each["id"], each["state"]) for each in project.json("batch", "list")]
    assert listed == [(waiting.id, "running"), (failed.id, "failed")]
    table, shown = (project.run("batch", *how).stdout for how in (["list"], ["show", failed.id]))
    assert all("[red]" in text and "\x1b" not in text for text in (table, shown))
    assert "100% of 2 members" in shown
    assert "Unrecoverable: b broke" in shown
    assert project.json("batch", "retry", failed.id)["replayed"] == [flows.run("b")["id"]]
    assert project.json("batch", "cancel", waiting.id, "--force")["state"] == "cancelled"
    assert "There is no batch nope" in project.error("batch", "cancel", "nope")


def test_watch_draws_a_bar_that_moves_and_ends_with_the_batch(on_sqlite):
    project = on_sqlite.project
    batch = dispatch(on_sqlite, parts("abcd"), name="rows")
    screen = project.root / "screen"
    command = [sys.executable, "-m", "messenger", "batch", "show", batch.id, "--watch", "--json"]
    environment = project.environment | {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}
    with screen.open("wb") as stderr:
        watcher = subprocess.Popen(
            command, cwd=project.root, env=environment, stdout=subprocess.PIPE, stderr=stderr
        )
    try:
        for progress in (b"0/4", b"2/4"):
            wait_until(lambda text=progress: text in screen.read_bytes())
            on_sqlite.drain(limit=2)
        assert json.loads(watcher.communicate(timeout=30)[0])["state"] == "succeeded"
    finally:
        watcher.kill()
    assert b"4/4" in screen.read_bytes()
