"""Signal handlers that a forked child does not inherit."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

_caught: set[int] = set()
_forking = threading.local()


class _Handler:
    def __init__(self, react: Callable[[int], object]) -> None:
        self._react = react

    def __call__(self, number: int, _: FrameType | None) -> None:
        self._react(number)


def catch(number: int, react: Callable[[int], object]) -> None:
    """In a child that the user's code forks, the signal has its default effect again."""
    _caught.add(number)
    signal.signal(number, _Handler(react))


def _hold_back() -> None:
    # Python forgets a signal that it catches in a child's first moments, as from `Pool.terminate`.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _caught)


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _disown() -> None:
    for number in _caught:
        if isinstance(signal.getsignal(number), _Handler):
            signal.signal(number, signal.SIG_DFL)
    _let_through()


if sys.platform != "win32":
    os.register_at_fork(before=_hold_back, after_in_parent=_let_through, after_in_child=_disown)
