"""A worker that has the process to itself, and so can end it or replace it."""

import json
import logging
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from messenger.worker.worker import EMPTY, OVERRAN, Worker

LIFELINE_VARIABLE = "MESSENGER_LIFELINE"
"""In a supervisor's child: a pipe whose closing, for any reason, means stop."""
UPLINK_VARIABLE = "MESSENGER_UPLINK"
"""In a supervisor's child, under `--http`: the pipe on which to report."""
REPLACE_ME = 75

_SPENT_VARIABLE = "MESSENGER_SPENT"


def own_command() -> list[str]:
    return [sys.executable, *sys.orig_argv[1:]]


class WorkerProcess:
    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._folder = Path.cwd()
        self._ending = threading.Lock()
        lifeline = os.environ.pop(LIFELINE_VARIABLE, None)
        self.is_supervised = lifeline is not None
        if lifeline is not None:
            os.set_inheritable(int(lifeline), False)
            threading.Thread(target=self._follow, args=[int(lifeline)], daemon=True).start()

    def run(self, worker: Worker) -> int:
        """Gives the exit code."""
        if spent := os.environ.pop(_SPENT_VARIABLE, None):
            worker.limits.resume(json.loads(spent))
        worker.end_process_within = self._end_within
        self._worker = worker
        worker.run()
        return self._exit_code(worker)

    def exit_at_once(self) -> NoReturn:
        os._exit(REPLACE_ME if self.is_supervised else 0)

    def _exit_code(self, worker: Worker) -> int:
        if worker.crash:
            return 1
        return REPLACE_ME if self.is_supervised and worker.limits.reason != EMPTY else 0

    def _follow(self, lifeline: int) -> None:
        os.read(lifeline, 1)
        if self._worker is None:
            self.exit_at_once()
        self._worker.stop("its supervisor is stopping")

    def _end_within(self, seconds: float) -> None:
        """Python would wait for ever for a thread that a handler left running."""
        if not seconds:
            self._end()
        timer = threading.Timer(seconds, self._end)
        timer.daemon = True
        timer.start()

    def _end(self) -> NoReturn:
        assert self._worker is not None
        self._ending.acquire()
        logging.shutdown()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if self._worker.limits.reason == OVERRAN and not self.is_supervised:
            os.chdir(self._folder)
            spent = {_SPENT_VARIABLE: json.dumps(self._worker.limits.spent())}
            os.execve(sys.executable, own_command(), os.environ | spent)
        os._exit(self._exit_code(self._worker))
