"""A worker that has the process to itself, and so can end it or replace it."""

import json
import logging
import os
import sys
import threading
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn

from messenger.loops import start_io
from messenger.worker.worker import EMPTY, OVERRAN, Worker

LIFELINE_VARIABLE = "MESSENGER_LIFELINE"
"""In a supervisor's child: a socket whose closing means stop. It also takes its last words."""
UPLINK_VARIABLE = "MESSENGER_UPLINK"
"""In a supervisor's child, under `--http`: the pipe on which to report."""
AWAITED_VARIABLE = "MESSENGER_AWAITED"
"""Until when the messages of the process before this one may yet come back."""
REPLACE_ME = 75
NEVER_STARTED = b"never started"

_SPENT_VARIABLE = "MESSENGER_SPENT"
_TIME_TO_HAND_BACK = 0.7


def own_command() -> list[str]:
    return [sys.executable, *sys.orig_argv[1:]]


class WorkerProcess:
    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._folder = Path.cwd()
        self._ending = threading.Lock()
        lifeline = os.environ.pop(LIFELINE_VARIABLE, None)
        self._lifeline = None if lifeline is None else int(lifeline)
        self.is_supervised = lifeline is not None
        if self._lifeline is not None:
            os.set_inheritable(self._lifeline, False)
            threading.Thread(target=self._follow, args=[self._lifeline], daemon=True).start()

    def run(self, worker: Worker) -> int:
        """Gives the exit code."""
        if spent := os.environ.pop(_SPENT_VARIABLE, None):
            worker.limits.resume(json.loads(spent))
            worker.waits_for_broker = True
        worker.limits.await_until(float(os.environ.pop(AWAITED_VARIABLE, 0)))
        worker.end_process_within = self._end_within
        self._worker = worker
        try:
            worker.run()
            if worker.limits.reason == OVERRAN:  # Though the handler did end, late.
                self._end()
        finally:
            self._tell_supervisor(worker)
        return self._exit_code(worker)

    def exit_at_once(self) -> NoReturn:
        os._exit(REPLACE_ME if self.is_supervised else 0)

    def _exit_code(self, worker: Worker) -> int:
        if worker.crash:
            return 1
        return REPLACE_ME if self.is_supervised and worker.limits.reason != EMPTY else 0

    def _tell_supervisor(self, worker: Worker) -> None:
        if self._lifeline is not None:
            words = _awaited(worker).encode() if worker.has_started else NEVER_STARTED
            with suppress(OSError):
                os.write(self._lifeline, words + b"\n")

    def _follow(self, lifeline: int) -> None:
        with suppress(ConnectionResetError):
            os.read(lifeline, 1)
        if self._worker is None:
            self.exit_at_once()
        self._worker.stop("its supervisor is stopping")

    def _end_within(self, seconds: float) -> None:
        """Python would wait for ever for a thread that a handler left running."""
        if not seconds:
            self._end()
        timer = threading.Timer(seconds, self._end_late)
        timer.daemon = True
        timer.start()

    def _end_late(self) -> NoReturn:
        """What still runs was merely interrupted, unless the worker stopped over a fault."""
        worker = self._worker
        if worker and not worker.crash and worker.limits.reason != OVERRAN:
            wait([start_io(worker.abandon())], _TIME_TO_HAND_BACK)
        self._end()

    def _end(self) -> NoReturn:
        assert self._worker is not None
        self._ending.acquire()
        logging.shutdown()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if self._worker.limits.reason == OVERRAN and not self.is_supervised:
            os.chdir(self._folder)
            spent = {_SPENT_VARIABLE: json.dumps(self._worker.limits.spent())}
            awaited = {AWAITED_VARIABLE: _awaited(self._worker)}
            os.execve(sys.executable, own_command(), os.environ | spent | awaited)
        self._tell_supervisor(self._worker)
        os._exit(self._exit_code(self._worker))


def _awaited(worker: Worker) -> str:
    is_holding = any(feed.held for feed in worker.feeds)
    return str(max(worker.limits.awaited, monotonic() + worker.longest_lease if is_holding else 0))
