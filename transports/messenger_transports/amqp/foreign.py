"""Surviving other clients' messages whose properties pamqp cannot decode.

A timestamp in nanoseconds or a binary correlation id makes pamqp raise inside the connection's
reader, before we see the message. It would then drop every connection that it is delivered on,
including the one that came to remove it. pamqp has no hook for this, so its decoders are wrapped.
They behave as before on all that they could already read.
"""

import struct
from collections.abc import Callable
from typing import Any

from pamqp import decode

_Decoder = Callable[[bytes], tuple[int, Any]]


def _or_else(decoder: _Decoder, fallback: _Decoder) -> _Decoder:
    def lenient(data: bytes) -> tuple[int, Any]:
        try:
            return decoder(data)
        except ValueError, OverflowError, OSError, RecursionError:
            return fallback(data)

    return lenient


def _as_hex(data: bytes) -> tuple[int, str]:
    return 1 + data[0], data[1 : 1 + data[0]].hex()[:255]


def _as_number(data: bytes) -> tuple[int, int]:
    return 8, struct.unpack_from(">q", data)[0]


def _as_one_header(data: bytes) -> tuple[int, dict[str, bytes]]:
    end = 4 + struct.unpack_from(">I", data)[0]
    return end, {"unreadable-headers": data[4:end]}


def tolerate_undecodable_properties() -> None:
    decode.METHODS["shortstr"] = _or_else(decode.short_str, _as_hex)
    decode.METHODS["table"] = _or_else(decode.field_table, _as_one_header)
    decode.METHODS["timestamp"] = _or_else(decode.timestamp, _as_number)
    decode.TABLE_MAPPING[b"T"] = decode.METHODS["timestamp"]
