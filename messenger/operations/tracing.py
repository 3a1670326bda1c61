"""Whether a bus is traced. One that is not has no middleware for it, and imports nothing."""

import sys
from collections.abc import Mapping

from messenger.dispatcher import Workflows
from messenger.dsn import Dsn
from messenger.errors import ConfigurationError
from messenger.pipeline import Middleware
from messenger.sender import Sender


def traced(
    setting: bool | None, sender: Sender, dsns: Mapping[str, Dsn], workflows: Workflows
) -> tuple[list[Middleware], Workflows]:
    """The middleware to put first, and what is to start the bus's chains and batches."""
    if not (_has_provider() if setting is None else setting):
        return [], workflows
    try:
        from messenger.operations.spans import TracedWorkflows, Tracing
    except ImportError:
        raise ConfigurationError(
            "this needs opentelemetry-api. Install messenger-py with its `otel` extra"
        ) from None
    return [Tracing(sender, dsns)], TracedWorkflows(workflows)


def _has_provider() -> bool:
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return False
    stand_ins = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), stand_ins)
