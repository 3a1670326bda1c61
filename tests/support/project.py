"""A user's project in a temporary folder, driven through the real command."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from support.waiting import wait_until

SUPPORT = Path(__file__).parent


class Project:
    """Its handlers are those of `support.jobs`, which note each run in a file."""

    def __init__(self, root, name, make_bus):
        self.root = root
        self.name = name
        self.file = root / "messenger.yaml"
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith("MESSENGER_")},
            "PYTHONPATH": str(SUPPORT.parent),
            "JOBS_FOLDER": str(root),
        }
        self._make_bus = make_bus
        self._workers = []

    def configure(self, dsn, options=None, retry=None, **settings):
        """Write the settings, and give a bus on them."""
        retry = retry or {"max_retries": 3, "delay": "20ms"}
        settings = {
            "name": self.name,
            "handlers": ["support.jobs"],
            "transports": {"async": {"dsn": dsn, "options": options, "retry_strategy": retry}},
            "routing": {"*": "async"},
            **settings,
        }
        self.file.write_text(yaml.safe_dump(settings, sort_keys=False))
        return self._make_bus.from_yaml(self.file)

    def run(self, *arguments, stdin="", check=True):
        done = subprocess.run(
            [sys.executable, "-m", "messenger", *map(str, arguments)],
            cwd=self.root,
            env=self.environment,
            input=stdin if isinstance(stdin, bytes) else stdin.encode(),
            capture_output=True,
            timeout=90,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert (done.returncode == 0) == check, done.stdout + done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def error(self, *arguments, stdin=""):
        """What a command that must fail says, which is one paragraph."""
        text = self.run(*arguments, stdin=stdin, check=False).stderr
        assert text.startswith("Error: ")
        assert text.count("\n") == 1, text
        return text

    def start_worker(self, *arguments):
        worker = WorkerProcess(self, self.root / f"worker{len(self._workers)}.log", arguments)
        self._workers.append(worker)
        return worker

    def runs(self):
        """Each run of a handler so far: its `number`, `id`, `attempt`, `time` and `pid`."""
        file = self.root / "runs.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return list(map(json.loads, lines))

    def wait_for_runs(self, count, timeout=60):
        def describe():
            return f"{len(self.runs())} runs\n" + "\n".join(w.log()[-2000:] for w in self._workers)

        wait_until(lambda: len(self.runs()) >= count, timeout, describe)
        return self.runs()

    def open_gate(self):
        (self.root / "gate").touch()

    def close(self):
        for worker in self._workers:
            for process in (worker.process, *worker.children()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            worker.process.wait()


class WorkerProcess:
    def __init__(self, project, log_file, arguments):
        self._log_file = log_file
        with log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "messenger", "consume", *map(str, arguments)],
                cwd=project.root,
                env=project.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def log(self):
        return self._log_file.read_text()

    def wait_for_log(self, text, times=1):
        wait_until(lambda: self.log().count(text) >= times, describe=self.log)
        return self

    def children(self):
        if self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children()

    def ready(self):
        return self.wait_for_log("Consuming")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(30) == 0, self.log()
