"""The time of day, which a test may move forward in place of waiting."""

from time import time

_skipped = 0.0


def now() -> float:
    return time() + _skipped


def skipped() -> float:
    return _skipped


def skip(seconds: float) -> None:
    global _skipped
    _skipped += seconds
