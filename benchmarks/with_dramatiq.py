"""Dramatiq, with confirms on. Run as a script, it publishes and prints its rate."""

import time

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

import workload


class Broker(RabbitmqBroker):
    def _build_queue_arguments(self, queue_name):
        return {**super()._build_queue_arguments(queue_name), "x-queue-type": workload.QUEUE_TYPE}


dramatiq.set_broker(Broker(url=workload.URL, confirm_delivery=True))


@dramatiq.actor(queue_name=workload.NAME)
def handle(order: dict) -> None:
    workload.Order.model_validate(order)
    workload.count_one()


if __name__ == "__main__":
    messages = workload.orders(workload.COUNT)
    handle.send(next(messages).model_dump())  # Connects.
    started = time.perf_counter()
    for message in messages:
        handle.send(message.model_dump())
    print((workload.COUNT - 1) / (time.perf_counter() - started))
