"""What the stores have in common."""

import re
from math import ceil
from urllib.parse import quote

from messenger.errors import StoreError, StoreUnavailable, TransportError, TransportUnavailable

TIMEOUT = 4.5
FOR_EVER_MS = 10**14

_INTEGER = re.compile(rb"-?\d{1,19}")


def add(held: bytes | None, by: int) -> int:
    if held is not None and not _INTEGER.fullmatch(held):
        raise ValueError("it does not hold a whole number")
    if not -(2**63) <= (number := int(held or 0) + by) < 2**63:
        raise ValueError("the sum does not fit in 64 bits")
    return number


def milliseconds(ttl: float | None) -> int:
    return FOR_EVER_MS if ttl is None else ceil(min(max(ttl * 1000, 0), FOR_EVER_MS))


def store_error(error: TransportError) -> StoreError:
    return (StoreUnavailable if isinstance(error, TransportUnavailable) else StoreError)(str(error))


class Namespace:
    """One application's keys, as the bytes that the server compares."""

    def __init__(self, app_name: str, kind: str = "") -> None:
        # Quoted, so that no name is the start of another's keys or holds a cluster's hash tag.
        self._prefix = f"{quote(app_name, safe='')}:{kind}".encode()

    def name(self, key: str) -> bytes:
        return self._prefix + key.encode(errors="surrogatepass")

    def key(self, name: bytes) -> str:
        return name[len(self._prefix) :].decode(errors="surrogatepass")
