"""Taskiq, acknowledging after the task. On Redis only its stream broker acknowledges at all."""

from benchmarks.workload import JOB, Order, handled, run_command

PREFETCH = JOB.knob("prefetch", 200)

if JOB.backend == "rabbitmq":
    from taskiq_aio_pika import AioPikaBroker, Exchange, Queue, QueueType

    broker = AioPikaBroker(
        JOB.url,
        qos=PREFETCH,
        exchange=Exchange(name=JOB.queue),
        task_queues=[Queue(name=JOB.queue, type=QueueType(JOB.queue_type))],
        dead_letter_queue=Queue(name=f"{JOB.queue}.XQ"),
    )
else:
    from taskiq_redis import RedisStreamBroker

    broker = RedisStreamBroker(
        JOB.url, queue_name=JOB.queue, consumer_group_name=JOB.name, xread_count=PREFETCH
    )


async def handle_async(order: dict) -> None:
    handled(Order.model_validate(order))


def handle_blocking(order: dict) -> None:
    handled(Order.model_validate(order))


handle = broker.register_task(handle_async if JOB.handler == "async" else handle_blocking, "handle")
connect, disconnect = broker.startup, broker.shutdown


def work() -> None:
    run_command(
        "taskiq",
        "worker",
        f"{__name__}:broker",
        "--workers=1",
        "--ack-type=when_executed",
        "--log-level=WARNING",
        "--no-parse",
        f"--max-async-tasks={JOB.knob('tasks', 10)}",
        f"--max-prefetch={PREFETCH}",
        f"--max-threadpool-threads={JOB.knob('threads', 4)}",
    )


async def asend(order: Order) -> None:
    await handle.kiq(order.model_dump())
