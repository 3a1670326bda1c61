"""What every system does in a measured process: validate a pydantic model, and tally it."""

import json
import runpy
import sys
import threading
import time
from collections.abc import Iterator

from pydantic import BaseModel

from benchmarks.job import Job

JOB = Job.from_environment()


class FlatOrder(BaseModel):
    order_id: int
    email: str
    placed_at: float
    """By `time.monotonic`, which the processes of one machine share."""
    note: str


class Price(BaseModel):
    cents: int


class Line(BaseModel):
    sku: str
    price: Price


class NestedOrder(BaseModel):
    order_id: int
    placed_at: float
    lines: list[Line]


Order = NestedOrder if JOB.nested else FlatOrder


def orders() -> Iterator[Order]:
    if JOB.nested:
        line = Line(sku="teapot-blue", price=Price(cents=950))
        rest = {"lines": [line] * max(1, (JOB.payload - 55) // (len(line.model_dump_json()) + 1))}
    else:
        rest = {"email": "ada@example.com", "note": "x" * (JOB.payload - 80)}
    return (Order(order_id=n, placed_at=time.monotonic(), **rest) for n in range(JOB.count))


class Stopwatch:
    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def figures(self, count: int) -> dict[str, float]:
        wall, cpu = time.perf_counter() - self._wall, time.process_time() - self._cpu
        return {"rate": count / wall, "cpu_us": cpu / count * 1e6}


class Tally:
    """Ticks off the numbers below `count`, and writes a file once it has seen every one.

    It times all but the first and last tenths. From end to end, a deep prefetch would get
    credit for the messages that it had already fetched when the clock started.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self._timed_from, self._timed_to = count // 10 + 1, count - count // 10
        self._seen = bytearray(count)
        self._ticks = self._repeats = 0
        self._lock = threading.Lock()
        self.delays: list[float] = []

    def tick(self, number: int) -> None:
        with self._lock:
            if self._seen[number]:
                self._repeats += 1
                return
            self._seen[number] = 1
            self._ticks += 1
            if self._ticks == 1:
                JOB.file("started").touch()
            if self._ticks == self._timed_from:
                self._stopwatch = Stopwatch()
            if self._ticks == self._timed_to:
                self._figures = self._stopwatch.figures(self._timed_to - self._timed_from)
            if self._ticks == self._count:
                self._report()

    def _report(self) -> None:
        figures = self._figures | {"repeats": self._repeats, "delays": self.delays}
        draft = JOB.file(f"{self._name}.draft")
        draft.write_text(json.dumps(figures))
        draft.rename(JOB.file(self._name))


_handled = Tally("handled", JOB.count)


def handled(order: Order) -> None:
    if JOB.paced:
        _handled.delays.append((time.monotonic() - order.placed_at) * 1000)
    _handled.tick(order.order_id)


def run_command(module: str, *arguments: object) -> None:
    """What `python -m module arguments` does, in this process."""
    sys.argv[1:] = map(str, arguments)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
