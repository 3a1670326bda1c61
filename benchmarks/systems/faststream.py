"""FastStream, with persistent messages, and a consumer group on Redis."""

import uvloop
from faststream import AckPolicy, FastStream

from benchmarks.workload import JOB, Order, handled

PREFETCH = JOB.knob("prefetch", 200)
_LEAN = {"logger": None, "apply_types": False, "ack_policy": AckPolicy.NACK_ON_ERROR}

if JOB.backend == "rabbitmq":
    from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue

    broker = RabbitBroker(JOB.url, default_channel=Channel(prefetch_count=PREFETCH), **_LEAN)
    queue = RabbitQueue(JOB.queue, QueueType(JOB.queue_type), durable=True)
    subscribe = broker.subscriber(queue)
    # It sets this only after subscribing, and never handles what a full queue delivers before that.
    subscribe.running = True
    destination = {"routing_key": JOB.queue, "persist": True}
else:
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(JOB.url, **_LEAN)
    stream = StreamSub(JOB.queue, group=JOB.name, consumer="worker", max_records=PREFETCH)
    subscribe = broker.subscriber(stream=stream, max_workers=JOB.knob("tasks", 1))
    destination = {"stream": JOB.queue}


async def handle_async(order: dict) -> None:
    handled(Order.model_validate(order))


def handle_blocking(order: dict) -> None:
    handled(Order.model_validate(order))


subscribe(handle_async if JOB.handler == "async" else handle_blocking)
disconnect = broker.stop


def work() -> None:
    uvloop.run(FastStream(broker, logger=None).run())


async def connect() -> None:
    client = await broker.connect()
    if JOB.backend == "rabbitmq":
        await broker.declare_queue(queue)
    else:
        await client.xgroup_create(JOB.queue, JOB.name, mkstream=True)


async def asend(order: Order) -> None:
    await broker.publish(order, **destination)
