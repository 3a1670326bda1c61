"""Chooses the cells to measure, and runs their rounds in turn."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.job import Job
from benchmarks.report import Comparison, number
from benchmarks.trial import Trial

Figures = dict[str, Any]


@dataclass
class Cell:
    """One thing to measure on one system. `measure` gets a fresh trial each round."""

    case: str
    job: Job
    measure: Callable[[Trial], Figures]
    rounds: list[Figures] = field(default_factory=list)

    def values(self, figure: str) -> list[Any]:
        return [figures[figure] for figures in self.rounds]


class Bench:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.section = ""
        self.matched = False
        self.failed: list[str] = []
        self.charted: list[Comparison] = []

    def scaled(self, share: float, least: int = 20) -> int:
        """A count that grows with `--size`."""
        return max(least, round(self.options.size * share))

    def measure(self, cells: Iterable[Cell], rounds: int = 3) -> None:
        chosen = [cell for cell in cells if self._wants(cell)]
        self.matched |= bool(chosen)
        if self.options.list:
            for cell in chosen:
                print(self._name(cell))
            return
        for turn in range(self.options.rounds or rounds):
            # Back and forth, so that a machine that drifts favours nobody.
            for cell in reversed(chosen) if turn % 2 else chosen:
                if self._name(cell) not in self.failed:
                    self._measure_once(cell)

    def _measure_once(self, cell: Cell) -> None:
        options, name = self.options, self._name(cell)
        job = replace(cell.job, queue_type=options.queue_type, knobs=dict(options.set))
        if options.profile and job.system == "messenger":
            options.profile.mkdir(parents=True, exist_ok=True)
            job.profile = str(options.profile.resolve() / name.replace("/", "-"))
        try:
            with Trial(job) as trial:
                figures = cell.measure(trial)
        except Exception as error:
            note(f"{name}: FAILED. {type(error).__name__}: {error}")
            self.failed.append(name)
            cell.rounds.clear()
            return
        cell.rounds.append(figures)
        shown = (f"{key} {number(n)}" for key, n in figures.items() if not isinstance(n, list))
        note(f"{name}: {', '.join(shown)}")

    def _name(self, cell: Cell) -> str:
        parts = (self.section, cell.job.backend, cell.case, cell.job.system)
        return "/".join(filter(None, parts))

    def _wants(self, cell: Cell) -> bool:
        systems, texts = self.options.system, self.options.cell
        is_named = not texts or any(text in self._name(cell) for text in texts)
        return is_named and (not systems or cell.job.system in systems)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
