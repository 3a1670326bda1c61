"""What a handler or a middleware raises to choose its message's fate."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from messenger.errors import StoreError
from messenger.units import to_seconds


class Unrecoverable(Exception):
    """Park the message now, with no retry."""


class Release(Exception):
    """Put the message back for `delay`, without spending an attempt."""

    turns: Mapping[str, float] = {}
    """For the message to bring back to its rate limits."""

    def __init__(self, delay: float | timedelta = 0) -> None:
        self.delay = to_seconds(delay)
        super().__init__(self.delay)


class Discard(Exception):
    """Drop the message without failing it."""


def release_for(outage: StoreError) -> Release:
    release = Release(random.uniform(1, 2))
    release.__cause__ = outage
    return release


@contextmanager
def waiting_for_store(can_release: bool = True) -> Iterator[None]:
    """While the store is down, a message neither runs unguarded nor fails."""
    try:
        yield
    except StoreError as error:
        if can_release:
            raise release_for(error) from error
        raise
