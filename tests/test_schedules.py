"""Schedules: what is sent, when, and by how many workers."""

import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from messenger import ConfigurationError, RoutingError, TransportUnavailable, clock
from support.flows import Flows, part
from support.waiting import wait_until

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2041, 6, 1, 12, tzinfo=UTC)


def entry(name="tick", **timing):
    return {"message": "part", "name": name, "body": {"name": name}, **timing}


def ticks(flows, name="tick"):
    runs = flows.project.runs()
    return sorted(datetime.fromisoformat(run["tick"]) for run in runs if run["name"] == name)


@pytest.fixture
def flows(project, monkeypatch):
    monkeypatch.setattr(clock, "_skipped", clock._skipped)
    return Flows(project, "in-memory://")


def go_to(instant):
    clock.skip(instant.timestamp() - clock.now())


def keep_time(bus, until, workers=1):
    """Be so many workers' schedulers up to that instant, skipping their sleeps."""
    schedulers = [bus.worker().chores["run the schedules"] for _ in range(workers)]
    while clock.now() < until.timestamp():
        clock.skip(min(tick() for tick in schedulers))


def sent_ticks(flows, name="tick"):
    worker = flows.bus.worker(stop_when_empty=True, time_limit=20)
    del worker.chores["run the schedules"]
    worker.run()
    return ticks(flows, name)


@pytest.mark.parametrize(
    ("night", "at_half_past_two"),
    [(datetime(2041, 3, 31), "03:00+0200"), (datetime(2041, 10, 27), "02:30+0200")],
)
def test_when_the_clocks_change_hourly_is_every_real_hour_and_daily_is_once(
    flows, night, at_half_past_two
):
    crons = {"hourly": "0 * * * *", "daily": "30 2 * * *"}
    schedule = [entry(name, cron=cron, timezone="Europe/Berlin") for name, cron in crons.items()]
    start = night.replace(minute=10, tzinfo=BERLIN).astimezone(UTC)
    go_to(start)
    bus = flows.configure(schedule=[*schedule, entry("every", every="1h")])
    keep_time(bus, start + timedelta(hours=29), workers=2)
    hours = [start + timedelta(hours=n, minutes=50) for n in range(29)]
    assert sent_ticks(flows, "hourly") == ticks(flows, "every") == hours
    first, second = ticks(flows, "daily")
    assert (f"{first:%H:%M%z}", f"{second:%H:%M}") == (at_half_past_two, "02:30")
    assert second.date() - first.date() == timedelta(days=1)


@pytest.mark.parametrize("minute", [10, 40])
def test_a_worker_that_starts_in_the_repeated_hour_sends_its_tick_once(flows, minute):
    night = datetime(2041, 10, 27, tzinfo=BERLIN)
    go_to(night)
    timing = {"cron": "30 2 * * *", "timezone": "Europe/Berlin", "missed": "latest"}
    bus = flows.configure(schedule=[entry(**timing)])
    keep_time(bus, night + timedelta(minutes=1))
    go_to(night.replace(hour=2, minute=minute, fold=1))
    keep_time(bus, night.replace(hour=4))
    assert [f"{tick:%H:%M%z}" for tick in sent_ticks(flows)] == ["02:30+0200"]


@pytest.mark.parametrize("timing", [{"cron": "@hourly"}, {"every": "1h"}])
@pytest.mark.parametrize(
    ("missed", "late", "hours"),
    [
        ("skip", 600, [13, 17]),
        ("skip", 20, [13, 16, 17]),
        ("latest", 600, [13, 16, 17]),
        ("catch_up", 600, [13, 14, 15, 16, 17]),
    ],
)
def test_ticks_missed_with_no_worker_are_skipped_or_caught_up(flows, timing, missed, late, hours):
    go_to(NOON + timedelta(seconds=5))
    bus = flows.configure(schedule=[entry(**timing, missed=missed)])
    keep_time(bus, NOON.replace(hour=13, minute=1))
    go_to(NOON.replace(hour=16) + timedelta(seconds=late))
    keep_time(bus, NOON.replace(hour=17, minute=1), workers=2)
    assert [tick.hour for tick in sent_ticks(flows)] == hours


def test_a_worker_that_was_suspended_does_not_send_a_flood(flows):
    go_to(NOON)
    tick = flows.configure(schedule=[entry(every="10s")]).worker().chores["run the schedules"]
    tick()
    clock.skip(3605)
    while not tick():
        pass
    assert 1 <= len(sent_ticks(flows)) <= 2


def test_a_tick_that_could_not_be_sent_is_sent_when_the_broker_is_back(flows, monkeypatch):
    def refuse(packet):
        raise TransportUnavailable("The broker is down.")

    go_to(NOON - timedelta(seconds=30))
    bus = flows.configure(schedule=[entry(cron="0 12 * * *")])
    with monkeypatch.context() as outage, pytest.raises(TransportUnavailable):
        outage.setattr(bus.application.links["async"], "send_blocking", refuse)
        keep_time(bus, NOON.replace(minute=1))
    go_to(NOON.replace(minute=30))
    keep_time(bus, NOON.replace(minute=35))
    assert sent_ticks(flows) == [NOON]


def test_a_message_with_no_route_is_queued_and_so_has_retries(flows):
    schedule = {"part": {"every": "1h", "body": {"name": "tick", "fail_times": 1}}}
    go_to(NOON - timedelta(seconds=30))
    keep_time(flows.configure(schedule=schedule, routing={}), NOON.replace(minute=1))
    assert sent_ticks(flows) == [NOON, NOON]


