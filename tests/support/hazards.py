"""Handlers in which a crash or a timeout meets another feature. They join `support.jobs`."""

import os
import signal
import threading
import time

from messenger import Context, Message, handler
from messenger.middleware import WithoutOverlapping
from support.jobs import _note

HANDLERS = ["support.jobs", "support.hazards"]


class Row(Message, name="row"):
    number: int
    does: str = "nothing"


class Late(Message, name="late"): ...


class Shared(Message, name="shared"): ...


class Exclusive(Message, name="exclusive"):
    number: int


class Quit(Message, name="quit"): ...


class _NoContext:
    id, attempt = "", 0


@handler(size=5, wait=600, timeout=1)
def save(rows: list[Row]):
    if any(row.does == "kill" for row in rows):
        os.kill(os.getpid(), signal.SIGKILL)
    if any(row.does == "hang" for row in rows):
        threading.Event().wait()
    for row in rows:
        _note(row.number, _NoContext)


@handler(timeout=0.05)
def end_late(job: Late, context: Context):
    _note(1, context)
    time.sleep(0.5)


@handler(priority=3)
def before(job: Shared, context: Context):
    _note(1, context)


@handler(priority=2, timeout=0.2)
def overrun(job: Shared, context: Context):
    _note(2, context)
    if context.attempt == 1:
        threading.Event().wait()


@handler(priority=1)
def after(job: Shared, context: Context):
    _note(3, context)


@handler(timeout=0.3, retry=0, middleware=[WithoutOverlapping("one", expire_after=1)])
def hold_the_lock(job: Exclusive, context: Context):
    _note(job.number, context)
    while job.number == 1:
        _note(job.number, context)
        time.sleep(0.01)


@handler
def quit_quietly(job: Quit):
    os._exit(0)
