"""`messenger dashboard`."""

import socket
from contextlib import suppress
from typing import Annotated

import typer

from messenger.bus import Bus
from messenger.cli.common import Config
from messenger.errors import ConfigurationError, MessengerError
from messenger.settings.variables import read_environment

_TOKEN = "MESSENGER_DASHBOARD_TOKEN"


def dashboard(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8765,
    token: Annotated[
        str | None,
        typer.Option(help=f"What people sign in with. Default, and safer: ${_TOKEN}."),
    ] = None,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="Answer to this DNS name too."),
    ] = None,
    config: Config = None,
) -> None:
    """Serve the dashboard: queues, workers, failed messages, batches and schedules."""
    from messenger.dashboard import Dashboard
    from messenger.dashboard.access import is_loopback, only_this_machine

    try:
        import uvicorn
    except ModuleNotFoundError:
        raise ConfigurationError(
            "This command needs uvicorn. Install messenger-py with its `dashboard` extra."
        ) from None
    host = host.strip("[]")
    with Bus.from_yaml(config) as bus:
        if token is None:
            token = read_environment(bus.application.origin.root).get(_TOKEN) or None
        if token is None and (hosts or not is_loopback(host)):
            raise ConfigurationError(
                f"Others could reach the dashboard at {(hosts or [host])[0]}, so it needs a token. "
                f"Set {_TOKEN} to a long random one, as from `openssl rand -hex 24`."
            )
        bus.check()
        authorize = only_this_machine if token is None else None
        app = Dashboard(bus, token=token, authorize=authorize, hosts=[host, *(hosts or ())])
        with _listen(host, port) as listener:
            shown = f"[{host}]" if ":" in host else host
            print(f"The dashboard is at http://{shown}:{listener.getsockname()[1]}/", flush=True)
            settings = uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=5,
            )
            with suppress(KeyboardInterrupt):
                uvicorn.Server(settings).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise MessengerError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
