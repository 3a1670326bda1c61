"""`messenger consume`."""

import gc
import io
import logging
import os
import signal
import sys
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from messenger import clock
from messenger.bus import Bus
from messenger.cli.common import Config, Transports, parsed
from messenger.cli.process import UPLINK_VARIABLE, WorkerProcess
from messenger.cli.supervisor import Supervisor
from messenger.errors import ConfigurationError
from messenger.operations.health import vitals_of
from messenger.operations.uplink import Uplink
from messenger.signals import catch
from messenger.units import parse_duration, parse_size
from messenger.wiring.workers import build_worker
from messenger.worker.limits import DEFAULT_CONCURRENCY, DEFAULT_GRACE, WorkerOptions
from messenger.worker.log import JsonFormatter, TextFormatter, tag_records
lazy from messenger.operations.monitor import Monitor


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def consume(
    transports: Transports = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="Messages handled at once. 1 keeps a queue's order.")
    ] = DEFAULT_CONCURRENCY,
    processes: Annotated[
        int | None,
        typer.Option(
            "--processes", "-p", min=1, max=1000, help="Run this many, and replace any that ends."
        ),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when the code changes, for development.")
    ] = False,
    grace: Annotated[
        str,
        typer.Option(
            "--grace", "--grace-period", metavar="TIME", help="How long handlers get after SIGTERM."
        ),
    ] = f"{DEFAULT_GRACE:g}s",
    queues: Annotated[
        list[str] | None,
        typer.Option(metavar="QUEUE", help="Only these queues, in this order: a,b or repeated."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-l", min=1, help="Stop after this many deliveries.")
    ] = None,
    time_limit: Annotated[
        str | None,
        typer.Option(
            "--time-limit", "-t", metavar="TIME", help="Stop after this long: 90, 5m, 1h."
        ),
    ] = None,
    memory_limit: Annotated[
        str | None,
        typer.Option("--memory-limit", "-m", metavar="SIZE", help="Stop above this size: 128M."),
    ] = None,
    failure_limit: Annotated[
        int | None,
        typer.Option("--failure-limit", "-f", min=1, help="Stop after this many failed attempts."),
    ] = None,
    stop_when_empty: Annotated[
        bool,
        typer.Option(
            "--stop-when-empty",
            help="Stop when nothing is ready, running, or due for a retry within 10s.",
        ),
    ] = False,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz there."),
    ] = None,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Log only retries, failures and outages.")
    ] = False,
    log_format: Annotated[LogFormat, typer.Option(help="One line an outcome.")] = LogFormat.TEXT,
    as_json: Annotated[bool, typer.Option("--json", help="Short for --log-format json.")] = False,
    config: Config = None,
) -> None:
    """Handle messages from the transports, earlier ones first.

    With none named: all but the failure transports. SIGTERM or Ctrl-C lets running handlers
    finish; a second one exits at once.
    """
    born = clock.ticks()  # Before the handlers are imported: a deploy may be replacing them.
    in_seconds = partial(parse_duration, bare_unit=1)
    options = WorkerOptions(
        concurrency=concurrency,
        queues=[name.strip() for names in queues or () for name in names.split(",")],
        limit=limit,
        time_limit=parsed("--time-limit", in_seconds, time_limit),
        memory_limit=parsed("--memory-limit", parse_size, memory_limit),
        failure_limit=failure_limit,
        stop_when_empty=stop_when_empty,
        grace=parsed("--grace", in_seconds, grace) or 0,
    )
    gc.set_threshold(10_000)  # More than the messages in hand make, so those are seldom walked.
    process = WorkerProcess()
    # Nothing is held yet, so a stop while the handlers are being imported is a clean one.
    catch(signal.SIGTERM, lambda _: process.exit_at_once())
    address = parsed("--http", _parse_address, http)
    pipe = os.environ.pop(UPLINK_VARIABLE, None)
    monitor = _serve(*address) if address and not pipe else None
    outlet = Uplink(int(pipe)) if pipe else monitor
    with Bus.from_yaml(config) as bus:
        sinks = [outlet.add] if outlet else []
        worker = build_worker(bus.application, transports or (), options, sinks=sinks, born=born)
        configure_logging(quiet, as_json or log_format is LogFormat.JSON)
        if process.is_supervised or not (processes or reload):
            if outlet:
                outlet.follow(partial(vitals_of, worker))
            gc.freeze()  # What is loaded by now stays, so spare the collector from walking it.
            raise typer.Exit(process.run(worker))
    stop_signals = bus.application.settings.stop_signals
    supervisor = Supervisor(processes or 1, worker, stop_signals, monitor)
    if reload:
        supervisor.reload_on_changes(bus.application.origin.root)
    raise typer.Exit(supervisor.run())


def _parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError("give HOST:PORT, such as 127.0.0.1:9100, or 0.0.0.0:9100 in a container")
    return host.strip("[]") or "127.0.0.1", int(port)


def _serve(host: str, port: int) -> Monitor:
    try:
        monitor = Monitor()
    except ImportError:
        raise ConfigurationError(
            "--http needs prometheus-client. Install messenger-py with its `metrics` extra."
        ) from None
    monitor.serve(host, port)
    return monitor


def configure_logging(quiet: bool, as_json: bool) -> None:
    """Our lines, and the handlers' own unless the application has set up logging itself."""
    tag_records()
    stream = logging.StreamHandler(sys.stderr)
    stream.setFormatter(JsonFormatter() if as_json else TextFormatter())
    level = logging.WARNING if quiet else logging.INFO
    logging.basicConfig(level=level, handlers=[stream])
    ours = logging.getLogger("messenger")
    ours.setLevel(level)
    if as_json and stream not in logging.root.handlers:
        ours.addHandler(stream)
        ours.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What a handler prints shows up in a pipe too.
