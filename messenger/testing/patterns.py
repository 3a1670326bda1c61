"""What an assertion looks for: a class, a message or a predicate, and where and when it went."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from math import isclose
from typing import Any, TypedDict

from messenger.errors import suggest
from messenger.link import Link
from messenger.message import is_message_class
from messenger.steps import Batch, Chain, Step
from messenger.testing.journal import Entry
from messenger.units import to_seconds

# `at=` became a delay a moment before the message was sent.
_CLOSE_ENOUGH = timedelta(seconds=1)
_MOST_LISTED = 20
_LONGEST_LINE = 400


class Where(TypedDict, total=False):
    transport: str | None
    """None: it had no route, and ran inline."""
    queue: str
    routing_key: str | None
    delay: float | timedelta
    at: datetime


def check_where(where: Where, transports: Mapping[str, Link | None]) -> None:
    """A misspelt name would make every `assert_not_dispatched` pass."""
    if unknown := where.keys() - Where.__annotations__.keys():
        raise TypeError(
            f"There is no {min(unknown)}=. {suggest(min(unknown), Where.__annotations__)}"
        )
    if (name := where.get("transport")) is not None and name not in transports:
        raise ValueError(f"There is no transport {name!r}. {suggest(name, transports)}")
    queues = [queue for link in transports.values() if link for queue in link.queues]
    if "queue" in where and (queue := where["queue"]) not in queues:
        raise ValueError(f"There is no queue {queue!r}. {suggest(queue, queues)}")


def went(entry: Entry, where: Where) -> bool:
    if entry.is_for_a_listener and not (where.get("transport") or "queue" in where):
        return False  # The event itself has an entry, and was dispatched once.
    return (
        where.get("transport", entry.transport) == entry.transport
        and where.get("routing_key", entry.routing_key) == entry.routing_key
        and ("queue" not in where or where["queue"] in entry.queues)
        and ("delay" not in where or isclose(to_seconds(where["delay"]), entry.delay))
        and (
            "at" not in where
            or (entry.due is not None and abs(entry.due - where["at"]) < _CLOSE_ENOUGH)
        )
    )


def matcher(pattern: Any) -> Callable[[Any], bool]:
    """In a chain or a batch, a list is a chain, as it is for `dispatch`."""
    if isinstance(pattern, type):
        return lambda found: isinstance(found, pattern)
    if isinstance(pattern, list | tuple):
        return matcher(Chain(pattern))
    if isinstance(pattern, Chain):
        steps, rest = _each(pattern.steps), _parts(pattern, "catch")
        return lambda found: isinstance(found, Chain) and steps(found.steps) and rest(found)
    if isinstance(pattern, Batch):
        members, rest = _each(pattern.members), _parts(pattern, "then", "catch", "finally_")
        return lambda found: (
            isinstance(found, Batch)
            and pattern.name in ("", found.name)
            and members(found.members)
            and rest(found)
        )
    if is_message_class(type(pattern)):
        return lambda found: bool(found == pattern)
    if callable(pattern):
        return lambda found: bool(pattern(found))
    hint = ", with no Step around it" if isinstance(pattern, Step) else ""
    raise TypeError(f"Give a message class, a message or a predicate{hint}, not {pattern!r}.")


def _each(patterns: Any) -> Callable[[Any], bool]:
    if patterns is ...:
        return lambda _: True
    tests = [matcher(pattern) for pattern in patterns]
    return lambda found: (
        len(found) == len(tests) and all(test(f) for test, f in zip(tests, found, strict=True))
    )


def _parts(pattern: object, *names: str) -> Callable[[object], bool]:
    tests = {n: matcher(part) for n in names if (part := getattr(pattern, n)) is not None}
    return lambda found: all(
        (part := getattr(found, name)) is not None and test(part) for name, test in tests.items()
    )


def show(value: object) -> str:
    """A pattern, or a chain or a batch that was found."""
    if isinstance(value, Chain | Batch):
        main, *others = vars(value).items()
        options = "".join(f", {name}={show(part)}" for name, part in others if part)
        return f"{type(value).__name__}({show(main[1])}{options})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    return "..." if value is ... else getattr(value, "__name__", None) or repr(value)


def listing(lines: Iterable[object]) -> str:
    texts: Sequence[str] = [str(line) for line in lines]
    shown = [t if len(t) <= _LONGEST_LINE else f"{t[:300]} ... {t[-95:]}" for t in texts]
    if (more := len(shown) - _MOST_LISTED) > 0:
        shown[_MOST_LISTED:] = [f"and {more:,} more"]
    return "".join(f"\n  {line}" for line in shown)
