"""Pausing, resuming and stopping workers from anywhere, through the store. Every call blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from messenger.link import Link
from messenger.shared.storage import Storage
from messenger.store import Change

_KEY = "control:v1"


@dataclass(frozen=True)
class Orders:
    """All that workers have been told. It is one key, so that a look costs one read."""

    paused: frozenset[str] = frozenset()
    stop_at: float | None = None
    """Workers that started before this, by the store's clock, are to stop."""


_FORMAT = TypeAdapter(Orders)


class Control:
    def __init__(
        self, storage: Storage, links_named: Callable[[Sequence[str]], list[Link]]
    ) -> None:
        self._storage = storage
        self._links_named = links_named

    def orders(self) -> Orders:
        return _decode(*self._storage.require("Controlling workers").get([_KEY]))

    def paused(self) -> list[str]:
        return sorted(self.orders().paused) if self._storage.is_set else []

    def pause(self, *transports: str) -> list[str]:
        """Gives those that it paused: with none named, all."""
        names = [link.name for link in self._links_named(transports)]
        self._amend("Pausing", lambda old: replace(old, paused=old.paused.union(names)))
        return names

    def resume(self, *transports: str) -> list[str]:
        """Gives those that had been paused."""
        names = {link.name for link in self._links_named(transports)}

        def lift(old: Orders) -> Orders:
            return replace(old, paused=old.paused - names if transports else frozenset())

        before = self._amend("Resuming", lift).paused
        return sorted(before & names if transports else before)

    def stop_workers(self) -> None:
        self._amend("Stopping workers", lambda old: replace(old, stop_at=self._storage.store.now()))

    def _amend(self, feature: str, amended: Callable[[Orders], Orders]) -> Orders:
        """Gives the orders as they were."""
        store = self._storage.require(feature)

        def attempt() -> tuple[list[Change], Orders]:
            [held] = store.get([_KEY])
            old = _decode(held)
            return [Change(_KEY, held, _FORMAT.dump_json(amended(old)))], old

        return self._storage.transact(_KEY, attempt)


def _decode(held: bytes | None) -> Orders:
    return Orders() if held is None else _FORMAT.validate_json(held)
