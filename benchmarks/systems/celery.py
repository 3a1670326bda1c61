"""Celery, with confirms on and late acks."""

import threading

from celery import Celery
from celery.worker.consumer import Consumer
from kombu import Exchange, Queue

from benchmarks.workload import JOB, Order, handled

app = Celery(broker=JOB.url)
app.conf.update(
    broker_transport_options={"confirm_publish": True, "global_keyprefix": JOB.name},
    task_acks_late=True,
    task_ignore_result=True,
    task_protocol=JOB.knob("protocol", 1 if JOB.backend == "rabbitmq" else 2),
    task_default_queue=JOB.queue,
    task_queues=[
        Queue(
            JOB.queue,
            Exchange(JOB.queue),
            routing_key=JOB.queue,
            queue_arguments={"x-queue-type": JOB.queue_type},
        )
    ],
    worker_enable_remote_control=False,
    worker_prefetch_multiplier=JOB.knob("prefetch", 200),
)
_this_thread = threading.local()


@app.task(name="handle", typing=False)
def handle(order: dict) -> None:
    handled(Order.model_validate(order))


def work() -> None:
    # Beside a quorum queue, this step declares delay queues whose names every Celery app shares.
    steps = Consumer.Blueprint.default_steps
    steps[:] = [step for step in steps if not step.endswith(":DelayedDelivery")]
    threads = JOB.knob("threads", 0)
    pool = ["--pool=threads", f"-c{threads}"] if threads else ["--pool=solo", "-c1"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
    app.worker_main(["worker", *pool, *quiet])


def send(order: Order) -> None:
    if not hasattr(_this_thread, "producer"):
        _this_thread.producer = app.amqp.Producer(app.connection_for_write())
    handle.apply_async((order.model_dump(),), producer=_this_thread.producer)


def send_many(orders) -> None:
    """Only fills a queue, and the harness counts what arrived, so it can spare the confirms."""
    app.conf.broker_transport_options["confirm_publish"] = False
    for order in orders:
        send(order)
    _this_thread.producer.connection.close()
