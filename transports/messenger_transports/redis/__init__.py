"""Redis and Valkey, on streams with consumer groups. docs/redis.md lists the keys."""

from messenger_transports.redis.transport import RedisTransport

__all__ = ["RedisTransport"]
