"""Reaching RabbitMQ behind Messenger's back, as another client or an operator would."""

from contextlib import contextmanager

import pika

from messenger.dsn import Dsn
from messenger.transport import TransportConfig
from messenger_transports.amqp.options import AmqpOptions
from messenger_transports.amqp.topology import Exchange, Queue, Topology


@contextmanager
def channel_to(url):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def publish(url, queue, body, headers, **properties):
    with channel_to(url) as channel:
        properties = pika.BasicProperties(headers=headers, delivery_mode=2, **properties)
        channel.basic_publish("", queue, body, properties, mandatory=True)


def delete_topology(url, dsn, app_name, transports, serializer="json"):
    queues, exchanges = set(), set()
    for name, options in transports:
        config = TransportConfig(name, Dsn.parse(dsn), app_name, options, serializer=serializer)
        topology = Topology(config, config.parse(AmqpOptions))
        for declared in (*topology.for_work(), *topology.for_delays()):
            if isinstance(declared, Queue | Exchange):
                (queues if isinstance(declared, Queue) else exchanges).add(declared.name)
    with channel_to(url) as channel:
        for queue in queues:
            channel.queue_delete(queue)
        for exchange in exchanges:
            channel.exchange_delete(exchange)


def consumer_count(url, queue):
    with channel_to(url) as channel:
        return channel.queue_declare(queue, passive=True).method.consumer_count
