"""Figures as Markdown tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from benchmarks.job import TITLES
from benchmarks.systems import SYSTEMS, heading


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def p99(values: Sequence[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[98]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Leaves out the columns that are empty, and is itself empty if there are no rows."""
    if not (rows := list(rows)):
        return ""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([head, "|---|" + "--:|" * (len(columns) - 1), *body])


@dataclass
class Comparison:
    """One row of rates: for each system, the rounds of each way in which it can do the row."""

    backend: str
    label: str
    target: float
    ways: dict[str, list[list[float]]]

    def rates(self, system: str) -> list[float]:
        return max(filter(None, self.ways.get(system, ())), key=median, default=[])

    @property
    def is_complete(self) -> bool:
        """A ratio to only some of the peers would flatter us."""
        return all(all(ways) for ways in self.ways.values())

    @property
    def rival(self) -> str:
        peers = (system for system in self.ways if system != "messenger" and self.rates(system))
        return max(peers, key=lambda system: median(self.rates(system)), default="")

    @property
    def ratio(self) -> float:
        return median(self.rates("messenger")) / median(self.rates(self.rival))

    def verdict(self) -> list[str]:
        if not (self.rival and self.rates("messenger")):
            return ["", ""]
        if not self.is_complete:
            return [f"{self.ratio:.2f}x, of those run", f"{self.target:g}x"]
        met = "met" if self.ratio >= self.target else "**missed**"
        return [f"{self.ratio:.2f}x", f"{self.target:g}x, {met}"]


def comparison_table(rows: Sequence[Comparison], detail: str = "") -> str:
    systems = [system for system in SYSTEMS if any(row.rates(system) for row in rows)]
    title = f"{TITLES[rows[0].backend]}{detail}, messages a second"
    return table(
        [title, *map(heading, systems), "Ratio", "Target"],
        (
            [row.label, *(spread(row.rates(system)) for system in systems), *row.verdict()]
            for row in rows
            if any(map(row.rates, systems))
        ),
    )
