"""`bus.fake()`: a bus with its servers replaced, and all that a test can ask of it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from math import inf
from types import EllipsisType
from typing import Any, Self, Unpack, overload

from messenger import clock
from messenger.envelope import Envelope
from messenger.loops import run_blocking
from messenger.mail import Mailer
from messenger.steps import Batch, Chain
from messenger.testing.commits import Commits
from messenger.testing.drain import Drain, MessagesParked, pass_time
from messenger.testing.journal import Entry, Journal, Watcher
from messenger.testing.patterns import Where, check_where, listing, matcher, show, went
from messenger.testing.stand_ins import StandIn, memory_store
from messenger.units import to_seconds
from messenger.wiring.application import Application
from messenger.worker.limits import Summary

# Both pytest and unittest then point at the test's own line.
__tracebackhide__ = __unittest = True

type Test[M] = Callable[[M], object]

_MOST_DELIVERIES = 10_000

active: list[Fake] = []
"""Those that are not yet restored, oldest first."""


class Fake:
    """In force from `bus.fake()` until `restore`, for all the buses of the same settings.

    Where a method takes `what`, that is a message class, a message that must be equal, or a
    predicate. `test` is a predicate on those that are `what`.
    """

    def __init__(self, application: Application, mute: Iterable[type] = ()) -> None:
        code, self._application = application.code, application
        self._journal = journal = Journal(code.catalog, application.transports, tuple(mute))
        self._stand_ins = {
            name: StandIn(link.transport, application.configs[name], journal.note_sent)
            for name, link in application.links.items()
        }
        self._commits = Commits(application)
        self._skipped_before = clock.skipped()
        with ExitStack() as undo:
            for name, link in application.links.items():
                undo.enter_context(link.replaced_by(self._stand_ins[name]))
            if application.storage.is_set:  # Or else it refuses, as it would in production.
                undo.enter_context(application.storage.replaced_by(memory_store()))
            if outbox := application.outbox:
                undo.callback(setattr, outbox, "diversion", outbox.diversion)
                outbox.diversion = self._commits.hold
            for handler in code.handlers:
                if isinstance(mailer := handler.owner, Mailer):
                    undo.callback(setattr, mailer, "is_muted", mailer.is_muted)
                    mailer.is_muted = True
            for bus in set(code.dispatchers.values()):
                undo.callback(bus.follow, policy := bus.policy)
                own = [each for each in policy.middleware if not isinstance(each, Watcher)]
                bus.follow(replace(policy, middleware=[*own, Watcher(journal, bus.sender)]))
            undo.callback(setattr, code.engine, "watcher", code.engine.watcher)
            code.engine.watcher = journal.note_launched
            undo.callback(self._retire)
            self._undo = undo.pop_all()
        active.append(self)

    def restore(self) -> None:
        """Bring back the real transports, store and clock. What was recorded can still be read."""
        if self not in active:
            return
        for later in active[: active.index(self) : -1]:
            if later._application is self._application:
                later.restore()
        with self._undo:
            self._catch_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def clear(self) -> None:
        """Forget what was dispatched so far. What is queued stays queued."""
        self._catch_up().clear()

    @overload
    def dispatched(self, /, **where: Unpack[Where]) -> list[object]: ...
    @overload
    def dispatched[M](
        self, what: type[M], test: Test[M] | None = None, /, **where: Unpack[Where]
    ) -> list[M]: ...
    def dispatched(
        self, what: Any = object, test: Test[Any] | None = None, /, **where: Unpack[Where]
    ) -> list[Any]:
        """In order. One that was sent is read back from its bytes, as a worker would read it."""
        return [envelope.message for envelope in self.envelopes(what, test, **where)]

    def envelopes[M](
        self, what: type[M], test: Test[M] | None = None, /, **where: Unpack[Where]
    ) -> list[Envelope[M]]:
        """The same, with their ids and the stamps that travel with them."""
        check_where(where, self._application.transports)
        if what in (Chain, Batch) or isinstance(what, Chain | Batch | list | tuple):
            raise TypeError("That is not one message. Use assert_chained or assert_batched.")
        is_it = matcher(what)
        found = {
            entry.dispatch: entry.envelope
            for entry in self._catch_up().entries()
            if is_it(message := entry.envelope.message)
            and (test is None or test(message))
            and went(entry, where)
        }
        return list(found.values())

    @property
    def chains(self) -> dict[str, Chain]:
        """By id, with their messages read back."""
        return self._catch_up().chains()

    @property
    def batches(self) -> dict[str, Batch]:
        return self._catch_up().batches()

    @overload
    def assert_dispatched[M](
        self,
        what: type[M],
        test: Test[M] | None = None,
        /,
        *,
        times: int | None = None,
        **where: Unpack[Where],
    ) -> M: ...
    @overload
    def assert_dispatched(
        self, what: Test[object], /, *, times: int | None = None, **where: Unpack[Where]
    ) -> object: ...
    @overload
    def assert_dispatched[M](
        self, what: M, /, *, times: int | None = None, **where: Unpack[Where]
    ) -> M: ...
    def assert_dispatched(
        self,
        what: Any,
        test: Test[Any] | None = None,
        /,
        *,
        times: int | None = None,
        **where: Unpack[Where],
    ) -> Any:
        """At least once, or exactly so many `times`. Gives the first that matches."""
        if times is not None and times < 1:
            raise ValueError("times= is at least 1. For none, use assert_not_dispatched.")
        found = self.dispatched(what, test, **where)
        if not found or times not in (None, len(found)):
            expected = f"Expected {_wanted(what, test, where)} to be dispatched"
            counted = f" {_times(times)}, but it was {_times(len(found))}" if times else ""
            raise self._failure(f"{expected}{counted}.", what)
        return found[0]

    @overload
    def assert_not_dispatched[M](
        self, what: type[M], test: Test[M] | None = None, /, **where: Unpack[Where]
    ) -> None: ...
    @overload
    def assert_not_dispatched(self, what: Test[object], /, **where: Unpack[Where]) -> None: ...
    @overload
    def assert_not_dispatched(self, what: object, /, **where: Unpack[Where]) -> None: ...
    def assert_not_dispatched(
        self, what: Any, test: Test[Any] | None = None, /, **where: Unpack[Where]
    ) -> None:
        if found := self.dispatched(what, test, **where):
            expected = f"Expected {_wanted(what, test, where)} not to be dispatched"
            raise self._failure(f"{expected}, but it was {_times(len(found))}.", what)

    def assert_nothing_dispatched(self) -> None:
        if self._catch_up().entries() or self.chains or self.batches:
            raise self._failure("Expected nothing to be dispatched.")

    def assert_chained(
        self, steps: Iterable[object] | EllipsisType = ..., *, catch: object = None
    ) -> str:
        """A chain of just these steps, in this order, each given as a `what`. Gives its id."""
        return self._first(Chain(_listed(steps), catch=catch), self.chains.items())

    def assert_batched(
        self,
        members: Iterable[object] | EllipsisType = ...,
        *,
        name: str = "",
        then: object = None,
        catch: object = None,
        finally_: object = None,
    ) -> str:
        """The same for a batch. What is left out may be anything. Gives the id for `find_batch`."""
        wanted = Batch(_listed(members), name=name, then=then, catch=catch, finally_=finally_)
        return self._first(wanted, self.batches.items())

    def assert_nothing_chained(self) -> None:
        if self.chains:
            raise self._failure("Expected no chain to be dispatched.")

    def assert_nothing_batched(self) -> None:
        if self.batches:
            raise self._failure("Expected no batch to be dispatched.")

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock of delays, locks, limits and the cache forward. It runs nothing."""
        self._require_active()
        self._catch_up()
        pass_time(self._application.storage, to_seconds(seconds))

    def drain(
        self,
        *transports: str,
        within: float | timedelta | None = None,
        allow_failures: bool = False,
        limit: int = _MOST_DELIVERIES,
    ) -> Summary:
        """Handle all that is queued, and all that follows from it, with no waiting.

        transports: in order of priority. Default: all but the failure transports.
        within: let just this much time pass, and leave what is due later. 0: only what is due.
        allow_failures: do not raise `MessagesParked` for the messages that fail for good.
        limit: fail after this many deliveries, in case there is no end to them.
        """
        return run_blocking(
            self.adrain(*transports, within=within, allow_failures=allow_failures, limit=limit)
        )

    async def adrain(
        self,
        *transports: str,
        within: float | timedelta | None = None,
        allow_failures: bool = False,
        limit: int = _MOST_DELIVERIES,
    ) -> Summary:
        """With `async def` handlers on the test's own loop."""
        self._require_active()
        seconds = inf if within is None else to_seconds(within)
        drain = Drain(self._application, self._stand_ins, self._commits, transports, seconds, limit)
        summary = await drain.run()
        if drain.parked and not allow_failures:
            raise MessagesParked(drain.parked)
        return summary

    def _retire(self) -> None:
        if self is active[-1]:
            clock.skip(self._skipped_before - clock.skipped())
        else:  # Another bus's fake is still using the clock.
            active[active.index(self) + 1]._skipped_before = self._skipped_before
        active.remove(self)

    @property
    def _is_in_force(self) -> bool:
        return [fake for fake in active if fake._application is self._application][-1:] == [self]

    def _catch_up(self) -> Journal:
        """Do what a relay would have done by now."""
        if self._is_in_force:
            run_blocking(self._commits.relay())
        return self._journal

    def _require_active(self) -> None:
        """Or it would consume from the real broker."""
        if not self._is_in_force:
            raise RuntimeError("This fake has been restored, or a later one has taken its place.")

    def _first(self, wanted: Chain | Batch, found: Iterable[tuple[str, object]]) -> str:
        is_it = matcher(wanted)
        for id, workflow in found:
            if is_it(workflow):
                return id
        raise self._failure(f"Expected {show(wanted)} to be dispatched.")

    def _failure(self, expected: str, what: object = None) -> AssertionError:
        """Those of the wanted class come first, in case the list is cut short."""
        kind = what if isinstance(what, type) else type(what)
        entries: Sequence[Entry] = sorted(
            self._catch_up().entries(),
            key=lambda entry: not isinstance(entry.envelope.message, kind),
        )
        workflows = [show(each) for each in (*self.chains.values(), *self.batches.values())]
        lines = [*workflows, *entries] if what is None else [*entries, *workflows]
        instead = f"Dispatched:{listing(lines)}" if lines else "Nothing was dispatched."
        return AssertionError(f"{expected}\n{instead}")


def _listed(parts: Iterable[object] | EllipsisType) -> Any:
    return parts if isinstance(parts, EllipsisType) else list(parts)


def _wanted(what: object, test: object, where: Where) -> str:
    facts = [f"{name}={value!r}" for name, value in where.items()]
    facts += [f"passing {show(test)}"] if test else []
    return f"{show(what)} [{', '.join(facts)}]" if facts else show(what)


def _times(count: int) -> str:
    return {0: "not", 1: "once", 2: "twice"}.get(count, f"{count:,} times")
