"""What a handler or a middleware raises to choose its message's fate."""

from datetime import timedelta

from messenger.units import to_seconds


class Unrecoverable(Exception):
    """Park the message now, with no retry."""


class Release(Exception):
    """Put the message back for `delay`, without spending an attempt."""

    def __init__(self, delay: float | timedelta = 0) -> None:
        self.delay = to_seconds(delay)
        super().__init__(self.delay)


class Discard(Exception):
    """Drop the message without failing it."""
