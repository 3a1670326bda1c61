"""Batches in the store. Every call blocks, and each change is one atomic commit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pydantic import ValidationError

from messenger import plans
from messenger.errors import BatchError, StoreError
from messenger.plans import Plan, Sequel
from messenger.stamps import Failure
from messenger.storage import Storage
from messenger.store import Change
from messenger.workflows.record import PAGE, SEAL, Feed, Mark, Record, Sheet

MOST_MEMBERS = 10_000_000

_LISTED, _WATCHED = "{batches}/listed/", "{batches}/watched/"
_MOST_WATCHED = 10_000
_KEYS_A_READ = 500

Count = tuple[int, Mark, Failure | None]


@dataclass
class Aftermath:
    callbacks: dict[str, Plan] = field(default_factory=dict)
    sequel: Sequel = field(default_factory=Sequel)


class _NeedsPage(Exception):
    pass


class _Pages(dict[int, bytearray]):
    def __missing__(self, number: int) -> bytearray:
        raise _NeedsPage


class Ledger:
    def __init__(self, storage: Storage, keep: float) -> None:
        self.storage = storage
        self._keep = keep

    def find(self, id: str) -> Record | None:
        return _parsed(self.storage.store.get([_key(id)])[0])

    def newest(self, limit: int) -> list[Record]:
        keys = [_key(id.decode()) for id in self.storage.store.scan(_LISTED, limit).values()]
        return list(filter(None, map(_parsed, self._read(keys))))

    def mark_of(self, id: str, member: int) -> int:
        [page] = self.storage.store.get([_page_key(id, member // PAGE)])
        return page[member % PAGE] if page and member % PAGE < len(page) else Mark.PENDING

    def aftermath(self, id: str) -> Aftermath:
        [held] = self.storage.store.get([_aftermath_key(id)])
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

    def reserve(
        self,
        id: str,
        feed: str,
        count: int,
        patience: float,
        *,
        by_member: int | None,
        is_new: bool,
    ) -> Feed | None:
        """Places for more members, once all before them are sent. None if they are not wanted."""

        def edit(sheet: Sheet) -> None:
            record = sheet.record
            if by_member is not None and (
                feed in record.feeds or sheet.mark_of(by_member) == Mark.SUCCEEDED
            ):
                return  # Its handler has run before.
            if record.finished_at:
                raise BatchError(f"The batch {id} has finished, so nothing can be added to it.")
            if not is_new and feed not in record.feeds:
                raise BatchError(f"The batch {id} was cancelled, as its producer seemed dead.")
            if record.total + count > MOST_MEMBERS:
                raise BatchError(f"A batch has at most {MOST_MEMBERS:,} members.")
            start = record.total
            record.total += 0 if record.cancelled_at else count
            record.feeds[feed] = Feed(
                start=start, end=record.total, deadline=sheet.now + patience, by_member=by_member
            )

        sheet = self._require(id, self.update(id, edit, () if by_member is None else [by_member]))
        found = sheet.record.feeds.get(feed)
        return found if found and found.deadline else None

    def extend(self, id: str, feed: str, patience: float) -> None:
        def edit(sheet: Sheet) -> None:
            if (found := sheet.record.feeds.get(feed)) and found.deadline:
                found.deadline = sheet.now + patience

        self.update(id, edit)

    def close(self, id: str, feed: str) -> Sheet | None:
        def edit(sheet: Sheet) -> None:
            if found := sheet.record.feeds.get(feed):
                found.deadline = None
                if found.by_member is None:
                    del sheet.record.feeds[feed]

        return self.update(id, edit)

    def abandon(self, id: str, feed: str, reason: str) -> Sheet | None:
        return self.update(id, lambda sheet: sheet.abandon(feed, reason))

    def count(self, id: str, counts: Sequence[Count]) -> Sheet | None:
        def edit(sheet: Sheet) -> None:
            for count in counts:
                sheet.count(*count)

        return self.update(id, edit, (member for member, _, _ in counts))

    def cancel(self, id: str, *, force: bool) -> Sheet:
        return self._require(id, self.update(id, partial(Sheet.cancel, force=force)))

    def hold_claim(self, id: str, names: Sequence[str], seconds: float) -> None:
        def edit(sheet: Sheet) -> None:
            owed = sheet.record.owed
            owed.update((name, sheet.now + seconds) for name in names if name in owed)

        self.update(id, edit)

    def acquit(self, id: str, names: Sequence[str]) -> None:
        def edit(sheet: Sheet) -> None:
            for name in names:
                sheet.record.owed.pop(name, None)

        self.update(id, edit)

    def overdue(self) -> list[Sheet]:
        """Take over from the processes that died sending members or callbacks."""

        def edit(sheet: Sheet) -> None:
            record = sheet.record
            for name, feed in list(record.feeds.items()):
                if feed.deadline and feed.deadline < sheet.now:
                    sheet.abandon(name, "Its producer stopped before it had sent every member.")
            if record.owed and max(record.owed.values()) < sheet.now:
                sheet.due += record.owed

        watched = self.storage.store.scan(_WATCHED, _MOST_WATCHED)
        sheets = [self.update(key.removeprefix(_WATCHED), edit) for key in watched]
        return [sheet for sheet in sheets if sheet and sheet.due]

    def update(
        self, id: str, edit: Callable[[Sheet], None], members: Iterable[int] = ()
    ) -> Sheet | None:
        """None if there is no such batch. `members` says which pages the edit will likely need."""
        numbers = sorted({member // PAGE for member in members})

        def attempt() -> tuple[list[Change], Sheet | None]:
            while True:
                held, *pages = self.storage.store.get(
                    [_key(id), *(_page_key(id, number) for number in numbers)]
                )
                if held is None:
                    return [], None
                try:
                    return self._edited(held, dict(zip(numbers, pages, strict=True)), edit)
                except _NeedsPage:
                    numbers[:] = _pages_of(Record.model_validate_json(held))

        return self.storage.transact(_key(id), attempt)

    def _edited(
        self, held: bytes, pages: dict[int, bytes | None], edit: Callable[[Sheet], None]
    ) -> tuple[list[Change], Sheet]:
        record = _parsed(held)
        assert record is not None
        was_watched = record.needs_watching
        editable = _Pages({number: bytearray(page or b"") for number, page in pages.items()})
        sheet = Sheet(record, editable, self.storage.now())
        edit(sheet)
        sheet.settle(self.storage.lease)
        if (data := _dumped(record)) == held:
            return [], sheet
        is_sealed = SEAL in record.fired and SEAL not in record.owed
        ttl = self._keep if is_sealed else None
        changes = [Change(_key(record.id), held, data, None if record.owed else ttl)]
        if record.needs_watching != was_watched:
            before, after = (b"1", None) if was_watched else (None, b"1")
            changes.append(Change(_WATCHED + record.id, before, after))
        if is_sealed and was_watched and not record.owed:
            return changes + self._expiring(record), sheet
        for number, page in editable.items():
            if page != (pages[number] or b""):
                changes.append(
                    Change(_page_key(record.id, number), pages[number], bytes(page), ttl)
                )
        return changes, sheet

    def _expiring(self, record: Record) -> list[Change]:
        keys = [_aftermath_key(record.id), _listed_key(record)]
        keys += (_page_key(record.id, number) for number in _pages_of(record))
        held = zip(keys, self._read(keys), strict=True)
        return [Change(key, value, value, self._keep) for key, value in held if value]

    def _read(self, keys: list[str]) -> list[bytes | None]:
        starts = range(0, len(keys), _KEYS_A_READ)
        return [v for i in starts for v in self.storage.store.get(keys[i : i + _KEYS_A_READ])]

    def _require(self, id: str, sheet: Sheet | None) -> Sheet:
        if sheet is None:
            raise BatchError(f"There is no batch {id}. It may have been pruned.")
        return sheet


def _key(id: str) -> str:
    return f"{{batches}}:record:{id}"


def _page_key(id: str, number: int) -> str:
    return f"{{batches}}:page:{number}:{id}"


def _aftermath_key(id: str) -> str:
    return f"{{batches}}:aftermath:{id}"


def _listed_key(record: Record) -> str:
    return f"{_LISTED}{int(record.created_at * 1000):012x}{record.id}"


def _pages_of(record: Record) -> range:
    return range(record.total // PAGE + 1)


def _dumped(record: Record) -> bytes:
    return record.model_dump_json(exclude_defaults=True).encode()


def _parsed(held: bytes | None) -> Record | None:
    try:
        return None if held is None else Record.model_validate_json(held)
    except ValidationError:
        raise StoreError("A newer version of Messenger wrote this batch. Upgrade.") from None
