"""Batches and chains in a measured process, with a module for each system.

Each has `work`, `ping`, `batch(callback)` and `chains(links)`. A ping or a callback touches a file.
"""

import time
from importlib import import_module

from benchmarks.workload import JOB, Order, orders


def time_to_the_end(module: str, way: str, links: int) -> float:
    system = import_module(f"benchmarks.{module}")
    system.ping("ready")
    _wait_for("ready")
    started = time.monotonic()
    if way == "batch":
        system.batch("finished")
    else:
        system.chains(links)
    _wait_for("finished" if way == "batch" else "handled")
    return time.monotonic() - started


def orders_by(size: int) -> list[list[Order]]:
    every = list(orders())
    return [every[start : start + size] for start in range(0, len(every), size)]


def _wait_for(name: str) -> None:
    while not JOB.file(name).exists():
        time.sleep(0.002)
