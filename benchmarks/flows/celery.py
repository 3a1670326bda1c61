"""Celery's chord and chain. Only the chord's members store results, as it counts by them."""

from celery import chain, chord

from benchmarks.flows import orders_by
from benchmarks.systems.celery import app, handle, work
from benchmarks.workload import JOB, Order, handled, orders

__all__ = ["work"]

app.conf.update(
    result_backend=JOB.url,
    result_backend_transport_options={"global_keyprefix": JOB.name, "result_chord_ordered": False},
    task_protocol=2,
)


@app.task(name="member", typing=False, ignore_result=False)
def member(order: dict) -> None:
    handled(Order.model_validate(order))


@app.task(name="touch", typing=False)
def touch(name: str) -> None:
    JOB.file(name).touch()


def ping(name: str) -> None:
    touch.delay(name)


def batch(callback: str) -> None:
    chord(member.si(order.model_dump()) for order in orders())(touch.si(callback))


def chains(links: int) -> None:
    for steps in orders_by(links):
        chain(handle.si(order.model_dump()) for order in steps).apply_async()
