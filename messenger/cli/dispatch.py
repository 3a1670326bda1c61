"""`messenger dispatch`: one message from an argument, or JSON Lines from standard input."""

import io
import sys
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Annotated, Any

import typer
lazy from rich.console import Console
lazy from rich.progress import track

from messenger.bulk import DispatchManyError
from messenger.bus import Bus
from messenger.catalog import Catalog
from messenger.cli.common import AsJson, Config, counted, parsed, print_json, print_note
from messenger.codec import decode_message
from messenger.envelope import SendOptions
from messenger.errors import InvalidMessage, MessengerError, UndecodableMessage, describe, suggest
from messenger.message import import_path, wire_name
from messenger.units import parse_duration


def dispatch(
    type_name: Annotated[
        str, typer.Argument(metavar="TYPE", help="A wire name, an import path or a class's name.")
    ],
    body: Annotated[
        str | None,
        typer.Argument(metavar="[JSON]", help="Left out or -: JSON Lines on standard input."),
    ] = None,
    delay: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 30s or 5m.")] = None,
    transport: Annotated[list[str] | None, typer.Option(help="Overrides the routing.")] = None,
    queue: Annotated[str | None, typer.Option(help="One of the transport's queues.")] = None,
    routing_key: Annotated[str | None, typer.Option(help="For an exchange.")] = None,
    message_id: Annotated[str | None, typer.Option("--id", help="For one message.")] = None,
    bus_name: Annotated[str | None, typer.Option("--bus", help="One of the buses.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Dispatch a message, or one for each line of standard input.

    Every line is checked before any is sent, so a mistake in the input sends nothing.
    """
    options = SendOptions(
        delay=parsed("--delay", partial(parse_duration, bare_unit=1), delay),
        transport=transport or None,
        queue=queue,
        routing_key=routing_key,
    )
    with Bus.from_yaml(config, bus=bus_name) as bus:
        message_class = _find_class(bus.application.code.catalog, type_name)
        name = wire_name(message_class)
        for routed in transport or bus.application.code.routing.transports_for(message_class):
            if getattr(bus.application.dsns.get(routed), "scheme", None) == "in-memory":
                raise MessengerError(f"{routed!r} is in-memory://, which ends with this command.")
        if body is None and sys.stdin.isatty():
            body = "{}"
        if body is not None and body != "-":
            message = _decode_argument(message_class, body)
            try:
                envelope = bus.dispatch(message, id=message_id, **options)
            except MessengerError:
                raise
            except Exception as error:
                raise MessengerError(f"Handling {name} raised {describe(error)}") from None
            result: dict[str, Any] = {"type": name, "id": envelope.id, "status": envelope.status}
            text = f"{envelope.status.capitalize()} {name}, id {envelope.id}"
        elif message_id is not None:
            raise typer.BadParameter("it names one message, not many", param_hint="--id")
        else:
            result = {"type": name, "count": _dispatch_lines(bus, message_class, options)}
            text = f"Dispatched {counted(result['count'], f'{name} message')}"
    if as_json:
        print_json(result)
    else:
        print(text)


def _find_class(catalog: Catalog, name: str) -> type:
    if found := catalog.find(name):
        return found
    matches = [known for known in catalog.classes if name in (import_path(known), known.__name__)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InvalidMessage(f"{name} could be any of {', '.join(map(wire_name, matches))}.")
    raise InvalidMessage(f"There is no message {name!r}. {suggest(name, catalog.names)}")


def _decode_argument(message_class: type, body: str) -> object:
    try:
        text = body.removeprefix("\N{BYTE ORDER MARK}")
        return decode_message(message_class, text.encode(errors="surrogateescape"))
    except UndecodableMessage as error:
        if "Invalid JSON" in str(error) or "should be an object" in str(error):
            raise InvalidMessage(
                f"""{error}. Give one JSON object, quoted as in '{{"name": "world"}}', """
                "or one a line on standard input."
            ) from None
        raise


def _dispatch_lines(bus: Bus, message_class: type, options: SendOptions) -> int:
    with TemporaryFile() as checked:
        numbers = _check_lines(message_class, bus.application.settings.max_body_size, checked)
        checked.seek(0)
        messages: Iterable[object] = (decode_message(message_class, line) for line in checked)
        if sys.stderr.isatty():
            messages = track(messages, "Dispatching", len(numbers), console=Console(stderr=True))
        try:
            return bus.dispatch_many(messages, **options)
        except DispatchManyError as error:
            for refusal in error.refused:
                print_note(f"Line {numbers[refusal.index]}: {describe(refusal.error)}")
            read = error.accepted + len(error.refused)
            rest = f" and all from line {numbers[read]} on" if read < len(numbers) else ""
            raise MessengerError(
                f"Dispatched {error.accepted:,} of {counted(len(numbers))}. "
                f"The lines above{rest} were not accepted."
            ) from None


def _check_lines(message_class: type, longest: int, checked: IO[bytes]) -> array[int]:
    """Copies the messages to a file, as a pipe cannot be read twice. Gives their line numbers."""
    numbers = array("L")
    for number, line in enumerate(_lines(longest), start=1):
        if not (stripped := line.strip().encode(errors="surrogateescape")):
            continue
        try:
            if len(stripped) > longest:
                raise UndecodableMessage(f"It is over max_body_size, {longest:,} bytes.")
            decode_message(message_class, stripped)
        except UndecodableMessage as error:
            hint = " Give one JSON object a line, in UTF-8." if "Invalid JSON" in str(error) else ""
            problem = str(error).rstrip(".").replace("at line 1 column", "at column")
            raise InvalidMessage(
                f"Line {number}: {problem}.{hint} Nothing was dispatched."
            ) from None
        checked.write(stripped + b"\n")
        numbers.append(number)
    return numbers


def _lines(longest: int) -> Iterator[str]:
    text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape")
    return iter(partial(text.readline, longest + 2), "")
