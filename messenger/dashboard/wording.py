"""Numbers and times, as the pages write them."""

from datetime import UTC, datetime

UNKNOWN = "\N{EN DASH}"

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))


def number(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    return f"{count:,.0f}" if count >= 10 else f"{round(count, 1):g}"


def counted(count: int, noun: str = "message") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    return f"{number(seconds / size)} {unit}"


def relative(instant: datetime) -> str:
    seconds = (datetime.now(UTC) - instant).total_seconds()
    if abs(seconds) < 1:
        return "now"
    size, unit = next(each for each in _UNITS if abs(seconds) >= each[0])
    span = f"{int(abs(seconds) / size):,} {unit}"
    return f"{span} ago" if seconds > 0 else f"in {span}"
