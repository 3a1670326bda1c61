"""Building a worker for some of an application's transports."""

from collections.abc import Sequence

from messenger.application import Application
from messenger.errors import ConfigurationError, RoutingError, suggest
from messenger.handlers.host import Host
from messenger.loops import offload_for_caller
from messenger.worker.fates import Source
from messenger.worker.limits import Limits, WorkerOptions
from messenger.worker.processor import Workshop
from messenger.worker.worker import Worker
from messenger.workflows.tally import Tally


def build_worker(
    application: Application, transports: Sequence[str], options: WorkerOptions
) -> Worker:
    limits, code = Limits(options), application.code
    sources = sources_of(application, transports)
    if wanted := options.get("queues"):
        sources = _only_queues(sources, [wanted] if isinstance(wanted, str) else wanted)
    if not sources:
        raise RoutingError("There is no queue to consume. Add a transport that has one.")
    if not code.handlers:
        with application.origin.at("handlers"):
            raise ConfigurationError(
                "no handler was found, so a worker would park every message. List the "
                "modules that hold your @handler functions here"
            )
    workshop = workshop_of(application)
    chores = application.chores(Host(offload_for_caller, (sources[0].link, sources[0].queue)))
    return Worker(sources, workshop, chores, limits, application.settings.stop_signals)


def sources_of(application: Application, transports: Sequence[str]) -> list[Source]:
    return [
        Source(
            link,
            queue,
            application.code.retry_strategies[link.name],
            application.failure_links[link.name],
            holds_failures=link.name in application.failure_transports,
            timeout=application.settings.transports[link.name].timeout,
            rate_limit=application.rate_limiters[link.name],
        )
        for link in application.links_named(transports, with_failures=False)
        for queue in link.queues
    ]


def workshop_of(application: Application) -> Workshop:
    code, tally = application.code, Tally(application.ledger, application.batches)
    return Workshop(code.catalog, code.dispatchers, code.engine, tally)


def _only_queues(sources: list[Source], wanted: Sequence[str]) -> list[Source]:
    known = {source.queue for source in sources}
    for queue in wanted:
        if queue not in known:
            raise RoutingError(f"There is no queue {queue!r} to consume. {suggest(queue, known)}")
    return [s for queue in dict.fromkeys(wanted) for s in sources if s.queue == queue]
