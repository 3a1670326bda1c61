"""`messenger pause`, `resume` and `stop-workers`."""

from messenger.bus import Bus
from messenger.cli.common import Config, Transports


def pause(transports: Transports = None, config: Config = None) -> None:
    """Have all workers leave these transports alone, or all of them, until `resume`."""
    with Bus.from_yaml(config) as bus:
        names = bus.pause(*(transports or ()))
    print(
        f"Paused {', '.join(names)}. Running handlers will finish." if names else "No transports."
    )


def resume(transports: Transports = None, config: Config = None) -> None:
    """End the pause of these transports, or of all."""
    with Bus.from_yaml(config) as bus:
        names, left = bus.resume(*(transports or ())), bus.paused()
    print(f"Resumed {', '.join(names)}." if names else "There was no pause to end.")
    if left:
        print(f"Still paused: {', '.join(left)}.")


def stop_workers(config: Config = None) -> None:
    """Have every worker finish what it runs and exit, to be started again on new code."""
    with Bus.from_yaml(config) as bus:
        bus.stop_workers()
    print("Told the workers to stop. Those that start from now on are not affected.")
