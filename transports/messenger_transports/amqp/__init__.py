"""RabbitMQ, on aio-pika. docs/rabbitmq.md draws the topology."""

from messenger_transports.amqp.transport import AmqpTransport

__all__ = ["AmqpTransport"]
