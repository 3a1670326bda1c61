"""Comparing rates of consuming and publishing across the systems on one backend."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import systems
from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import Job
from benchmarks.report import Comparison, comparison_table
from benchmarks.trial import Trial

# Of `--size`. The quickest would be through the others' count too soon to be timed.
SHARES = {"messenger": 4, "pgqueuer": 2}


class Row(NamedTuple):
    label: str
    case: str
    rivals: tuple[str, ...]
    """The peers' cases that count. Each peer is shown at its best of them."""
    target: float


def consume(trial: Trial) -> Figures:
    trial.fill()
    return trial.drain()


def publish(way: str, trial: Trial) -> Figures:
    figures = trial.call(f"publishing:{way}")
    trial.require_queued()
    return figures


def compare(bench: Bench, backend: str, rows: Iterable[Row]) -> str:
    rows = list(rows)
    cells = sorted(_cells(bench, backend), key=lambda cell: cell.case)
    cells = [cell for cell in cells if any(_counts(cell, row) for row in rows)]
    bench.measure(cells)
    comparisons = []
    for row in rows:
        ways: dict[str, list[list[float]]] = {}
        for cell in cells:
            if _counts(cell, row):
                ways.setdefault(cell.job.system, []).append(cell.values("rate"))
        comparisons.append(Comparison(backend, row.label, row.target, ways))
    bench.charted += [comparison for comparison in comparisons if comparison.is_complete]
    detail = f", {bench.options.queue_type} queues" if backend == "rabbitmq" else ""
    return comparison_table(comparisons, detail)


def _counts(cell: Cell, row: Row) -> bool:
    return cell.case == row.case if cell.job.system == "messenger" else cell.case in row.rivals


def _cells(bench: Bench, backend: str) -> Iterator[Cell]:
    for name, system in systems.on(backend).items():
        share = SHARES.get(name, 0.4)
        for handler in system.handlers:
            # On RabbitMQ the length of a queue bears on its speed, so there all get the same.
            count = bench.scaled(1 if backend == "rabbitmq" else share)
            yield Cell(f"consume-{handler}", Job(backend, count, name, handler), consume)
        for way in system.ways:
            count = bench.scaled({"singly": 0.2, "threads": 0.3}.get(way, share / 2))
            yield Cell(f"publish-{way}", Job(backend, count, name), partial(publish, way))
