"""Handlers that log, and an application that writes its spans and its errors to files."""

import json
import logging
import os
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from messenger import Batch, Bus, Chain, Context, Message, Release, handler
from support.jobs import Job

FOLDER = Path(os.environ["JOBS_FOLDER"])
logger = logging.getLogger("shop")


class Order(Message, name="order"):
    number: int = 0


class Note(Message, name="note"): ...


class Doomed(Message, name="doomed"): ...


class Patient(Message, name="patient"): ...


class Flow(Message, name="flow"): ...


@handler
def take_order(order: Order, context: Context):
    with trace.get_tracer("shop").start_as_current_span("charge"):
        logger.info("Charged %d.", order.number, extra={"message_id": "the user's own"})
    context.dispatch(Job(fail_times=1))


@handler
async def take_note(note: Note):
    logger.info("Noted.")


def _fail_as_well(doomed: Doomed):
    raise KeyError("on_failure")


@handler(on_failure=_fail_as_well)
def doom(doomed: Doomed):
    raise ValueError("no such card")


@handler
def wait_once(patient: Patient):
    if not (mark := FOLDER / "released").exists():
        mark.touch()
        raise Release(delay=0.01)


def workflow():
    return Chain([Job(number=1), Batch([Job(number=2), Job(number=3)], then=Note())])


@handler
def start_flow(flow: Flow, context: Context):
    context.dispatch(workflow())


class _Tracker(logging.Handler):
    def emit(self, record):
        with (FOLDER / "errors.jsonl").open("a") as file:
            error = repr(record.exc_info and record.exc_info[1])
            file.write(json.dumps([record.messenger_id, error]) + "\n")


logging.getLogger("messenger").addHandler(_Tracker(logging.ERROR))

if "TRACED" in os.environ:
    exporter = ConsoleSpanExporter(
        out=(FOLDER / "spans.jsonl").open("a"), formatter=lambda s: s.to_json(indent=None) + "\n"
    )
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def send_workflow():
    Bus.from_yaml().dispatch(workflow())
