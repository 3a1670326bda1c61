"""From a planned message to the packet that carries it, and the transports that take it."""

from collections.abc import Collection, Mapping
from typing import Any

from messenger import headers as wire
from messenger import plans
from messenger.errors import RoutingError, suggest
from messenger.link import Link
from messenger.plans import ChainPlan, Send, Sequel
from messenger.sender import new_packet
from messenger.stamps import CauseStamp, Failure
from messenger.transport import Headers, Packet


class Outlets:
    def __init__(self, transports: Mapping[str, Link | None], foreign: Collection[str]) -> None:
        """None is a `sync://` one. The `foreign` have a serializer of another framework."""
        self._transports = transports
        self._foreign = foreign

    def links(self, send: Send) -> list[Link]:
        for name in send.transports:
            if name not in self._transports:
                raise RoutingError(
                    f"{send.headers[wire.TYPE]} is routed to {name!r}, which is not in this "
                    f"process's settings. {suggest(name, self._transports)}"
                )
        return [link for name in send.transports if (link := self._transports[name])]

    def check_followable(self, send: Send) -> None:
        """One worker of ours has to be able to say that it has ended."""
        if len(send.transports) > 1:
            problem = "goes to several transports"
        elif send.transports and send.transports[0] in self._foreign:
            problem = f"goes to {send.transports[0]!r}, whose serializer is not `json`"
        else:
            return
        raise RoutingError(
            f"{send.headers[wire.TYPE]} {problem}, so a chain or a batch could not tell when it "
            "has ended. Give it one of our own with Step(message, transport=...)."
        )


def packet_for(
    send: Send, sequel: Sequel, cause: CauseStamp | None, failure: Failure | None
) -> Packet:
    body, length = with_chains(send.body, sequel.chains)
    packet = new_packet(send.id, body, headers_for(send, sequel, cause, failure, length))
    packet.queue, packet.routing_key, packet.delay = send.queue, send.routing_key, send.delay
    return packet


def with_chains(body: bytes, chains: tuple[ChainPlan, ...]) -> tuple[bytes, int | None]:
    """The body to send, and the state's `chain`."""
    if any(chain.steps or chain.catch or chain.unique for chain in chains):
        return plans.join(body, chains), len(body)
    return body, 0 if chains else None


def headers_for(
    send: Send,
    sequel: Sequel,
    cause: CauseStamp | None,
    failure: Failure | None,
    chain: int | None = None,
) -> Headers:
    headers = send.headers
    if cause:
        headers = {wire.CORRELATION: cause.correlation_id, **headers}
        headers[wire.CAUSATION] = cause.causation_id
    if chain is None and not (sequel.batch or send.unique or failure):
        return headers
    state = wire.read_state(headers)
    changes: dict[str, Any] = {"chain": chain, "batch": sequel.batch}
    if sequel.member is not None:
        changes["member"] = f"{sequel.member:08x}"
    if send.unique:
        changes["unique"] = send.unique.key
    if failure:
        changes["stamps"] = (*state.stamps, (Failure.__wire_name__, failure.model_dump()))
    return wire.with_state(headers, state.but(**changes))
