"""Messages that come back unsettled: from a crash, a lost connection or a clean hand-back.

A broker blames all that a dead worker held alike, and some cannot even count. So the count is kept
in the message, and one that keeps coming back moves to the suspects' queue. A worker takes one of
those only while it runs nothing else, which makes a crash there that message's own.
"""

from messenger import headers as wire
from messenger.errors import UndecodableMessage
from messenger.transport import UNCOUNTED, Delivery, Packet, suspect_queue
from messenger.worker.outcome import Outcome

SUSPECT_AT = 2
PARK_AT = 5

_MOST_REMEMBERED = 10_000
# Long enough for the original's ack to reach the broker before the copy can kill us.
_HEAD_START = 0.1

Identity = tuple[object, ...]


def crashes(delivery: Delivery, state: wire.State) -> int:
    return state.crashes + (1 if delivery.returns == UNCOUNTED else delivery.returns)


def counted_copy(delivery: Delivery, id: str, queue: str, *, in_order: bool) -> Packet | None:
    """What has to replace a returned delivery for its crashes to be counted, if anything does."""
    try:
        state = wire.read_state(delivery.headers)
    except UndecodableMessage:
        return None
    count, is_counted = crashes(delivery, state), delivery.returns != UNCOUNTED
    if count < SUSPECT_AT and is_counted:
        return None
    headers = wire.with_state(delivery.headers, state.but(crashes=min(count, SUSPECT_AT)))
    # Suspects run first, so that queue keeps an order that the back of this one would not.
    if count >= SUSPECT_AT or in_order:
        return Packet(id, delivery.body, headers, suspect_queue(queue))
    return Packet(id, delivery.body, headers, queue, delay=_HEAD_START)


def recounted_suspect(delivery: Delivery, id: str, queue: str) -> Packet | None:
    """The same, for one that came back to the suspects' queue."""
    if delivery.returns != UNCOUNTED:
        return None
    try:
        state = wire.read_state(delivery.headers)
    except UndecodableMessage:
        return None
    headers = wire.with_state(delivery.headers, state.but(crashes=crashes(delivery, state)))
    return Packet(id, delivery.body, headers, suspect_queue(queue))


def costly_counts(is_suspect: bool, in_order: bool, spare_all: bool) -> range:
    """The counts of crashes at which a clean hand-back must not add one.

    A copy goes to the back of its queue, so it is sent only to keep a message from becoming a
    suspect or, where the order was promised, from being parked.
    """
    if is_suspect:
        return range(PARK_AT - 1 if in_order else 0, PARK_AT)
    return range(0) if in_order else range(0 if spare_all else SUSPECT_AT - 1, SUSPECT_AT)


def uncharged_copy(delivery: Delivery, queue: str, costly: range) -> Packet | None:
    """What to send in place of releasing a delivery, if anything."""
    if not delivery.id or delivery.lost or delivery.problem:
        return None
    try:
        state = wire.read_state(delivery.headers)
    except UndecodableMessage:
        return None
    if (count := crashes(delivery, state)) not in costly:
        return None
    headers = wire.with_state(delivery.headers, state.but(crashes=count))
    return Packet(delivery.id, delivery.body, headers, queue)


class TakenBack:
    """What the broker took from this worker while it lived, so as not to blame or repeat it."""

    def __init__(self) -> None:
        self._outcomes: dict[Identity, Outcome | None] = {}
        self._stand_ins: dict[Delivery, Delivery] = {}

    def remember(self, key: Identity, outcome: Outcome | None = None) -> None:
        """With no outcome, it was never started."""
        if key[0] is not None:
            self._outcomes[key] = outcome or self._outcomes.get(key)
            if len(self._outcomes) > _MOST_REMEMBERED:
                del self._outcomes[next(iter(self._outcomes))]

    def recall(self, delivery: Delivery) -> Outcome | None:
        """Clears its name if it is one of ours, and gives its outcome if it had finished."""
        if (key := identity(delivery)) in self._outcomes:
            delivery.returns = 0
        return self._outcomes.pop(key, None)

    def twin_among(self, running: list[Delivery], delivery: Delivery) -> Delivery | None:
        lost = (each for each in running if each.lost and each.id is not None)
        return next((each for each in lost if identity(each) == identity(delivery)), None)

    def stand_in(self, twin: Delivery, delivery: Delivery | None) -> Delivery | None:
        """Set the delivery that gets the running twin's outcome, and give the one before."""
        earlier = self._stand_ins.pop(twin, None)
        if delivery is not None:
            self._stand_ins[twin] = delivery
        return earlier


def identity(delivery: Delivery) -> Identity:
    """Equal for two deliveries of one attempt. It starts with the id, which may be None."""
    return delivery.id, repr(delivery.headers.get(wire.STATE)), hash(delivery.body)
