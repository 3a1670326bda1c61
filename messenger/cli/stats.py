"""`messenger stats`."""

from dataclasses import asdict, astuple

from messenger.bus import Bus
from messenger.cli.common import AsJson, Config, Transports, print_json, print_table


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
            (name, *("-" if count is None else f"{count:,}" for count in astuple(counts)[:4]))
            for name, counts in found.items()
        ),
    )
