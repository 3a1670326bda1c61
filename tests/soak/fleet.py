"""The soak run's workers: real `messenger consume` processes."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from soak.jobs import LEDGER_VARIABLE


class Fleet:
    """The first worker is never killed, so that its memory can be followed."""

    def __init__(self, folder, ledger, size):
        self._folder = folder
        self._log = folder / "workers.log"
        self._environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith("MESSENGER_")},
            "PYTHONPATH": str(Path(__file__).parents[1]),
            LEDGER_VARIABLE: str(ledger),
        }
        self._workers = [self._start() for _ in range(size)]

    def replace_one(self, random):
        index = random.randrange(1, len(self._workers))
        _kill(self._workers[index])
        self._workers[index] = self._start()

    def check(self):
        for index, worker in enumerate(self._workers):
            # One that finds no broker at its start says so and exits, for its manager to restart.
            if worker.poll() == 1 and not (self._folder / f"started{worker.pid}").exists():
                self._workers[index] = self._start()
        assert all(worker.poll() is None for worker in self._workers), self.log()

    def memory(self):
        first = psutil.Process(self._workers[0].pid)
        return sum(each.memory_info().rss for each in (first, *first.children(recursive=True)))

    def log(self):
        return f"The workers' log ends:\n{self._log.read_text()[-3000:]}"

    def close(self):
        for worker in self._workers:
            _kill(worker)

    def _start(self):
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "messenger", "consume", "--quiet"],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _kill(worker):
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
