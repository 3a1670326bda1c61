"""Batches in the store. Every call blocks, and each change is one atomic commit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pydantic import ValidationError

from messenger import plans
from messenger.errors import BatchError, StoreError
from messenger.plans import Plan, Sequel
from messenger.shared.storage import Storage
from messenger.stamps import Failure
from messenger.store import Change, Store
from messenger.workflows.record import PAGE, Feed, Mark, Record, Sheet, packed, unpacked

MOST_MEMBERS = 10_000_000

_LISTED, _WATCHED = "{batches}/listed/", "{batches}/watched/"
_MOST_WATCHED = 10_000
_KEYS_A_READ = 500
_SHORTEST_TTL = 0.001
_SHORTEST_MEMORY_OF_AN_ADDITION = 86400.0

Count = tuple[int, Mark, Failure | None]
Edit = Callable[[Sheet], None]


@dataclass
class Aftermath:
    callbacks: dict[str, Plan] = field(default_factory=dict)
    sequel: Sequel = field(default_factory=Sequel)


class Ledger:
    def __init__(self, storage: Storage, keep: float) -> None:
        self.storage = storage
        self._keep = keep

    def find(self, id: str) -> Record | None:
        return _parsed(self._get(_key(id)))

    def newest(self, limit: int) -> list[Record]:
        keys = [_key(id.decode()) for id in self.storage.store.scan(_LISTED, limit).values()]
        return list(filter(None, map(_parsed, _Held(self.storage.store).load(keys))))

    def mark_of(self, id: str, member: int) -> int:
        return unpacked(self._get(_page_key(id, member // PAGE)) or b"")[member % PAGE]

    def aftermath(self, id: str) -> Aftermath:
        held = self._get(_aftermath_key(id))
        return plans.load(Aftermath, held) if held else Aftermath()

    def create(self, record: Record, aftermath: Aftermath) -> bool:
        """False if there is a batch with its id. It starts with a feed, and so is watched."""
        return self.storage.store.commit(
            [
                Change(_key(record.id), None, _dumped(record)),
                Change(_aftermath_key(record.id), None, plans.dump(Aftermath, aftermath)),
                Change(_listed_key(record), None, record.id.encode()),
                Change(_WATCHED + record.id, None, b"1"),
            ]
        )

    def open_feed(
        self, id: str, name: str, count: int, patience: float, by_member: int | None
    ) -> Feed | None:
        """Places for an addition: the same again if it broke off, and None if it was completed."""

        def edit(sheet: Sheet) -> None:
            if name in sheet.record.feeds or self._get(_added_key(id, name)):
                return
            if by_member is None or sheet.mark_of(by_member) != Mark.SUCCEEDED:
                _reserve(sheet, name, count, patience, by_member)

        return _required(id, self._update(id, edit)).record.feeds.get(name)

    def advance_feed(self, id: str, name: str, count: int, patience: float) -> Feed:
        """Places for its next members, now that all before them are sent."""

        def edit(sheet: Sheet) -> None:
            if (feed := sheet.record.feeds.get(name)) is None:
                raise BatchError(f"The batch {id} was ended before all its members were sent.")
            _reserve(sheet, name, count, patience, feed.by_member)

        return _required(id, self._update(id, edit)).record.feeds[name]

    def renew_feed(self, id: str, name: str, patience: float) -> None:
        def edit(sheet: Sheet) -> None:
            if feed := sheet.record.feeds.get(name):
                feed.deadline = sheet.now + patience

        self._update(id, edit)

    def close_feed(self, id: str, name: str, *, may_come_again: bool) -> Sheet | None:
        def edit(sheet: Sheet) -> None:
            sheet.record.feeds.pop(name, None)

        if may_come_again:  # Under a key of its own, or the record would grow with each.
            seconds = max(self._keep, _SHORTEST_MEMORY_OF_AN_ADDITION)
            self.storage.store.put(_added_key(id, name), b"1", seconds)
        return self._update(id, edit)

    def abandon_feed(self, id: str, name: str, reason: str, all_sent: bool) -> Sheet | None:
        return self._update(id, lambda sheet: sheet.abandon(name, reason, all_sent=all_sent))

    def count(self, id: str, counts: Sequence[Count]) -> Sheet | None:
        def edit(sheet: Sheet) -> None:
            for count in counts:
                sheet.count(*count)

        return self._update(id, edit, {member // PAGE for member, _, _ in counts})

    def cancel(self, id: str, *, force: bool) -> Sheet:
        return _required(id, self._update(id, partial(Sheet.cancel, force=force)))

    def renew_claim(self, id: str, callbacks: Sequence[str]) -> None:
        def edit(sheet: Sheet) -> None:
            sheet.due += filter(sheet.record.owed.__contains__, callbacks)

        self._update(id, edit)

    def acquit(self, id: str, callbacks: Sequence[str]) -> None:
        def edit(sheet: Sheet) -> None:
            for name in callbacks:
                sheet.record.owed.pop(name, None)

        self._update(id, edit)

    def watched(self) -> list[str]:
        """The batches for which some process is sending members or callbacks."""
        keys = self.storage.store.scan(_WATCHED, _MOST_WATCHED)
        return [key.removeprefix(_WATCHED) for key in keys]

    def take_over(self, id: str) -> Sheet | None:
        """From those of its senders that have died."""

        def edit(sheet: Sheet) -> None:
            for name, feed in list(sheet.record.feeds.items()):
                if feed.deadline < sheet.now:
                    sheet.abandon(name, "Its producer stopped before it had sent every member.")
            sheet.due += (name for name, lapses in sheet.record.owed.items() if lapses < sheet.now)

        return self._update(id, edit)

    def _get(self, key: str) -> bytes | None:
        return self.storage.store.get([key])[0]

    def _update(self, id: str, edit: Edit, pages: Iterable[int] = ()) -> Sheet | None:
        """None if there is no such batch. The `pages` are read with the record, others on demand.

        No page changes unless the record does, so a commit proves that they were of one moment.
        """
        keys = [_key(id), *(_page_key(id, number) for number in pages)]

        def attempt() -> tuple[list[Change], Sheet | None]:
            held = _Held(self.storage.store)
            if (record := _parsed(held.load(keys)[0])) is None:
                return [], None
            before = record.needs_watching, record.expires_at
            sheet = Sheet(record, lambda n: held[_page_key(id, n)] or b"", self.storage.now())
            edit(sheet)
            sheet.settle(self.storage.lease, self._keep)
            return _changes(sheet, held, *before), sheet

        return self.storage.transact(_key(id), attempt)


class _Held(dict[str, bytes | None]):
    """What the store held when each key was first asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def load(self, keys: list[str]) -> list[bytes | None]:
        missing = [key for key in keys if key not in self]
        for start in range(0, len(missing), _KEYS_A_READ):
            some = missing[start : start + _KEYS_A_READ]
            self.update(zip(some, self._store.get(some), strict=True))
        return [self[key] for key in keys]

    def __missing__(self, key: str) -> bytes | None:
        return self.load([key])[0]


