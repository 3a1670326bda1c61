"""`consume --processes` and `--reload`: keeping worker processes alive, and only while we are."""

import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic

from messenger.cli.process import (
    AWAITED_VARIABLE,
    LIFELINE_VARIABLE,
    NEVER_STARTED,
    REPLACE_ME,
    UPLINK_VARIABLE,
    own_command,
)
from messenger.errors import ConfigurationError
from messenger.operations.uplink import Downlink
from messenger.worker.worker import Worker
lazy from messenger.operations.monitor import Monitor

logger = logging.getLogger("messenger.supervisor")

_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_HEALTHY_AFTER = 10.0
_TIME_TO_EXIT = 4.0
_WATCHED = (".py", ".yaml", ".yml", ".env")


class _Child:
    def __init__(
        self, events: SimpleQueue[object], monitor: Monitor | None, awaited: float
    ) -> None:
        self.started = monotonic()
        self.kill_at: float | None = None
        # Not a signal: systemd and Ctrl-C signal every process, and a second one means "now".
        theirs, self._lifeline = socket.socketpair()
        pipes = {LIFELINE_VARIABLE: theirs.detach()}
        if monitor:
            ours, pipes[UPLINK_VARIABLE] = os.pipe()
            monitor.workers[self] = Downlink(ours, monitor.add).vitals
        environment = os.environ | {name: str(pipe) for name, pipe in pipes.items()}
        environment[AWAITED_VARIABLE] = str(awaited)
        self.process = subprocess.Popen(own_command(), env=environment, pass_fds=[*pipes.values()])
        for pipe in pipes.values():
            os.close(pipe)
        threading.Thread(target=self._report_exit, args=[events], daemon=True).start()

    def stop(self, grace: float) -> None:
        if self.kill_at is None:
            self.kill_at = monotonic() + grace + _TIME_TO_EXIT
            with suppress(OSError):  # It has just exited.
                self._lifeline.shutdown(socket.SHUT_WR)

    def last_words(self) -> bytes:
        """Once it has exited. One that was killed has none."""
        with self._lifeline, suppress(OSError):  # A process that it forked may hold the other end.
            return self._lifeline.recv(100, socket.MSG_DONTWAIT).partition(b"\n")[0]
        return b""

    def _report_exit(self, events: SimpleQueue[object]) -> None:
        self.process.wait()
        events.put(self)


@dataclass(eq=False)
class _Place:
    child: _Child | None = None
    start_at: float = 0
    backoff: float = 0


class Supervisor:
    def __init__(
        self, processes: int, model: Worker, stop_signals: Sequence[int], monitor: Monitor | None
    ) -> None:
        """The children will each run a worker like `model`."""
        self._monitor = monitor
        self._places = [_Place() for _ in range(processes)]
        self._grace = model.limits.grace
        self._until_empty = model.limits.when_empty
        self._lease = model.longest_lease
        self._awaited = 0.0
        self._exit_code = 0
        self._stop_signals = stop_signals
        self._events: SimpleQueue[object] = SimpleQueue()
        self._is_stopping = False
        self._done = threading.Event()
        self._watcher: threading.Thread | None = None

    def reload_on_changes(self, root: Path) -> None:
        try:
            import watchfiles
        except ImportError:
            raise ConfigurationError(
                "--reload needs watchfiles. Install messenger-py with its `reload` extra."
            ) from None
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        is_the_users = watchfiles.DefaultFilter()

        def is_watched(change: watchfiles.Change, path: str) -> bool:
            return path.endswith(_WATCHED) and is_the_users(change, os.path.relpath(path, root))

        def watch() -> None:
            for changes in watchfiles.watch(root, watch_filter=is_watched, stop_event=self._done):
                logger.warning("%s changed.", os.path.relpath(min(changes)[1], root))
                self._events.put(signal.SIGHUP)

        self._watcher = threading.Thread(target=watch, daemon=True)
        self._watcher.start()

    def run(self) -> int:
        """Gives the exit code."""
        for number in {*self._stop_signals, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}:
            signal.signal(number, lambda number, _: self._events.put(number))
        while self._places:
            try:
                event = self._events.get(timeout=self._tend())
            except Empty:
                continue
            if isinstance(event, _Child):
                self._on_exit(event)
            elif isinstance(event, int):
                self._on_signal(event)
        if self._watcher:
            self._done.set()
            self._watcher.join()
        return self._exit_code

    def _tend(self) -> float:
        """Start and kill what is due, and give the time until more is."""
        now, due = monotonic(), [monotonic() + 60]
        for place in self._places:
            if place.child is None and place.start_at <= now:
                place.child = _Child(self._events, self._monitor, self._awaited)
                logger.info("Started the worker process %d.", place.child.process.pid)
            elif place.child is None:
                due.append(place.start_at)
            elif place.child.kill_at is not None and place.child.kill_at <= now:
                place.child.process.kill()
            elif place.child.kill_at is not None:
                due.append(place.child.kill_at)
        return min(due) - now

    def _on_signal(self, number: int) -> None:
        children = [place.child for place in self._places if place.child]
        if number in self._stop_signals and self._is_stopping:
            for child in children:
                child.process.kill()
            for child in children:
                child.process.wait()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif number in (*self._stop_signals, signal.SIGHUP):
            self._is_stopping |= number in self._stop_signals
            logger.info("%s the workers.", "Stopping" if self._is_stopping else "Restarting")
            for place in self._places:
                place.start_at = place.backoff = 0
            if self._is_stopping:
                self._places = [place for place in self._places if place.child]
            for child in children:
                child.stop(self._grace)
        else:
            for child in children:
                child.process.send_signal(number)

    def _on_exit(self, child: _Child) -> None:
        [place] = [place for place in self._places if place.child is child]
        code, was_asked = child.process.returncode, child.kill_at is not None
        place.child, words = None, child.last_words()
        if self._monitor:
            del self._monitor.workers[child]
        if words != NEVER_STARTED:
            self._awaited = max(self._awaited, float(words or monotonic() + self._lease))
        # A handler can exit with any code, so it takes last words too.
        is_done = words and (code == 0 or (code == 1 and words == NEVER_STARTED))
        if self._is_stopping or (self._until_empty and is_done and not was_asked):
            self._exit_code |= 0 if self._is_stopping else code
            self._places.remove(place)
            return
        has_died = code != REPLACE_ME and not was_asked
        if not has_died or monotonic() - child.started > _HEALTHY_AFTER:
            place.backoff = 0
        if has_died:
            place.backoff = min(max(2 * place.backoff, _SHORTEST_BACKOFF), _LONGEST_BACKOFF)
            how = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            logger.error(
                "The worker process %d died %s. Replacing it in %gs.",
                *(child.process.pid, how, place.backoff),
            )
        place.start_at = monotonic() + place.backoff
