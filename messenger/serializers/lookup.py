"""From a transport's `serializer` setting to the object."""

import sys

from messenger.errors import ConfigurationError, describe
from messenger.imports import load
from messenger.serializers import Serializer
from messenger.serializers.celery import CelerySerializer
from messenger.serializers.symfony import SymfonySerializer
from messenger.transport import TransportConfig


def find_serializer(config: TransportConfig) -> Serializer | None:
    match config.serializer:
        case "json":
            return None
        case "symfony":
            return SymfonySerializer()
        case "celery" if config.dsn.scheme in ("amqp", "amqps", "in-memory"):
            return CelerySerializer()
        case "celery":
            raise config.error(
                "`serializer: celery` works only on RabbitMQ. Set it on such a transport alone",
                "serializer",
            )
    try:
        found = _imported(config) if isinstance(config.serializer, str) else config.serializer
        serializer = found() if isinstance(found, type) else found
    except ConfigurationError as error:
        raise config.error(str(error), "serializer") from error.__cause__
    except Exception as error:
        raise config.error(f"making it raised {describe(error)}", "serializer") from error
    if not isinstance(serializer, Serializer):
        raise config.error("a serializer needs the methods `encode` and `decode`", "serializer")
    return serializer


def _imported(config: TransportConfig) -> object:
    if config.dialect != "python" and str(config.root) not in sys.path:
        sys.path.insert(0, str(config.root))
    return load(config.serializer)
