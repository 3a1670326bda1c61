"""The accounts of one backend's run, and the verdict on them."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

MIB = 2**20
TOLERATED_GROWTH = 8 * MIB


@dataclass
class Report:
    """Messages are known by their numbers."""

    backend: str
    accepted: set = field(default_factory=set)
    refused: set = field(default_factory=set)
    in_doubt: set = field(default_factory=set)
    doomed: set = field(default_factory=set)
    """Those that fail on every attempt."""
    handled: Counter = field(default_factory=Counter)
    parked: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    recoveries: list = field(default_factory=list)
    memory: list = field(default_factory=list)
    """The bytes that one worker, which is never killed, holds after each round."""
    seconds: float = 0

    @property
    def lost(self):
        return self.accepted - self.handled.keys() - self.parked.keys()

    @property
    def duplicates(self):
        endings = self.handled + self.parked
        return endings.total() - len(endings)

    @property
    def warm_memory(self):
        return max(self.memory[: len(self.memory) // 3 + 1])

    def problems(self):
        found = [
            f"{len(numbers):,} {what}, such as {sorted(numbers)[:10]}"
            for what, numbers in (
                ("accepted and then lost", self.lost),
                ("refused and yet delivered", self.refused & (self.handled + self.parked).keys()),
            )
            if numbers
        ]
        if (growth := self.memory[-1] - self.warm_memory) > TOLERATED_GROWTH:
            found.append(f"a worker grew by {growth / MIB:.1f} MiB after warming up")
        return found

    def __str__(self):
        healthy = len(self.parked.keys() - self.doomed)
        rows = {
            "faults": ", ".join(f"{count} {name}" for name, count in sorted(self.faults.items())),
            "accepted": f"{len(self.accepted):,} "
            f"({len(self.refused):,} more refused, {len(self.in_doubt):,} in doubt)",
            "handled": f"{len(self.handled):,}",
            "parked": f"{len(self.parked):,} ({healthy:,} of them not meant to fail)",
            "lost": f"{len(self.lost):,}",
            "duplicates": f"{self.duplicates:,}",
            "recovery time": f"median {median(self.recoveries):.1f} s, "
            f"longest {max(self.recoveries):.1f} s",
            "worker memory": f"{self.warm_memory / MIB:.1f} MiB after warm-up, "
            f"{self.memory[-1] / MIB:.1f} MiB at the end",
        }
        lines = [f"  {name:<15}{value}" for name, value in rows.items()]
        lines += [f"  FAILED: {problem}" for problem in self.problems()]
        return "\n".join([f"{self.backend}, in {self.seconds:.0f} s", *lines])
