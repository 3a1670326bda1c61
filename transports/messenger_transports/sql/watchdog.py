"""Ending calls that are overdue. libpq has no timeout on a reply, so their sockets are shut."""

import os
import socket
import sys
import threading
from contextlib import suppress
from time import monotonic, sleep

_TICK = 0.1
_TICKS_UNTIL_IT_RESTS = 50


class Watchdog:
    """One thread a process, and none while no calls are made."""

    def __init__(self) -> None:
        self._start_afresh()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._deadlines: dict[socket.socket, float] = {}
        self._lock = threading.RLock()
        self._ticks_left = 0

    def watch(self, link: socket.socket, deadline: float) -> None:
        with self._lock:
            self._deadlines[link] = deadline
            if not self._ticks_left:
                threading.Thread(target=self._run, name="messenger-watchdog", daemon=True).start()
            self._ticks_left = _TICKS_UNTIL_IT_RESTS

    def forget(self, link: socket.socket) -> None:
        with self._lock:
            self._deadlines.pop(link, None)

    def _run(self) -> None:
        while True:
            sleep(_TICK)
            with self._lock:
                now = monotonic()
                for link in [link for link, due in self._deadlines.items() if due <= now]:
                    del self._deadlines[link]
                    with suppress(OSError):
                        link.shutdown(socket.SHUT_RDWR)
                if not self._deadlines:
                    self._ticks_left -= 1
                if not self._ticks_left:
                    return


watchdog = Watchdog()
