"""`messenger debug`: what the settings and the code add up to. It needs no broker."""

from typing import Annotated, Any

import typer

from messenger.bus import Bus
from messenger.cli.common import AsJson, Config, print_json
from messenger.dispatcher import Dispatcher
from messenger.handlers.handler import Handler
from messenger.message import import_path, wire_aliases, wire_name
from messenger.pipeline import name_of
from messenger.wiring.application import Application


def debug(
    bus_name: Annotated[str | None, typer.Argument(metavar="[BUS]")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Explain the transports, routes, handlers, middleware and schedules."""
    application = Bus.from_yaml(config, bus=bus_name).application
    code = application.code
    buses = [code.dispatchers[name] for name in ([bus_name] if bus_name else application.buses)]
    report = {
        "transports": {name: _transport(application, name) for name in application.dsns},
        "buses": {
            bus.name: {
                "default": bus.name == application.default_bus,
                "middleware": [name_of(middleware) for middleware in bus.policy.middleware],
            }
            for bus in buses
        },
        "messages": {wire_name(c): _message(application, buses, c) for c in code.catalog.classes},
        "schedules": {
            schedule.name: {
                "message": wire_name(type(schedule.message)),
                "when": str(schedule.timing),
                "missed": schedule.missed,
                "next_runs": [run.isoformat() for run in schedule.next_runs()],
            }
            for schedule in code.schedules
        },
    }
    if as_json:
        print_json(report)
    else:
        _print(report)


def _transport(application: Application, name: str) -> dict[str, Any]:
    link, failure_link = application.links.get(name), application.failure_links.get(name)
    return {
        "dsn": str(application.dsns[name]),
        "queues": list(link.queues) if link else [],
        "retry": application.code.retry_strategies[name].explain(),
        "failure_transport": failure_link and failure_link.name,
    }


def _message(application: Application, buses: list[Dispatcher], message: type) -> dict[str, Any]:
    handlers = dict.fromkeys(handler for bus in buses for handler in bus.handlers_for(message))
    return {
        "class": import_path(message),
        "aliases": wire_aliases(message),
        "transports": application.code.routing.transports_for(message),
        "handlers": [_handler(handler) for handler in handlers],
    }


def _handler(handler: Handler) -> dict[str, Any]:
    options = handler.options
    details = {
        "name": handler.name,
        "priority": options.priority,
        "from_transport": options.from_transport,
        "bus": options.bus,
        "queue_on": options.queue_on,
        "middleware": [name_of(middleware) for middleware in options.middleware],
        "retry": handler.retry and handler.retry.explain(),
        "timeout": options.timeout,
    }
    return {key: value for key, value in details.items() if value}


def _print(report: dict[str, Any]) -> None:
    typer.secho("Transports", bold=True)
    for name, transport in report["transports"].items():
        print(f"  {name}  {transport['dsn']}")
        if transport["queues"]:
            parked = transport["failure_transport"] or "its dead-letter queue"
            print(f"    queues   {', '.join(transport['queues'])}")
            print(f"    retry    {transport['retry']}; then parked in {parked}")
    typer.secho("\nBuses", bold=True)
    for name, bus in report["buses"].items():
        print(f"  {name}{'  (default)' if bus['default'] and len(report['buses']) > 1 else ''}")
        print(f"    middleware  {' > '.join(bus['middleware']) or 'none'}")
    typer.secho("\nMessages", bold=True)
    for name, message in report["messages"].items():
        print(f"  {name}" + (f"  ({message['class']})" if message["class"] != name else ""))
        print(f"    route    {', '.join(message['transports']) or 'unrouted: handled inline'}")
        for handler in message["handlers"] or [{"name": "none here"}]:
            details = [
                f"{key}: {', '.join(value) if isinstance(value, list) else value}"
                for key, value in handler.items()
                if key != "name"
            ]
            print(
                f"    handler  {handler['name']}" + (f"  ({'; '.join(details)})" if details else "")
            )
    if report["schedules"]:
        typer.secho("\nSchedules", bold=True)
    for name, schedule in report["schedules"].items():
        print(f"  {name}  {schedule['when']}")
        print(f"    sends    {schedule['message']}")
        print(f"    next     {', '.join(schedule['next_runs'])}")
