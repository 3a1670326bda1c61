"""Dramatiq, with confirms on."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries

from benchmarks.workload import JOB, Order, handled, run_command


class TypedQueueBroker(RabbitmqBroker):
    def _build_queue_arguments(self, queue_name):
        return {**super()._build_queue_arguments(queue_name), "x-queue-type": JOB.queue_type}


if JOB.backend == "rabbitmq":
    broker = TypedQueueBroker(url=JOB.url, confirm_delivery=True, middleware=[Retries()])
else:
    broker = RedisBroker(url=JOB.url, namespace=JOB.name, middleware=[Retries()])
dramatiq.set_broker(broker)


@dramatiq.actor(queue_name=JOB.queue)
def handle(order: dict) -> None:
    handled(Order.model_validate(order))


def work() -> None:
    os.environ["dramatiq_queue_prefetch"] = str(JOB.knob("prefetch", 1000))  # noqa: SIM112
    run_command("dramatiq", __name__, "--processes", 1, "--threads", JOB.knob("threads", 1))


def send(order: Order) -> None:
    handle.send(order.model_dump())


def send_many(orders) -> None:
    """Only fills a queue, and the harness counts what arrived, so it can spare the confirms."""
    broker.confirm_delivery = False
    for order in orders:
        send(order)
    broker.close()
