"""Deleting what a benchmark declared."""

import pika

import workload
from messenger.dsn import Dsn
from messenger.transport import TransportConfig
from messenger_transports.amqp.options import AmqpOptions
from messenger_transports.amqp.topology import Exchange, Queue, Topology


def delete_everything(name: str) -> None:
    config = TransportConfig("orders", Dsn.parse(workload.URL), name)
    topology = Topology(config, AmqpOptions())
    with pika.BlockingConnection(pika.URLParameters(workload.URL)) as connection:
        channel = connection.channel()
        for dramatiq_queue in (name, f"{name}.DQ", f"{name}.XQ"):
            channel.queue_delete(dramatiq_queue)
        for declared in (*topology.for_work(), *topology.for_delays()):
            if isinstance(declared, Queue):
                channel.queue_delete(declared.name)
            elif isinstance(declared, Exchange):
                channel.exchange_delete(declared.name)
