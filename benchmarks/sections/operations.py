"""What statistics and metrics cost a worker, busy and idle. About a minute and a half."""

import socket
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import TITLES, Job
from benchmarks.report import spread, table
from benchmarks.trial import Trial

SHARES = {"redis": 10, "rabbitmq": 2}
MOST_COST = 10


def run(bench: Bench) -> Iterator[str]:
    rows = []
    for backend, share in SHARES.items():
        count = bench.scaled(share)
        off = Cell("off", _job(backend, count, statistics=False), partial(_consume, False))
        on = Cell("on", _job(backend, count, statistics=True), partial(_consume, True))
        idle = Cell(
            "idle", _job(backend, 20, statistics=True), partial(_idle, bench.scaled(1e-3, 1))
        )
        bench.measure([off, on], rounds=5)
        bench.measure([idle], rounds=1)
        if off.rounds or on.rounds or idle.rounds:
            rates = off.values("rate"), on.values("rate")
            rows.append(
                [TITLES[backend], *map(spread, rates), _cost(*rates), spread(idle.values("cpu"))]
            )
    yield table(
        ["Statistics and metrics", "Off, a second", "On", "Cost", "Idle, % of a core"], rows
    )


def _job(backend: str, count: int, *, statistics: bool) -> Job:
    # RabbitMQ cannot be the store, and a file is removed with the trial's folder.
    store = {"store": "sqlite:///store.db"} if backend == "rabbitmq" else {}
    return Job(backend, count, settings={"statistics": statistics, **store})


def _http() -> tuple[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return "--http", f"127.0.0.1:{free.getsockname()[1]}"


def _consume(has_metrics: bool, trial: Trial) -> Figures:
    trial.fill()
    worker = trial.worker(*(_http() if has_metrics else ()))
    figures = worker.tally()
    worker.stop()
    return figures


def _idle(seconds: int, trial: Trial) -> Figures:
    trial.fill()
    worker = trial.worker(*_http())
    worker.tally()
    time.sleep(0.5)  # For the last acks.
    percent = worker.process.cpu_percent(interval=seconds)
    worker.stop()
    return {"cpu": percent}


def _cost(off: list[float], on: list[float]) -> str:
    if not (off and on):
        return ""
    cost = 100 * (1 - median(on) / median(off))
    return f"{cost:.1f}%, {'met' if cost < MOST_COST else '**missed**'}"
