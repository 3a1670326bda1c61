"""Huey on SQLite, with fsync on."""

from huey import SqliteHuey

from benchmarks.workload import JOB, Order, handled

POLL_SECONDS = JOB.knob("poll_ms", 50) / 1000

huey = SqliteHuey(filename=str(JOB.file("queue.db")), fsync=True, results=False)


@huey.task()
def handle(order: dict) -> None:
    handled(Order.model_validate(order))


def work() -> None:
    huey.create_consumer(
        workers=JOB.knob("threads", 1),
        periodic=False,
        initial_delay=POLL_SECONDS,
        max_delay=POLL_SECONDS,
    ).run()


def send(order: Order) -> None:
    handle(order.model_dump())


def send_many(orders) -> None:
    """Only fills a queue, so it can spare the fsyncs."""
    huey.storage.conn.execute("PRAGMA synchronous=OFF")
    for order in orders:
        send(order)
