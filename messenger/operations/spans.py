"""OpenTelemetry spans, by its conventions for messaging. The context travels as plain headers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from messenger.dispatcher import Dispatcher, Workflows
from messenger.dsn import Dsn
from messenger.envelope import Envelope
from messenger.errors import MessengerError, describe
from messenger.handlers.host import Host
from messenger.handlers.signals import Discard, Release
from messenger.link import Link
from messenger.message import import_path, wire_name
from messenger.pipeline import CallNext
from messenger.sender import Sender
from messenger.stamps import HeadersStamp, HoldStamp, QueueStamp, ReceivedStamp
from messenger.steps import Batch, Chain

_SYSTEMS = {
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
    "rediss": "redis",
    "postgres": "postgresql",
    "sqs": "aws_sqs",
}

_tracer = trace.get_tracer("messenger")


class Tracing:
    """A bus's outermost middleware. What runs inline stays part of its caller's span."""

    def __init__(self, sender: Sender, dsns: Mapping[str, Dsn]) -> None:
        self._sender = sender
        self._servers = {name: _server_attributes(dsn) for name, dsn in dsns.items()}

    async def __call__(self, envelope: Envelope[Any], call_next: CallNext) -> Envelope[Any]:
        if received := envelope.last(ReceivedStamp):
            if received.queue:
                return await self._process(envelope, received, call_next)
        elif link := self._first_link(envelope):
            return await self._send(envelope, link, call_next)
        return await call_next(envelope)

    def _first_link(self, envelope: Envelope[Any]) -> Link | None:
        try:
            return next(iter(self._sender.route(envelope).links), None)
        except MessengerError:  # A middleware may yet route it; if none does, the stack says so.
            return None

    async def _send(
        self, envelope: Envelope[Any], link: Link, call_next: CallNext
    ) -> Envelope[Any]:
        chosen = envelope.last(QueueStamp)
        destination = chosen.name if chosen else next(iter(link.queues), link.name)
        # A chain's step, or a message in the outbox, is only made now and is sent later.
        operation = "create" if envelope.last(HoldStamp) else "send"
        given = _context_of(envelope)
        span = self._start(operation, envelope, link.name, destination, given, parent=None)
        with _ending(span), _current(span):
            headers: dict[str, Any] = {}
            if not _links_to(given):  # The caller's own context is left as it is.
                propagate.inject(headers)
            if headers:
                envelope = envelope.with_stamps(HeadersStamp(headers=headers))
            return await call_next(envelope)

    async def _process(
        self, envelope: Envelope[Any], received: ReceivedStamp, call_next: CallNext
    ) -> Envelope[Any]:
        sent = _context_of(envelope)
        span = self._start("process", envelope, received.transport, received.queue, sent, sent)
        span.set_attribute("messenger.attempt", envelope.attempt)
        # Never detached: the task is this message's own, and it has yet to send the follow-ons.
        context.attach(trace.set_span_in_context(span, sent))
        with _ending(span):
            return await call_next(envelope)

    def _start(
        self,
        operation: str,
        envelope: Envelope[Any],
        transport: str,
        destination: str,
        creation: context.Context,
        parent: context.Context | None,
    ) -> Span:
        attributes = {
            **self._servers[transport],
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": destination,
            "messaging.message.id": envelope.id,
            "messaging.message.conversation_id": envelope.correlation_id,
            "messenger.message.type": wire_name(type(envelope.message)),
        }
        kind = SpanKind.CONSUMER if operation == "process" else SpanKind.PRODUCER
        name = f"{operation} {destination}"
        return _tracer.start_span(name, parent, kind, attributes, _links_to(creation))


class TracedWorkflows:
    """Gives a chain or a batch one span, so that its parts share a trace even with no caller's."""

    def __init__(self, workflows: Workflows) -> None:
        self._workflows = workflows
        self.uniques = workflows.uniques
        self.launch: Callable[..., Any] = workflows.launch

    async def start(self, envelope: Envelope[Any], bus: Dispatcher, host: Host) -> Envelope[Any]:
        if not isinstance(envelope.message, Chain | Batch):
            return await self._workflows.start(envelope, bus, host)
        kind = "chain" if isinstance(envelope.message, Chain) else "batch"
        span = _tracer.start_span(
            f"dispatch {kind}", attributes={f"messenger.{kind}.id": envelope.id}
        )
        with _ending(span), _current(span):
            return await self._workflows.start(envelope, bus, host)


def _current(span: Span) -> AbstractContextManager[Span]:
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


@contextmanager
def _ending(span: Span) -> Iterator[None]:
    try:
        yield
    except Release, Discard:
        raise
    except Exception as error:
        span.set_attribute("error.type", import_path(type(error)).removeprefix("builtins."))
        span.set_status(StatusCode.ERROR, describe(error))
        span.record_exception(error)
        raise
    finally:
        span.end()


def _context_of(envelope: Envelope[Any]) -> context.Context:
    stamps = envelope.all(HeadersStamp)
    headers = {name: str(value) for stamp in stamps for name, value in stamp.headers.items()}
    return propagate.extract(headers, context.Context())


def _links_to(creation: context.Context) -> list[trace.Link]:
    span = trace.get_current_span(creation).get_span_context()
    return [trace.Link(span)] if span.is_valid else []


def _server_attributes(dsn: Dsn) -> dict[str, Any]:
    system = _SYSTEMS.get(dsn.scheme, dsn.scheme)
    attributes = {"messaging.system": system, "server.address": dsn.host, "server.port": dsn.port}
    return {name: value for name, value in attributes.items() if value}
