"""From a packet's headers and body back to an envelope."""

from typing import Any

from messenger import headers as wire
from messenger.catalog import Catalog
from messenger.codec import decode_message, decode_stamps
from messenger.errors import UndecodableMessage
from messenger.stamps import CauseStamp, HeadersStamp, Stamp, TurnsStamp
from messenger.transport import Headers


def read_message(catalog: Catalog, name: object, body: bytes) -> Any:
    if not isinstance(name, str):
        raise UndecodableMessage(f"It has no `{wire.TYPE}` header to say what it is.")
    if (message_class := catalog.find(name)) is None:
        raise UndecodableMessage(
            f"This worker knows no message called {name!r}. Deploy its class and a handler "
            "in a module under `handlers`, or add the name to the class's aliases, then replay it."
        )
    return decode_message(message_class, body)


def read_stamps(headers: Headers, state: wire.State) -> tuple[Stamp, ...]:
    stamps = decode_stamps(state) if state.stamps else ()
    if state.turns:
        stamps += (TurnsStamp(turns=state.turns),)
    if len(headers) <= 1 + (state is not wire.FRESH):
        return stamps
    plain = {
        name: value
        for name, value in headers.items()
        if name != wire.TYPE and not name.startswith(wire.STATE) and isinstance(value, str | int)
    }
    correlation, causation = plain.pop(wire.CORRELATION, None), plain.pop(wire.CAUSATION, None)
    if correlation or causation:
        ids = [None if each is None else str(each) for each in (correlation, causation)]
        stamps += (CauseStamp(correlation_id=ids[0], causation_id=ids[1]),)
    return (*stamps, HeadersStamp.model_construct(headers=plain)) if plain else stamps
