"""What the soak run's workers handle."""

import os
from functools import cache
from pathlib import Path

from messenger import Context, Message, WorkerStarted, handler

LEDGER_VARIABLE = "SOAK_LEDGER"
RETRIES = 3


class Work(Message, name="work"):
    number: int
    failures: int = 0
    """How many of its attempts fail."""


@cache
def _ledger():
    return os.open(os.environ[LEDGER_VARIABLE], os.O_WRONLY | os.O_APPEND)


@handler
def say_started(event: WorkerStarted):
    Path(f"started{os.getpid()}").touch()


@handler
def work(message: Work, context: Context):
    if context.attempt <= message.failures:
        raise ValueError(f"attempt {context.attempt} was meant to fail")
    os.write(_ledger(), b"%d\n" % message.number)  # One write, so that a kill cannot tear it.
