"""Building a worker for some of an application's transports."""

from collections.abc import Sequence

from messenger import clock
from messenger.errors import ConfigurationError, RoutingError, suggest
from messenger.handlers.host import Host
from messenger.loops import offload_for_caller
from messenger.operations.control import Control
from messenger.operations.meter import Meter, Sink
from messenger.operations.remote import Follower, Reporter
from messenger.operations.statistics import Statistics
from messenger.wiring.application import Application
from messenger.worker.fates import Source
from messenger.worker.limits import Limits, WorkerOptions
from messenger.worker.processor import Workshop
from messenger.worker.worker import Worker
from messenger.workflows.tally import Tally


def build_worker(
    application: Application,
    transports: Sequence[str],
    options: WorkerOptions,
    *,
    sinks: Sequence[Sink] = (),
    born: float | None = None,
) -> Worker:
    """The `sinks` get its measurements. A `stop-workers` since `born` stops it."""
    born = born or clock.ticks()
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
    worker = Worker(sources, workshop, chores, limits, application.settings.stop_signals)
    _equip(worker, application, list(sinks), born)
    return worker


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


def _equip(worker: Worker, application: Application, sinks: list[Sink], born: float) -> None:
    if (storage := application.storage).is_set:
        follower = Follower(worker, Control(storage, application.links_named), storage, born)
        worker.chores["learn whether to pause or stop"] = follower.look
    if storage.is_set and application.settings.statistics:
        reporter = Reporter(worker, Statistics(storage))
        worker.chores["report statistics"] = reporter.report
        worker.farewells.append(reporter.leave)
        sinks.append(reporter.add)
    if sinks:
        meter = Meter(application.code.catalog, sinks)
        worker.observers.append(meter.observe)
        worker.chores["add up measurements"] = meter.flush
        worker.farewells.insert(0, meter.flush)


def _only_queues(sources: list[Source], wanted: Sequence[str]) -> list[Source]:
    known = {source.queue for source in sources}
    for queue in wanted:
        if queue not in known:
            raise RoutingError(f"There is no queue {queue!r} to consume. {suggest(queue, known)}")
    return [s for queue in dict.fromkeys(wanted) for s in sources if s.queue == queue]
