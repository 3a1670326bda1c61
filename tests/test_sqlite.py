"""What is particular to SQLite: the file, its locks and its stored format."""

import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from messenger import TransportError, TransportUnavailable
from support.jobs import Job


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "queue.db", isolation_level=None)) as connection:
        yield connection


def test_several_processes_start_on_a_new_file_and_run_each_message_once(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    workers = [project.start_worker("--quiet") for _ in range(4)]
    bus.dispatch_many(Job(number=n) for n in range(2000))
    for number in range(2000, 2200):
        bus.dispatch(Job(number=number))
    project.wait_for_runs(2200)
    assert [worker.log() for worker in workers] == [""] * 4
    assert Counter(run["number"] for run in project.runs()) == Counter(range(2200))


def test_a_locked_file_fails_a_dispatch_by_its_deadline(make_bus, sqlite_dsn, database):
    bus = make_bus(dsn=sqlite_dsn, send_timeout=0.5)
    bus.setup()
    database.execute("BEGIN IMMEDIATE")
    started = time.monotonic()
    with pytest.raises(TransportUnavailable, match="stayed locked"):
        bus.dispatch(Job())
    assert time.monotonic() - started < 3
    database.rollback()
    bus.dispatch(Job())
    assert bus.stats()["async"].ready == 1


async def test_a_send_does_not_wait_past_its_deadline_behind_other_calls(
    make_bus, sqlite_dsn, database
):
    bus = make_bus(dsn=sqlite_dsn, send_timeout=0.5)
    await bus.asetup()
    database.execute("BEGIN IMMEDIATE")
    purging = asyncio.create_task(bus.apurge())
    await asyncio.sleep(0)
    with pytest.raises(TransportUnavailable):
        await asyncio.wait_for(bus.adispatch(Job()), 4)
    database.rollback()
    await purging


def test_a_message_stays_until_its_dead_letter_can_be_written(project, sqlite_dsn, database):
    bus = project.configure(sqlite_dsn, retry={"max_retries": 0})
    bus.dispatch(Job(fail_times=1))
    database.execute(
        "CREATE TRIGGER refuse BEFORE INSERT ON messenger_queue "
        "BEGIN SELECT RAISE(FAIL, 'the disk is full'); END"
    )
    worker = project.start_worker().wait_for_log("the disk is full")
    worker.stop()
    assert bus.stats()["async"].ready == 1
    worker = project.start_worker().wait_for_log("the disk is full")
    database.execute("DROP TRIGGER refuse")
    worker.wait_for_log("ERROR   failed")
    assert (len(project.runs()), len(bus.failed.show())) == (2, 1)


def test_without_auto_setup_the_table_waits_for_setup(make_bus, sqlite_dsn):
    bus = make_bus(dsn=sqlite_dsn, options={"auto_setup": False})
    with pytest.raises(TransportError, match="messenger setup"):
        bus.dispatch(Job())
    bus.setup()
    assert bus.dispatch(Job()).status == "sent"


def test_a_newer_schema_or_another_kind_of_file_is_left_alone(
    make_bus, sqlite_dsn, database, tmp_path
):
    make_bus(dsn=sqlite_dsn).setup()
    database.execute("UPDATE messenger_schema SET version = 2")
    with pytest.raises(TransportError, match="schema version 2"):
        make_bus(dsn=sqlite_dsn).dispatch(Job())
    (tmp_path / "notes.txt").write_text("precious " * 100)
    with pytest.raises(TransportError, match="not a database"):
        make_bus(dsn=f"sqlite:///{tmp_path}/notes.txt").dispatch(Job())
    assert (tmp_path / "notes.txt").read_text() == "precious " * 100


def test_what_version_1_stored_still_opens_whole(project, sqlite_dsn, database):
    database.executescript((Path(__file__).parent / "formats/sqlite_v1.sql").read_text())
    bus = project.configure(sqlite_dsn, name="shop")
    assert bus.stats()["async"].delayed == 1
    [parked] = bus.failed.show()
    assert (parked.id, parked.attempts, parked.error) == ("parked", 4, "ValueError: boom")
    bus.failed.retry(all=True)
    bus.consume(stop_when_empty=True, concurrency=1)
    assert [(run["id"], run["number"], run["attempt"]) for run in project.runs()] == [
        ("queued", 1, 1),
        ("retrying", 2, 3),
        ("parked", 4, 1),
    ]
