"""`messenger stats | setup | purge`."""

from dataclasses import asdict, astuple
from typing import Annotated

import typer

from messenger.bus import Bus
from messenger.cli.common import (
    AsJson,
    Config,
    Force,
    Transports,
    confirm,
    counted,
    print_json,
    print_note,
    print_table,
)
from messenger.errors import MessengerError
from messenger.link import Link
from messenger.transport import CanPrintSql


def stats(transports: Transports = None, as_json: AsJson = False, config: Config = None) -> None:
    """Count each transport's messages. A dash is what its broker cannot tell."""
    with Bus.from_yaml(config) as bus:
        found = bus.stats(*(transports or ()))
    if as_json:
        print_json({name: asdict(counts) for name, counts in found.items()})
        return
    print_table(
        ("TRANSPORT", "READY", "DELAYED", "IN FLIGHT", "FAILED"),
        (
            (name, *("-" if count is None else f"{count:,}" for count in astuple(counts)))
            for name, counts in found.items()
        ),
    )


def setup(
    transports: Transports = None,
    sql: Annotated[
        bool, typer.Option("--sql", help="Only print the SQL, for a migration.")
    ] = False,
    config: Config = None,
) -> None:
    """Create the queues, exchanges and tables. Safe to repeat."""
    with Bus.from_yaml(config) as bus:
        links = bus.application.links_named(transports or ())
        if sql:
            _print_sql(links)
            return
        for link in links:
            for warning in bus.setup(link.name):
                print_note(f"Warning: {warning}")
            print(f"Set up {link.name} on {bus.application.dsns[link.name]}")


def _print_sql(links: list[Link]) -> None:
    printers = [link.transport for link in links if isinstance(link.transport, CanPrintSql)]
    if not printers:
        raise MessengerError("None of these transports is a SQL database.")
    for statement in dict.fromkeys(each for printer in printers for each in printer.setup_sql()):
        print(f"{statement};\n")


def purge(
    transports: Transports = None,
    every: Annotated[bool, typer.Option("--all", help="All but the failure transports.")] = False,
    force: Force = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Delete the waiting messages for good. Parked ones stay."""
    if not (transports or every or force):
        raise MessengerError("Say which: name the transports to purge, or give --all.")
    with Bus.from_yaml(config) as bus:
        names = [link.name for link in bus.application.links_to_purge(transports or ())]
        confirm(f"Delete all the waiting messages of {', '.join(names)} for good?", force)
        purged = bus.purge(*names)
        keeping_delays = [name for name, left in bus.stats(*names).items() if left.delayed is None]
    if as_json:
        print_json(purged)
    else:
        for name, count in purged.items():
            print(f"Purged {counted(count)} from {name}.")
    if keeping_delays:
        print_note(f"Any delayed messages of {', '.join(keeping_delays)} will still arrive.")
