"""From dispatch to handler on an idle queue, and an idle worker's CPU. About 2 minutes."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import systems
from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import TITLES, Job
from benchmarks.report import number, p99, spread, table
from benchmarks.trial import Trial

WARM_UP = 10


def run(bench: Bench) -> Iterator[str]:
    count = WARM_UP + bench.scaled(0.01)
    for backend in systems.SYSTEMS["messenger"].backends:
        cells = [
            Cell("latency", Job(backend, count, name, system.handlers[0], paced=True), latency)
            for name, system in systems.on(backend).items()
        ]
        bench.measure(cells)
        yield latency_table(backend, cells)
    watch = partial(idle, bench.scaled(0.0005, least=2))
    cells = [Cell("idle", Job(backend, 20), watch) for backend in TITLES]
    bench.measure(cells, rounds=1)
    rows = ([TITLES[c.job.backend], spread(c.values("percent"))] for c in cells if c.rounds)
    yield table(["An idle worker", "% of a core", "Target"], ([*row, "under 1"] for row in rows))


def latency(trial: Trial) -> Figures:
    # The publisher declares the queue with its first message, and then waits for the worker.
    publisher = trial.start("publishing:trickle")
    publisher.wait_until(trial.job.file("sent").exists)
    delays = trial.drain()["delays"][WARM_UP:]
    publisher.finish()
    return {"median": median(delays), "p99": p99(delays), "delays": delays}


def latency_table(backend: str, cells: list[Cell]) -> str:
    pooled = {
        cell.job.system: [delay for delays in cell.values("delays") for delay in delays]
        for cell in cells
        if cell.rounds
    }

    def row(label: str, statistic) -> list[str]:
        figures = {system: statistic(delays) for system, delays in pooled.items()}
        verdict = ["", ""]
        if len(figures) == len(cells):
            ratio = figures["messenger"] / min(n for s, n in figures.items() if s != "messenger")
            verdict = [f"{ratio:.2f}x", f"1x or less, {'met' if ratio <= 1 else '**missed**'}"]
        return [label, *map(number, figures.values()), *verdict]

    title = f"{TITLES[backend]}, dispatch to handler, ms"
    rows = [row("Median", median), row("99th percentile", p99)] if pooled else []
    return table([title, *map(systems.heading, pooled), "Ratio", "Target"], rows)


def idle(seconds: int, trial: Trial) -> Figures:
    trial.fill()
    worker = trial.worker()
    worker.tally()
    time.sleep(0.5)  # For the last acks.
    percent = worker.process.cpu_percent(interval=seconds)
    worker.stop()
    return {"percent": percent}
