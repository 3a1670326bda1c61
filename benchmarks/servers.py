"""Counting and removing what a trial has on a server. All of it has the trial's name in it."""

import pika
import psycopg
import pymysql
import redis
from yarl import URL

from benchmarks.job import Job
from messenger.dsn import Dsn
from messenger.transport import TransportConfig
from messenger_transports.amqp.options import AmqpOptions
from messenger_transports.amqp.topology import Exchange, Queue, Topology


def remove(job: Job) -> None:
    if remover := _REMOVERS.get(job.backend):
        remover(job)


def _count_rabbitmq(job: Job) -> int:
    with pika.BlockingConnection(pika.URLParameters(job.url)) as connection:
        return connection.channel().queue_declare(job.queue, passive=True).method.message_count


def _count_redis(job: Job) -> int:
    with redis.Redis.from_url(job.url) as client:
        lengths = {b"stream": client.xlen, b"list": client.llen}
        kinds = {key: client.type(key) for key in _keys(client, job)}
        return sum(lengths[kind](key) for key, kind in kinds.items() if kind in lengths)


def _remove_rabbitmq(job: Job) -> None:
    # AMQP cannot list what exists, so these are all the names that a system may have used.
    queues, exchanges = [job.queue, f"{job.queue}.DQ", f"{job.queue}.XQ"], [job.queue]
    if job.system == "messenger":
        topology = Topology(TransportConfig("orders", Dsn.parse(job.url), job.name), AmqpOptions())
        declared = [*topology.for_work(), *topology.for_delays()]
        queues = [each.name for each in declared if isinstance(each, Queue)]
        exchanges = [each.name for each in declared if isinstance(each, Exchange)]
    with pika.BlockingConnection(pika.URLParameters(job.url)) as connection:
        channel = connection.channel()
        for queue in queues:
            channel.queue_delete(queue)
        for exchange in exchanges:
            channel.exchange_delete(exchange)


def _remove_redis(job: Job) -> None:
    with redis.Redis.from_url(job.url) as client:
        if keys := _keys(client, job):
            client.delete(*keys)


def _remove_postgres(job: Job) -> None:
    with psycopg.connect(job.url, autocommit=True) as connection:
        connection.execute(f"DROP TABLE IF EXISTS {_tables(job)}")
        connection.execute(f"DROP SCHEMA IF EXISTS {job.name} CASCADE")


def _remove_mysql(job: Job) -> None:
    url = URL(job.url)
    login = {"user": url.user, "password": url.password or "", "database": url.name}
    with pymysql.connect(host=url.host, port=url.port or 3306, **login) as connection:
        connection.cursor().execute(f"DROP TABLE IF EXISTS {_tables(job)}")


def _tables(job: Job) -> str:
    return f"{job.name}, {job.name}_store, {job.name}_bare"


def _keys(client: redis.Redis, job: Job) -> set[bytes]:
    return set(client.scan_iter(f"*{job.name}*", count=10_000))


COUNTERS = {"rabbitmq": _count_rabbitmq, "redis": _count_redis}
_REMOVERS = {
    "rabbitmq": _remove_rabbitmq,
    "redis": _remove_redis,
    "postgres": _remove_postgres,
    "mysql": _remove_mysql,
}
