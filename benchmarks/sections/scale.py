"""Ours alone: payloads, middleware, failures, memory, fairness and start-up. About 3.5 minutes."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO

from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import TITLES, Job
from benchmarks.rates import publish
from benchmarks.report import spread, table
from benchmarks.trial import Trial, require

BACKENDS = ("rabbitmq", "redis")
# Bytes, and the share of `--size` when flat and when nested.
PAYLOADS = {"100 B": (100, 1.5, 1.5), "10 KB": (10_000, 0.5, 0.2), "1 MB": (1_000_000, 0.02, 0.002)}
JOBS, WORKERS = 48, 4


def run(bench: Bench) -> Iterator[str]:
    def measured(case: str, measure, count: int, **job) -> list[Cell]:
        cells = [Cell(case, Job(backend, count, **job), measure) for backend in BACKENDS]
        bench.measure(cells, rounds=1)
        return cells

    flows = {}
    for size, (payload, *shares) in PAYLOADS.items():
        for shape, share in zip(("flat", "nested"), shares, strict=True):
            case = f"payload-{size.replace(' ', '').lower()}-{shape}"
            job = {"payload": payload, "nested": shape == "nested"}
            flows[f"{size}, {shape}"] = measured(case, flow, bench.scaled(share, least=5), **job)
    count, stack = bench.scaled(1.5), {"middleware": ["benchmarks.systems.messenger.pass_on"] * 5}
    flows["Five middleware"] = measured("middleware", flow, count, settings=stack)
    flows["A tenth failing once"] = measured("failing", flow, count, handler="failing")
    steps = {"publish": "`dispatch_many`", "consume": "consume"}
    yield table(
        ["Messages a second", *(f"{TITLES[b]}, {s}" for b in BACKENDS for s in steps.values())],
        (
            [label, *(spread(cell.values(step)) for cell in cells for step in steps)]
            for label, cells in flows.items()
            if any(cell.rounds for cell in cells)
        ),
    )

    parked, backlog = bench.scaled(5), bench.scaled(100)
    failed = measured("parked", review_parked, parked, handler="parking")
    memory = measured("memory", hold_backlog, backlog)
    fairness = measured("fairness", share_jobs, JOBS, handler="slow")
    lines = measured("json-lines", dispatch_lines, bench.scaled(5))
    rows = [
        (f"`failed show` with {parked:,} parked, s", failed, "show", ""),
        ("`failed show --json` of them all, s", failed, "show_all", ""),
        ("`failed retry --all`, s", failed, "retry", ""),
        (f"`dispatch_many` over {backlog:,}: peak in its first half, MB", memory, "early", ""),
        ("The same, in its second half, MB", memory, "late", "the same"),
        (f"A worker's peak with a backlog of {backlog:,}, MB", memory, "worker", "under 60"),
        (f"{JOBS} half-second jobs on {WORKERS} single-slot workers, s", fairness, "seconds", "6"),
        ("Jobs of the busiest worker", fairness, "most", "12"),
        ("Jobs of the least busy", fairness, "fewest", "12"),
        ("JSON Lines through `messenger dispatch`, a second", lines, "rate", ""),
    ]
    yield table(
        ["At scale", *(TITLES[backend] for backend in BACKENDS), "Target"],
        (
            [label, *(spread(cell.values(figure)) for cell in cells), target]
            for label, cells, figure, target in rows
            if any(cell.rounds for cell in cells)
        ),
    )
    yield start_up(bench)


def start_up(bench: Bench) -> str:
    commands = {
        "`import messenger`": ("import", "-c", "import messenger"),
        "`from messenger import Bus`": ("import-bus", "-c", "from messenger import Bus"),
        "`messenger --help`": ("help", "-m", "messenger", "--help"),
    }
    cells = {
        label: Cell(f"start-up-{case}", Job("", 0), partial(start, arguments))
        for label, (case, *arguments) in commands.items()
    }
    bench.measure(cells.values(), rounds=7)
    rows = ([label, spread(c.values("ms")), "under 300"] for label, c in cells.items() if c.rounds)
    return table(["With Python's own start", "ms", "Target"], rows)


def start(arguments: list[str], trial: Trial) -> Figures:
    return {"ms": timed(trial, *arguments)[0] * 1000}


def flow(trial: Trial) -> Figures:
    published = publish("many", trial)
    consumed = trial.drain("retried") if trial.job.handler == "failing" else trial.drain()
    return {"publish": published["rate"], "consume": consumed["rate"]}


def review_parked(trial: Trial) -> Figures:
    count, failed = trial.job.count, ("-m", "messenger", "failed")
    trial.fill()
    worker = trial.worker()
    worker.tally()
    worker.stop()
    trial.require_stats(ready=0, failed=count)
    show, _ = timed(trial, *failed, "show")
    show_all, listing = timed(trial, *failed, "show", "--json", f"--max={count}")
    listed = len({message["id"] for message in json.loads(listing)})
    require(listed == count, f"`failed show` listed {listed} of {count}.")
    retry, _ = timed(trial, *failed, "retry", "--all")
    trial.require_stats(ready=count, failed=0)
    return {"show": show, "show_all": show_all, "retry": retry}


def hold_backlog(trial: Trial) -> Figures:
    publisher = trial.start("publishing:fill")
    publisher.finish()
    trial.require_queued()
    share = trial.job.count // 10
    worker = trial.worker(f"--limit={share}")
    worker.finish()
    trial.require_stats(ready=trial.job.count - share, failed=0)
    half = len(publisher.megabytes) // 2
    early, late = publisher.megabytes[:half], publisher.megabytes[half:]
    return {"early": max(early), "late": max(late), "worker": max(worker.megabytes)}


def share_jobs(trial: Trial) -> Figures:
    log = trial.job.file("jobs")
    log.touch()
    trial.fill()
    workers = [trial.worker("--concurrency=1") for _ in range(WORKERS)]
    workers[0].wait_until(lambda: log.read_text().count("\n") >= JOBS)
    for worker in workers:
        worker.stop()
    jobs = [map(float, line.split()) for line in log.read_text().splitlines()]
    ids, pids, starts, ends = zip(*jobs, strict=True)
    require(sorted(ids) == list(range(JOBS)), "A job was missed or repeated.")
    taken = Counter(pids)
    shares = [taken[worker.process.pid] for worker in workers]
    return {"seconds": max(ends) - min(starts), "most": max(shares), "fewest": min(shares)}


def dispatch_lines(trial: Trial) -> Figures:
    trial.call("publishing:write_lines")
    with trial.job.file("orders.jsonl").open("rb") as lines:
        seconds, _ = timed(trial, "-m", "messenger", "dispatch", "FlatOrder", stdin=lines)
    trial.require_queued()
    return {"rate": trial.job.count / seconds}


def timed(trial: Trial, *arguments: str, stdin: IO[bytes] | None = None) -> tuple[float, str]:
    """A whole process's seconds, and what it printed."""
    started = time.perf_counter()
    output = trial.python(*arguments, stdin=stdin).finish(pause=0.003)
    return time.perf_counter() - started, output
