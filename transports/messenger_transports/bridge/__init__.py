"""`sqs://` and `kombu+SCHEME://`: kombu's brokers, where they can keep our promises."""

from messenger.errors import suggest
from messenger.transport import Transport, TransportConfig

_LOSES = "loses the message that a worker holds when it dies"
_NO_DELAY = "cannot delay a message, so a retry would have nowhere to wait"

# Why each is refused, and the scheme of our own that serves the same server.
_REFUSED = {
    scheme: (reason, instead)
    for schemes, reason, instead in (
        ("amqp pyamqp amqps librabbitmq", _NO_DELAY, "amqp"),
        ("redis rediss sentinel", "can lose a message when a worker dies", "redis"),
        ("sqla sqlalchemy", _LOSES, "postgresql://, mysql:// or sqlite"),
        ("pgmq", "cannot extend a lease, so a long handler would run twice", "postgresql"),
        ("memory", "keeps nothing", "in-memory"),
        ("filesystem", _LOSES, "sqlite"),
        ("mongodb zookeeper consul etcd pyro azurestoragequeues", _LOSES, None),
        ("azureservicebus gcpubsub kafka confluentkafka qpid slmq", _NO_DELAY, None),
    )
    for scheme in schemes.split()
}


def kombu_transport(config: TransportConfig) -> Transport:
    scheme = config.dsn.scheme.removeprefix("kombu+")
    if scheme in _REFUSED:
        reason, instead = _REFUSED[scheme]
        advice = f" Use {instead}:// instead." if instead else ""
        raise config.error(f"kombu's {scheme} backend {reason}.{advice}", "dsn")
    if scheme != "sqs":
        raise config.error(f"there is no bridge to {scheme!r}. {suggest(scheme, ['sqs'])}", "dsn")
    try:
        from messenger_transports.bridge.sqs import SqsTransport
    except ImportError as error:
        problem = f"sqs:// needs {error.name}. Install messenger-py with its `sqs` extra"
        raise config.error(problem, "dsn") from None
    return SqsTransport(config)
