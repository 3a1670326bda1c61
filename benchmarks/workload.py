"""What every contender does: validate a 100-byte pydantic model, and count it."""

import itertools
import os
import time
from pathlib import Path

from pydantic import BaseModel

URL = os.environ.get("MESSENGER_BENCH_AMQP_URL", "amqp://guest:guest@localhost/%2f")
NAME = os.environ.get("BENCH_NAME", "bench")
QUEUE_TYPE = os.environ.get("BENCH_QUEUE_TYPE", "quorum")
COUNT = int(os.environ.get("BENCH_COUNT", "0"))


class Order(BaseModel):
    order_id: int
    email: str
    amount: float
    note: str


def orders(count: int, model: type[Order] = Order):
    note = "leave it at the door, please"
    return (model(order_id=n, email="ada@example.com", amount=9.5, note=note) for n in range(count))


_counter = itertools.count(1)
_first_at = 0.0


def count_one() -> None:
    """Times from the first message to the last, which leaves out each worker's start-up."""
    global _first_at
    number = next(_counter)
    if number == 1:
        _first_at = time.perf_counter()
    if number == COUNT:
        rate = (COUNT - 1) / (time.perf_counter() - _first_at)
        Path(os.environ["BENCH_RESULT"]).write_text(f"{rate}\n")
