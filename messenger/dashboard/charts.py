"""The history as shapes for an SVG that is 100 high, and one wide for each column."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import floor, log10
from typing import NamedTuple

from messenger.dashboard.wording import duration, number
from messenger.operations.statistics import Activity, Durations, Period


class Span(NamedTuple):
    label: str
    seconds: int
    column: int
    """Its seconds."""


SPANS = {
    "15m": Span("15 min", 900, 20),
    "1h": Span("1 h", 3600, 60),
    "24h": Span("24 h", 86400, 1200),
}

_OUTCOMES = {"handled": ("handled", "discarded"), "retried": ("retry",), "failed": ("failed",)}
_ROUND_SECONDS = (2, 4, 10, 20, 40, 60, 120, 240, 600, 1200, 2400, 3600)


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    kind: str
    paths: dict[str, str]
    ticks: list[str]
    """From the top down."""
    tips: list[str]
    """One for each column."""
    is_empty: bool


def draw(history: Sequence[Period], span: Span, transport: str | None) -> list[Chart]:
    columns: dict[int, Activity] = {}
    for period in history:
        start = int(period.start.timestamp()) // span.column * span.column
        activity = period.transports.get(transport, Activity()) if transport else period.total
        columns.setdefault(start, Activity()).add(activity)
    starts = list(columns)[-(span.seconds // span.column) :]
    times = [f"{datetime.fromtimestamp(start, UTC):%H:%M:%S} UTC" for start in starts]
    shown = [columns[start] for start in starts]
    return [
        _throughput(times, shown, span),
        _durations("Wait time", times, [each.wait for each in shown]),
        _durations("Run time", times, [each.run for each in shown]),
    ]


def per_minute(history: Sequence[Period]) -> float:
    """Messages handled in the last whole minute. The newest period is still filling."""
    periods = history[-1 - 60 // history[-1].seconds : -1]
    return sum(_count(period.total, "handled") for period in periods)


def _count(activity: Activity, series: str) -> int:
    return sum(activity.outcomes.get(outcome, 0) for outcome in _OUTCOMES[series])


def _throughput(times: list[str], columns: list[Activity], span: Span) -> Chart:
    rates = [{name: _count(c, name) * 60 / span.column for name in _OUTCOMES} for c in columns]
    highest = max(sum(rate.values()) for rate in rates)
    top = _round_up(max(highest, 1))
    paths = dict.fromkeys(_OUTCOMES, "")
    for x, rate in enumerate(rates):
        y = 100.0
        for name, value in rate.items():
            if value:
                height = max(100 * value / top, 1)  # One failure among thousands still shows.
                paths[name] += f"M{x + 0.12:g} {y:.1f}v{-height:.1f}h.76v{height:.1f}z"
                y -= height
    tips = [f"{time}: {_listed(r, number)} a minute" for time, r in zip(times, rates, strict=True)]
    handled = sum(_count(column, "handled") for column in columns)
    ticks = [number(top), number(top / 2), "0"]
    summary = f"{number(handled)} handled"
    return Chart("Messages a minute", summary, "bars", paths, ticks, tips, not highest)


def _durations(title: str, times: list[str], columns: list[Durations]) -> Chart:
    overall = Durations()
    for column in columns:
        overall.add(column)
    values = [{"longest": c.longest if c.count else None, "mean": c.mean} for c in columns]
    top = _round_seconds(overall.longest)
    paths = {name: _line([each[name] for each in values], top) for name in ("longest", "mean")}
    tips = [f"{time}: {_listed(v, duration)}" for time, v in zip(times, values, strict=True)]
    ticks = [duration(top), duration(top / 2), "0"]
    summary = f"{duration(overall.mean)} mean" if overall.count else ""
    return Chart(title, summary, "lines", paths, ticks, tips, not overall.count)


def _line(values: list[float | None], top: float) -> str:
    path, is_down = "", False
    for x, value in enumerate(values):
        if value is not None:  # With `h0`, a point between two gaps is a dot.
            path += f"{'L' if is_down else 'M'}{x + 0.5} {100 - 100 * value / top:.1f}h0"
        is_down = value is not None
    return path


def _listed(values: Mapping[str, float | None], write: Callable[[float | None], str]) -> str:
    return ", ".join(f"{write(value)} {name}" for name, value in values.items())


def _round_up(value: float) -> float:
    scale = 10.0 ** floor(log10(value))
    return next(step * scale for step in (1, 2, 3, 4, 6, 8, 10) if step * scale >= value)


def _round_seconds(seconds: float) -> float:
    if seconds <= 1:
        return _round_up(max(seconds, 0.001))
    rounded = (step for step in _ROUND_SECONDS if step >= seconds)
    return next(rounded, None) or _round_up(seconds / 3600) * 3600
