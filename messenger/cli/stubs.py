"""The texts that `messenger make` writes, for `string.Template`."""

MESSAGE = '''\
from messenger import Message


class $cls(Message, name="$wire_name"):
    """Replace `id` with what its handler needs to know."""

    id: int
'''

MESSAGE_TEST = """\
from messenger import Bus

from $module import $cls


def test_it_reaches_a_worker_unchanged() -> None:
    bus = Bus(transports={"async": "in-memory://"})

    with bus.fake() as fake:
        bus.dispatch($cls(id=1), transport="async")

    fake.assert_dispatched($cls(id=1))
"""

_FUNCTION = '''

@handler
def $function($parameter: $cls, context: Context) -> None:
    """It may run more than once for one $parameter, so make it safe to repeat."""
    logger.info("Handling %s, attempt %d", context.id, context.attempt)
'''

HANDLER = f"""\
import logging

from messenger import Context, handler

from $message_module import $cls

logger = logging.getLogger(__name__)
{_FUNCTION}"""

HANDLER_AND_MESSAGE = f'''\
import logging

from messenger import Context, $base, handler

logger = logging.getLogger(__name__)


class $cls($base, name="$wire_name"):
    """Replace `id` with what its handler needs to know."""

    id: int
{_FUNCTION}'''

HANDLER_TEST = """\
from messenger import Bus, HandledStamp

$imports


def test_it_handles_the_$parameter() -> None:
    bus = Bus(handlers=[$function])

    envelope = bus.dispatch($example)

    [handled] = envelope.all(HandledStamp)
    assert handled.handler.endswith(".$function")
"""

MIDDLEWARE = '''\
import logging

from messenger import CallNext, Envelope

logger = logging.getLogger(__name__)


async def $function(
    envelope: Envelope[object],
    call_next: CallNext,
) -> Envelope[object]:
    """Runs at dispatch, and again in the worker. Without `call_next`, it skips."""
    step = "Handling" if envelope.received else "Dispatching"
    logger.debug("%s %s", step, envelope.id)
    return await call_next(envelope)
'''

MIDDLEWARE_TEST = """\
from messenger import Bus, Message, handler

from $module import $function


class Ping(Message):
    pass


@handler
def answer_ping(message: Ping) -> str:
    return "pong"


def test_it_lets_a_message_through() -> None:
    bus = Bus(handlers=[answer_ping], middleware=[$function])

    assert bus.dispatch(Ping()).result == "pong"
"""
