"""The pipe on which a supervisor's child reports its vitals and readings, a JSON line each."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep

from pydantic import TypeAdapter

from messenger.operations.health import State, Vitals
from messenger.operations.meter import Reading, Sink

_INTERVAL = 0.25
_SILENT_AFTER = 5.0

_LINE: TypeAdapter[tuple[Vitals | None, list[Reading]]] = TypeAdapter(
    tuple[Vitals | None, list[Reading]]
)


class Uplink:
    """The child's end."""

    def __init__(self, pipe: int) -> None:
        os.set_inheritable(pipe, False)
        self._pipe = pipe
        self._writing = threading.Lock()

    def add(self, readings: list[Reading]) -> None:
        self._write(None, readings)

    def follow(self, vitals: Callable[[], Vitals]) -> None:
        def repeat() -> None:
            while True:
                self._write(vitals(), [])
                sleep(_INTERVAL)

        threading.Thread(target=repeat, daemon=True).start()

    def _write(self, vitals: Vitals | None, readings: list[Reading]) -> None:
        line = _LINE.dump_json((vitals, readings)) + b"\n"
        with self._writing, suppress(BrokenPipeError):  # The supervisor has gone, and so shall we.
            while line:
                line = line[os.write(self._pipe, line) :]


class Downlink:
    """The supervisor's end."""

    def __init__(self, pipe: int, sink: Sink) -> None:
        self._vitals = Vitals(State.STARTING)
        self._heard_at: float | None = None
        threading.Thread(target=self._read, args=(pipe, sink), daemon=True).start()

    def vitals(self) -> Vitals:
        is_silent = self._heard_at and monotonic() - self._heard_at > _SILENT_AFTER
        return Vitals(State.SILENT) if is_silent else self._vitals

    def _read(self, pipe: int, sink: Sink) -> None:
        with open(pipe, "rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):  # Or else it was killed in mid-line.
                    vitals, readings = _LINE.validate_json(line)
                    self._vitals, self._heard_at = vitals or self._vitals, monotonic()
                    sink(readings)
