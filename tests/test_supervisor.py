"""`consume --processes` and `--reload`, on real processes."""

import re
import signal

import psutil
import pytest

from support.hazards import HANDLERS, Quit
from support.jobs import Job
from support.waiting import wait_until


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_children_that_die_or_reach_a_limit_are_replaced(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    supervisor = project.start_worker("--processes", 2, "--limit", 2).wait_for_log("Consuming", 2)
    supervisor.children()[0].kill()
    supervisor.wait_for_log("died of SIGKILL").wait_for_log("Consuming", 3)
    bus.dispatch_many(Job(number=n) for n in range(6))
    assert len({run["pid"] for run in project.wait_for_runs(6)}) >= 3
    supervisor.stop()


def test_children_that_keep_dying_are_replaced_ever_more_slowly(project):
    project.configure("redis://127.0.0.1:1")
    supervisor = project.start_worker("--processes", 1).wait_for_log("Replacing", 3)
    assert re.findall(r"Replacing it in (\S+)s", supervisor.log())[:3] == ["0.1", "0.2", "0.4"]
    supervisor.stop()


@pytest.mark.parametrize("to_all", [False, True], ids=["supervisor", "every process"])
def test_one_signal_drains_the_children(project, sqlite_dsn, to_all):
    bus = project.configure(sqlite_dsn)
    bus.dispatch_many([Job(wait_for_gate=True)] * 3)
    supervisor = project.start_worker("--processes", 2, "--concurrency", 1)
    project.wait_for_runs(2)
    for process in [supervisor.process, *(supervisor.children() if to_all else [])]:
        process.send_signal(signal.SIGTERM)
    supervisor.wait_for_log("in hand have finished", 2)
    project.open_gate()
    assert supervisor.process.wait(30) == 0
    assert (len(project.runs()), bus.stats()["async"].ready) == (2, 1)


def test_a_second_signal_ends_them_at_once(project, sqlite_dsn):
    project.configure(sqlite_dsn).dispatch(Job(wait_for_gate=True))
    supervisor = project.start_worker("--processes", 1)
    project.wait_for_runs(1)
    [child] = supervisor.children()
    supervisor.process.terminate()
    supervisor.wait_for_log("in hand have finished")
    supervisor.process.terminate()
    assert (supervisor.process.wait(10), is_gone(child)) == (-signal.SIGTERM, True)


def test_a_killed_supervisor_leaves_no_orphans(project, sqlite_dsn):
    project.configure(sqlite_dsn).dispatch(Job(wait_for_gate=True))
    supervisor = project.start_worker("--processes", 2, "--grace", "100ms")
    project.wait_for_runs(1)
    children = supervisor.children()
    supervisor.process.kill()
    wait_until(lambda: all(map(is_gone, children)), describe=supervisor.log)
    assert len(children) == 2


def test_the_supervisor_ends_when_its_children_find_nothing_left(project, sqlite_dsn):
    project.configure(sqlite_dsn).dispatch_many(Job(number=n) for n in range(20))
    project.run("consume", "--processes", 2, "--stop-when-empty")
    assert sorted(run["number"] for run in project.runs()) == list(range(20))


def test_a_drain_sees_through_what_a_dead_child_held_whatever_its_exit_code(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, {"lease": "1s"}, handlers=HANDLERS)
    bus.dispatch(Quit())
    project.run("consume", "--processes", 1, "--stop-when-empty")
    assert [parked.type for parked in bus.failed.show()] == ["quit"]


def test_a_drain_whose_children_cannot_start_fails(project):
    project.configure("redis://127.0.0.1:1")
    done = project.run("consume", "--processes", 2, "--stop-when-empty", check=False)
    assert (done.returncode, done.stderr.count("Error: ")) == (1, 2)


def test_a_mistake_in_the_settings_starts_no_children(project, sqlite_dsn):
    project.configure(sqlite_dsn)
    assert "Did you mean 'async'" in project.error("consume", "asynk", "--processes", 2)


def test_reload_picks_up_new_code_even_after_a_syntax_error(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    module = project.root / "greeter.py"
    source = (
        "from messenger import handler\nfrom support.jobs import Job\n"
        "@handler\ndef greet(job: Job): print({!r})\n"
    )
    module.write_text(source.format("the old one"))
    project.file.write_text(project.file.read_text().replace("support.jobs", "greeter"))
    worker = project.start_worker("--reload").ready()
    module.write_text("def broken(")
    worker.wait_for_log("SyntaxError")
    module.write_text(source.format("new code"))
    worker.wait_for_log("Consuming", 2)
    bus.dispatch(Job())
    worker.wait_for_log("new code").stop()
