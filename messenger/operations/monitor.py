"""`consume --http`: the metrics and the health of one process, or of a supervisor's children."""

import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from messenger.errors import ConfigurationError
from messenger.operations.health import State, Vitals
from messenger.operations.meter import BOUNDS, Histogram, Reading
from messenger.worker.outcome import Kind

_PATIENCE = 10.0
_TEXT = "text/plain; charset=utf-8"


class Monitor:
    """It keeps the totals itself, so that they outlive the worker that counted them."""

    def __init__(self) -> None:
        self.workers: dict[object, Callable[[], Vitals]] = {}
        self._outcomes = defaultdict[tuple[str, str], Counter[str]](Counter)
        self._runs = defaultdict[tuple[str, ...], Histogram](Histogram)
        self._waits = defaultdict[tuple[str, ...], Histogram](Histogram)
        self._counting = threading.Lock()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def add(self, readings: list[Reading]) -> None:
        with self._counting:
            for each in readings:
                self._outcomes[each.transport, each.type][each.outcome] += each.run.count
                self._runs[each.transport, each.type].add(each.run)
                self._waits[(each.transport,)].add(each.wait)

    def follow(self, vitals: Callable[[], Vitals]) -> None:
        self.workers[vitals] = vitals

    def serve(self, host: str, port: int) -> None:
        """On threads of its own, for as long as the process lives."""
        try:
            server = _Server(host, port, self)
        except OSError as error:
            problem = f"--http cannot listen on {host}:{port}: {error.strerror}."
            raise ConfigurationError(problem) from None
        threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()

    def answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, f"{_TEXT}; version=0.0.4", generate_latest(self._registry)
        if path == "/healthz":
            return HTTPStatus.OK, _TEXT, b"alive\n"
        if path == "/readyz":
            states = {vitals.state for vitals in self._vitals()} or {State.STARTING}
            state = min(states, key=list(State).index)
            status = HTTPStatus.OK if state is State.CONSUMING else HTTPStatus.SERVICE_UNAVAILABLE
            return status, _TEXT, f"{state}\n".encode()
        return HTTPStatus.NOT_FOUND, _TEXT, b"Try /metrics, /healthz or /readyz.\n"

    def collect(self) -> list[Metric]:
        with self._counting:
            return [*self._counts(), *self._gauges()]

    def _counts(self) -> Iterator[Metric]:
        labels = ("transport", "type", "outcome")
        counter = CounterMetricFamily("messenger_messages", "Deliveries by outcome.", labels=labels)
        for series, counts in self._outcomes.items():
            for kind in Kind:  # Zeros too, or `rate` would miss the first failure.
                counter.add_metric([*series, kind.value], counts[kind])
        yield counter
        yield _family("messenger_run_seconds", "Time spent handling.", labels[:2], self._runs)
        yield _family("messenger_wait_seconds", "Time from due to start.", labels[:1], self._waits)

    def _gauges(self) -> Iterator[Metric]:
        vitals = self._vitals()
        workers = GaugeMetricFamily("messenger_workers", "Processes by state.", labels=["state"])
        for state in State:
            workers.add_metric([state.value], sum(each.state is state for each in vitals))
        yield workers
        slots, busy = sum(each.slots for each in vitals), sum(each.busy for each in vitals)
        yield GaugeMetricFamily("messenger_slots", "Messages that can run at once.", slots)
        yield GaugeMetricFamily("messenger_busy_slots", "Messages that are running.", busy)

    def _vitals(self) -> list[Vitals]:
        return [vitals() for vitals in list(self.workers.values())]


def _family(
    name: str, help: str, labels: tuple[str, ...], histograms: dict[tuple[str, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(name, help, labels=labels)
    for series, each in histograms.items():
        buckets = [(str(float(bound)), n) for bound, n in zip(BOUNDS, each.up_to, strict=True)]
        family.add_metric(series, [*buckets, ("+Inf", each.count)], each.total)
    return family


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, monitor: Monitor) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.monitor = monitor
        super().__init__((host, port), _Request)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = _PATIENCE

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self.server.monitor.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        """A probe every second is no news."""
