"""A copy of a web project, with its server and its workers as real processes."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import httpx2
import psutil

from support.servers import accepts_connections, free_ports
from support.waiting import wait_until

_LEFTOVERS = shutil.ignore_patterns("__pycache__", "var", "*.db*")


class Site:
    def __init__(self, source, folder, **environment):
        self.root = shutil.copytree(source, folder / source.name, ignore=_LEFTOVERS)
        ours = ("MESSENGER_", "DJANGO_")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self.environment = inherited | environment
        self._log = folder / "site.log"
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            if process.poll() is None:
                for each in (process, *psutil.Process(process.pid).children()):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()

    def run(self, *arguments, code=0, **environment):
        """Runs Python with these arguments, and gives its output."""
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.root,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def start(self, *arguments):
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.root,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def serve(self, command):
        """Starts a server on `{port}`, and gives a client of it."""
        [port] = free_ports(1)
        self.start(*command.format(port=port).split())
        self.wait_until(lambda: accepts_connections(port))
        return httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)

    def log(self):
        return self._log.read_text()

    def wait_until(self, condition):
        return wait_until(condition, 60, self.log)
