"""One measurement's own name, folder and processes, all removed afterwards."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex
from typing import IO, Any, Self

import psutil

from benchmarks import servers
from benchmarks.job import VARIABLE, Job
from messenger import Bus
from messenger.admin import Stats

ROOT = Path(__file__).parent.parent


class TrialFailed(Exception):
    pass


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise TrialFailed(problem)


class Child:
    """A fresh Python process, in a process group of its own as some peers' workers fork."""

    def __init__(self, job: Job, arguments: list[str], stdin: IO[bytes] | None) -> None:
        self._job = job
        label = token_hex(4)
        self._output, self._log = job.file(f"{label}.out"), job.file(f"{label}.log")
        environment = os.environ | {
            VARIABLE: json.dumps(asdict(job)),
            "MESSENGER_CONFIG": str(job.file("messenger.yaml")),
        }
        with self._output.open("w") as output, self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdin=stdin or subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )
        self.megabytes: list[float] = []
        """Its resident memory, sampled while we wait for it."""

    def wait_until(self, condition: Callable[[], object], pause: float = 0.05) -> None:
        patience = 120 + self._job.count / 200
        deadline = time.monotonic() + patience
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                self._fail("ended early" if has_ended else f"had not finished in {patience:.0f} s")
            with suppress(psutil.NoSuchProcess):
                self.megabytes.append(self.process.memory_info().rss / 1e6)
            time.sleep(pause)

    def tally(self, name: str = "handled") -> dict[str, Any]:
        """Wait until this worker has seen every message, and give what its `Tally` measured."""
        self.wait_until(self._job.file(name).exists)
        figures = json.loads(self._job.file(name).read_text())
        repeats = figures.pop("repeats")
        require(not repeats, f"{repeats} messages were handled twice.")
        return figures

    def finish(self, pause: float = 0.05) -> str:
        """Wait for a clean exit, and give what it printed."""
        self.wait_until(lambda: self.process.poll() is not None, pause)
        if self.process.returncode:
            self._fail(f"exited with {self.process.returncode}")
        return self._output.read_text()

    def stop(self) -> None:
        self.process.terminate()
        self.finish()

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _fail(self, how: str) -> None:
        raise TrialFailed(f"A process {how}. Its log ends:\n{self._log.read_text()[-2000:]}")


class Trial:
    def __init__(self, job: Job) -> None:
        self.job = replace(job, name=f"bench{token_hex(5)}")
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        job = self.job
        servers.remove(job)  # Finds nothing, but fails at once if the server is not there.
        job.folder = tempfile.mkdtemp(prefix=job.name)
        self._undo.callback(shutil.rmtree, job.folder)
        self._undo.callback(servers.remove, job)
        settings = {
            "name": job.name,
            "handlers": ["benchmarks.systems.messenger"],
            "transports": {"orders": job.transport()},
            "routing": {"*": "orders"},
        }
        job.file("messenger.yaml").write_text(json.dumps(settings | job.settings))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def python(self, *arguments: str, stdin: IO[bytes] | None = None) -> Child:
        child = Child(self.job, list(arguments), stdin)
        self._undo.callback(child.kill)
        return child

    def start(self, function: str, *arguments: object) -> Child:
        """Call `module:function`, a module under `benchmarks`, in a fresh process."""
        return self.python("-m", "benchmarks.child", function, json.dumps(arguments))

    def call(self, function: str, *arguments: object) -> Any:
        return json.loads(self.start(function, *arguments).finish())

    def worker(self, *arguments: str) -> Child:
        return self.start(f"systems.{self.job.system}:work", *arguments)

    def fill(self) -> None:
        self.call("publishing:fill")
        self.require_queued()

    def drain(self, *tallies: str) -> dict[str, Any]:
        """Have one worker handle every message. Ours must also leave nothing behind."""
        worker = self.worker()
        figures = worker.tally()
        for name in tallies:
            worker.tally(name)
        if self.job.system == "messenger":
            worker.stop()
            self.require_stats(ready=0, delayed=0, in_flight=0, failed=0)
        return figures

    def require_queued(self) -> None:
        if count := servers.COUNTERS.get(self.job.backend):
            _settle(lambda: {"queued": count(self.job)}, {"queued": self.job.count})

    def require_stats(self, **expected: int) -> None:
        def known(stats: Stats) -> dict[str, int]:
            return {key: n for key in expected if (n := getattr(stats, key)) is not None}

        with Bus(name=self.job.name, transports={"orders": self.job.transport()}) as bus:
            _settle(lambda: known(bus.stats()["orders"]), expected)


def _settle(read: Callable[[], dict[str, int]], expected: dict[str, int]) -> None:
    """A broker's counts can lag a little."""
    deadline = time.monotonic() + 20
    while not (found := read()).items() <= expected.items():
        require(time.monotonic() < deadline, f"The server has {found}, not {expected}.")
        time.sleep(0.05)
