"""How many messages a worker holds from one queue.

Fast handlers need many in hand to hide the round trip to the broker. Slow ones must not hoard
what other workers could be running. So the window follows the rate at which messages finish.
"""

from time import monotonic

_SECONDS_OF_WORK = 0.1
_MOST_MESSAGES = 512
_MOST_BYTES = 32 * 1024 * 1024


class Prefetch:
    def __init__(self, slots: int) -> None:
        self.window = self._slots = self._least = slots
        self._message_bytes = 0.0
        self._finished = 0
        self._since = monotonic()

    @property
    def is_deep(self) -> bool:
        return self.window >= max(128, 4 * self._slots)

    def hold_at_least(self, count: int) -> None:
        self._least = max(self._least, count)
        self.window = max(self.window, count)

    def received(self, count: int, size: int) -> None:
        # Large messages count at once; it takes a run of small ones to forget them.
        self._message_bytes = max(size / count, self._message_bytes * 0.9)
        if self.window * self._message_bytes > _MOST_BYTES:
            self._resize(self.window)

    def finished(self, count: int) -> None:
        self._finished += count
        elapsed = monotonic() - self._since
        if elapsed < _SECONDS_OF_WORK and self._finished < 2 * self.window:
            return
        wanted = self._finished * _SECONDS_OF_WORK / max(elapsed, 1e-3)
        # A broker that pushes pays for each change, so move in powers of two and shrink late.
        if wanted >= 2 * self.window or wanted < self.window / 4:
            self._resize(min(wanted, 8 * self.window))
        self._finished, self._since = 0, monotonic()

    def _resize(self, wanted: float) -> None:
        affordable = int(min(wanted, _MOST_MESSAGES, _MOST_BYTES / (self._message_bytes + 1)))
        self.window = max(self._least, 1 << affordable.bit_length() >> 1)