def test_a_failure_on_a_sync_transport_is_not_run_again_and_again(flows):
    transports = {"async": "in-memory://", "now": "sync://"}
    schedule = [entry(every="1h", transport="now", body={"name": "tick", "fail_times": 9})]
    go_to(NOON - timedelta(seconds=30))
    bus = flows.configure(schedule=schedule, transports=transports)
    with pytest.raises(ValueError, match="tick failed"):
        keep_time(bus, NOON.replace(minute=1))
    keep_time(bus, NOON.replace(minute=5))
    assert ticks(flows) == [NOON]


@pytest.mark.parametrize(
    ("schedule", "says"),
    [
        ([entry(cron="61 * * * *")], "not a cron expression .bad minute"),
        ([entry(cron="daily")], "not a cron expression"),
        ([entry(cron="0 0 30 2 *")], "not a cron expression|never comes"),
        ([entry(cron="@daily", timezone="Europe/Berlim")], "Did you mean 'Europe/Berlin'"),
        ([entry(cron="@daily", every="1h")], "either `cron` or `every`"),
        ([entry(every="1h", timezone="UTC")], "takes no `timezone`"),
        ([entry(every=60)], "unit"),
        ([entry(every="1h", message="prat")], "Did you mean 'part'"),
        ([entry(every="1h", body={"fail_times": "x"})], "fail_times"),
        ([entry(every="1h", transport="asinc")], "Did you mean 'async'"),
        ([entry(every="1h"), entry(every="2h")], "two schedules are called 'tick'"),
    ],
)
def test_a_bad_schedule_stops_start_up_and_names_its_line(flows, schedule, says):
    with pytest.raises(ConfigurationError, match=says) as caught:
        flows.configure(schedule=schedule).worker()
    assert "messenger.yaml" in str(caught.value)


def test_a_schedule_with_no_store_stops_start_up(project, amqp_url):
    with pytest.raises(ConfigurationError, match="a schedule needs a store"):
        Flows(project, amqp_url).configure(schedule=[entry(every="1h")], store=None)


def test_debug_shows_the_next_runs(flows):
    flows.configure(schedule=[entry(cron="30 4 * * mon", timezone="Asia/Tokyo")])
    shown = flows.project.json("debug")["schedules"]["tick"]
    runs = list(map(datetime.fromisoformat, shown["next_runs"]))
    assert [f"{run:%a %H:%M%z}" for run in runs] == ["Mon 04:30+0900"] * 3
    assert timedelta(0) < runs[0] - datetime.now(UTC) <= runs[1] - runs[0] == timedelta(weeks=1)
    text = flows.project.run("debug").stdout
    assert "30 4 * * mon (Asia/Tokyo)" in text
    assert shown["next_runs"][2] in text


def test_three_workers_send_each_tick_once_and_go_on_when_one_is_killed(project, dsn_of):
    flows = Flows(project, dsn_of("redis"))
    schedule = [entry(every="100ms")]
    flows.configure(schedule=schedule, options={"lease": "2s"}, handlers=["support.dying"])
    workers = [project.start_worker() for _ in range(3)]
    for worker in workers:
        worker.ready()
    project.wait_for_runs(len(project.runs()) + 15)
    calm = ticks(flows)
    assert len(set(calm)) == len(calm)

    (project.root / "doom").write_text("tick")  # It has claimed the tick, and dies before sending.
    wait_until(lambda: -signal.SIGKILL in [worker.process.poll() for worker in workers])
    killed = datetime.now(UTC)

    def none_is_missing():
        sent = sorted(set(ticks(flows)))
        gaps = {later - tick for tick, later in pairwise(sent) if calm[-1] <= tick <= killed}
        return sent[-1] > killed + timedelta(seconds=1) and gaps == {timedelta(seconds=0.1)}

    wait_until(none_is_missing)
    assert len({run["id"] for run in project.runs()}) == len(set(ticks(flows)))


def test_a_producer_a_worker_and_a_database_in_three_time_zones_agree(project, dsn_of):
    flows = Flows(project, dsn_of("postgres"))
    project.environment["PGTZ"] = "Asia/Kathmandu"
    bus = flows.configure(schedule=[entry(every="500ms")])
    project.environment["TZ"] = "Pacific/Auckland"
    project.start_worker().ready()
    produce = """
import time
from datetime import datetime, timedelta
from messenger import Bus
from support.flows import part

bus = Bus.from_yaml()
print(time.time())
bus.dispatch(part("delay"), delay=1)
bus.dispatch(part("at"), at=datetime.now().astimezone() + timedelta(seconds=1))
"""
    environment = project.environment | {"TZ": "America/Los_Angeles"}
    command = [sys.executable, "-c", produce]
    sent = float(subprocess.check_output(command, cwd=project.root, env=environment, timeout=60))
    wait_until(lambda: {"delay", "at", "tick"} <= set(flows.names()))
    assert all(1 <= flows.run(name)["time"] - sent < 30 for name in ("delay", "at"))
    for run in project.runs():
        assert (
            not run["tick"]
            or -1 < run["time"] - datetime.fromisoformat(run["tick"]).timestamp() < 30
        )
    with pytest.raises(RoutingError, match="time zone"):
        bus.dispatch(part("naive"), at=datetime.now())
