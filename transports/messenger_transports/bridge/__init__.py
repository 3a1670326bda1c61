"""`sqs://` and `kombu+SCHEME://`: kombu's brokers, where they can keep our promises."""

from messenger.transport import Transport, TransportConfig
lazy from messenger_transports.bridge.generic import KombuTransport

_LOSES = "loses the message that a worker holds when it dies"
_UNPROVEN = "is not known to confirm a publish and to keep a message until it is acknowledged"

_BRIDGED = ("amqp", "pyamqp")
# Why each is refused, and the scheme of our own that serves the same server.
_REFUSED = {
    scheme: (reason, instead)
    for schemes, reason, instead in (
        ("amqps", "does not check the server's certificate", "amqps"),
        ("redis rediss sentinel", "can lose a message when a worker dies", "redis"),
        ("sqla sqlalchemy", _LOSES, "postgresql://, mysql:// or sqlite"),
        ("pgmq", "cannot extend a lease, so a long handler would run twice", "postgresql"),
        ("gcpubsub", "does not wait for a publish to be confirmed", None),
        ("memory", "keeps nothing", "in-memory"),
        ("filesystem", _LOSES, "sqlite"),
        ("mongodb zookeeper consul etcd pyro azurestoragequeues", _LOSES, None),
    )
    for scheme in schemes.split()
}


def kombu_transport(config: TransportConfig) -> Transport:
    scheme = config.dsn.scheme.removeprefix("kombu+")
    if scheme in _BRIDGED:
        return KombuTransport(config)
    if scheme != "sqs":
        reason, instead = _REFUSED.get(scheme.partition("+")[0], (_UNPROVEN, None))
        advice = f" Use {instead}:// instead." if instead else ""
        raise config.error(f"kombu's {scheme} backend {reason}.{advice}", "dsn")
    try:
        from messenger_transports.bridge.sqs import SqsTransport
    except ImportError as error:
        raise config.missing_driver(error, scheme, "sqs") from None
    return SqsTransport(config)
