"""The time of day, which a test may move forward in place of waiting."""

from time import monotonic, time

_skipped = 0.0


def now() -> float:
    return time() + _skipped


def ticks() -> float:
    """Like `now`, from no set start, and never going back."""
    return monotonic() + _skipped


def skip(seconds: float) -> None:
    global _skipped
    _skipped += seconds


def skipped() -> float:
    return _skipped