def _changes(sheet: Sheet, held: _Held, was_watched: bool, expired: float | None) -> list[Change]:
    record, id = sheet.record, sheet.record.id
    values: dict[str, bytes | None] = {_key(id): _dumped(record)}
    if values[_key(id)] == held[_key(id)]:
        return []
    for number, page in sheet.pages.items():
        values[_page_key(id, number)] = packed(page) or None
    if record.expires_at != expired:  # All its keys go together.
        keys = [_aftermath_key(id), _listed_key(record)]
        keys += (_page_key(id, number) for number in range(record.total // PAGE + 1))
        values = dict(zip(keys, held.load(keys), strict=True)) | values
    ttl = record.expires_at and max(record.expires_at - sheet.now, _SHORTEST_TTL)
    changes = [Change(key, held[key], value, ttl) for key, value in values.items() if value]
    if record.needs_watching != was_watched:
        before, after = (b"1", None) if was_watched else (None, b"1")
        changes.append(Change(_WATCHED + id, before, after))
    return changes


def _reserve(sheet: Sheet, name: str, count: int, patience: float, by_member: int | None) -> None:
    record, start = sheet.record, sheet.record.total
    if record.finished_at:
        raise BatchError(f"The batch {record.id} has finished, so nothing can be added to it.")
    if start + count > MOST_MEMBERS:
        raise BatchError(f"A batch has at most {MOST_MEMBERS:,} members.")
    if not record.cancelled_at:
        record.total += count
    elif count:
        sheet.cancel()  # With these left out, no replay may make it a success.
    deadline = sheet.now + patience
    record.feeds[name] = Feed(start=start, end=record.total, deadline=deadline, by_member=by_member)


def _required(id: str, sheet: Sheet | None) -> Sheet:
    if sheet is None:
        raise no_such_batch(id)
    return sheet


def no_such_batch(id: str) -> BatchError:
    return BatchError(f"There is no batch {id}. It may have been pruned.")


def _key(id: str) -> str:
    return f"{{batches}}:record:{id}"


def _page_key(id: str, number: int) -> str:
    return f"{{batches}}:page:{number}:{id}"


def _aftermath_key(id: str) -> str:
    return f"{{batches}}:aftermath:{id}"


def _added_key(id: str, feed: str) -> str:
    return f"{{batches}}:added:{feed}:{id}"


def _listed_key(record: Record) -> str:
    return f"{_LISTED}{int(record.created_at * 1000):012x}{record.id}"


def _dumped(record: Record) -> bytes:
    return record.model_dump_json(exclude_defaults=True).encode()


def _parsed(held: bytes | None) -> Record | None:
    try:
        return None if held is None else Record.model_validate_json(held)
    except ValidationError:
        raise StoreError("A newer version of Messenger wrote this batch. Upgrade.") from None
