"""Batches and chains on Redis, beside plain messages and Celery's chord and chain."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import Job
from benchmarks.report import Comparison, comparison_table, spread, table
from benchmarks.trial import Trial

SHARE_OF_PLAIN, TIMES_CELERY = 0.5, 3
LINKS = 10


def run(bench: Bench) -> Iterator[str]:
    yield _beside_plain_messages(bench)
    yield _memory(bench)
    yield _beside_celery(bench)


def _beside_plain_messages(bench: Bench) -> str:
    job = Job("redis", bench.scaled(10))
    plain, batch = (Cell(f"drain-{way}", job, partial(drain, way)) for way in ("plain", "batch"))
    bench.measure([plain, batch])
    verdict = ["", ""]
    if plain.rounds and batch.rounds:
        ratio = median(batch.values("rate")) / median(plain.values("rate"))
        met = "met" if ratio >= SHARE_OF_PLAIN else "**missed**"
        verdict = [f"{ratio:.2f}x", f"{SHARE_OF_PLAIN}x, {met}"]
    rates = [spread(cell.values("rate")) for cell in (plain, batch)]
    return table(
        ["Redis, messages a second", "Plain", "In a batch", "Ratio", "Target"],
        [[f"Draining {job.count:,}", *rates, *verdict]] if any(rates) else [],
    )


def _memory(bench: Bench) -> str:
    jobs = (Job("redis", bench.scaled(share)) for share in (1, 10))
    cells = [Cell(f"generator-{job.count}", job, dispatch_generator) for job in jobs]
    bench.measure(cells, rounds=1)
    return table(
        ["A batch from a generator", "Peak MB", "Members a second"],
        (
            [f"{cell.job.count:,} members", *(spread(cell.values(n)) for n in ("peak_mb", "rate"))]
            for cell in cells
            if cell.rounds
        ),
    )


def _beside_celery(bench: Bench) -> str:
    labels = {"batch": "A batch or chord, end to end", "chains": f"Chains of {LINKS}, end to end"}
    count = bench.scaled(0.3) // LINKS * LINKS
    cells = {
        (way, system): Cell(way, Job("redis", count, system), partial(end_to_end, way))
        for way in labels
        for system in ("messenger", "celery")
    }
    bench.measure(cells.values())
    rates = {way: {} for way in labels}
    for (way, system), cell in cells.items():
        rates[way][system] = [cell.values("rate")]
    return comparison_table(
        [Comparison("redis", label, TIMES_CELERY, rates[way]) for way, label in labels.items()]
    )


def drain(way: str, trial: Trial) -> Figures:
    trial.call("publishing:fill" if way == "plain" else "flows.messenger:batch")
    return trial.drain()


def dispatch_generator(trial: Trial) -> Figures:
    producer = trial.start("flows.messenger:timed_batch")
    rate = float(producer.finish())
    trial.require_queued()
    return {"peak_mb": max(producer.megabytes), "rate": rate}


def end_to_end(way: str, trial: Trial) -> Figures:
    """From the first dispatch to the last handler, with a worker that is already running."""
    module = f"flows.{trial.job.system}"
    worker = trial.start(f"{module}:work")
    seconds = trial.call("flows:time_to_the_end", module, way, LINKS)
    worker.tally()
    return {"rate": trial.job.count / seconds}
