"""The messages and handlers of the tests of chains, batches and schedules."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from messenger import Context, Discard, Message, Stamp, Unrecoverable, handler
from messenger.loops import call_io
from messenger.transport import Packet


class Tenant(Stamp, name="flows.tenant"):
    name: str


class Part(Message, name="part"):
    """Does as its fields say, after noting its run. Its name is all that most tests look at."""

    name: str = ""
    fail_times: int = 0
    breaks: bool = False
    """It fails for good, until `mend`."""
    discards: bool = False
    waits: bool = False
    cancels: bool = False
    adds: tuple[Part, ...] = ()
    prepends: tuple[Part, ...] = ()
    appends: tuple[Part, ...] = ()


class Local(Part, name="local"):
    """It has no route, in the tests that route `Part` alone."""


def part(name, **fields):
    return Part(name=name, **fields)


def parts(names):
    return [part(str(name)) for name in names]


def callbacks(prefix=""):
    return {name: part(prefix + name.rstrip("_")) for name in ("then", "catch", "finally_")}


def _file(name):
    return Path(os.environ["JOBS_FOLDER"], name)


def mend():
    _file("mended").touch()


def counts(batch):
    return batch.total, batch.succeeded, batch.failed, batch.skipped


def _note(message, context):
    batch, tenant = context.batch, context.envelope.last(Tenant)
    run = {
        "name": message.name,
        "id": context.id,
        "attempt": context.attempt,
        "time": time.time(),
        "pid": os.getpid(),
        "correlation": context.correlation_id,
        "causation": context.causation_id,
        "failure": context.failure and context.failure.model_dump(),
        "batch": batch and {"id": batch.id, "pending": batch.pending, "progress": batch.progress},
        "tick": context.scheduled_at and context.scheduled_at.isoformat(),
        "tenant": tenant and tenant.name,
    }
    with _file("runs.jsonl").open("a") as file:
        file.write(json.dumps(run) + "\n")


@handler
def run_part(message: Part, context: Context):
    _note(message, context)
    while message.waits and not _file("gate").exists():
        time.sleep(0.01)
    if message.cancels:
        context.batch.cancel()
    if message.adds:
        context.batch.add(message.adds)
    if message.prepends:
        context.chain.prepend(*message.prepends)
    if message.appends:
        context.chain.append(*message.appends)
    if message.discards:
        raise Discard
    if message.breaks and not _file("mended").exists():
        raise Unrecoverable(f"{message.name} broke")
    if context.attempt <= message.fail_times:
        raise ValueError(f"{message.name} failed")


class Flows:
    """A project whose handler is `run_part`, which a worker of any process can run."""

    def __init__(self, project, dsn):
        self.project = project
        self.dsn = dsn
        self.bus = None

    def configure(self, **settings):
        if self.dsn.startswith(("amqp", "beanstalkd", "sqs")):
            settings.setdefault("store", f"sqlite:///{self.project.root}/store.db")
        settings.setdefault("handlers", ["support.flows.run_part"])
        self.bus = self.project.configure(self.dsn, **settings)
        return self.bus

    def drain(self, *transports, **options):
        return self.bus.consume(*transports, stop_when_empty=True, time_limit=60, **options)

    @contextmanager
    def worker_in_a_thread(self):
        worker = self.bus.worker()
        with ThreadPoolExecutor() as threads:
            running = threads.submit(worker.run)
            try:
                yield
            finally:
                self.project.open_gate()
                worker.stop()
        running.result()

    def replay(self):
        mend()
        self.bus.failed.retry(all=True)
        return self.drain()

    def names(self):
        return [run["name"] for run in self.project.runs()]

    def run(self, name):
        [run] = [run for run in self.project.runs() if run["name"] == name]
        return run


def watch_sends(bus, monkeypatch, change):
    """`change` sees each packet on its way to the transport, and gives those to send instead."""
    link = bus.application.links["async"]
    submit = link.submit

    def watched(packet):
        return [submit(each) for each in change(packet)][-1]

    monkeypatch.setattr(link, "submit", watched)


def send_again(bus, packet):
    copy = Packet(packet.id, packet.body, dict(packet.headers), packet.queue)
    assert call_io(bus.application.links["async"].send([copy])) == [None]
