"""What the pages about failed messages show and do."""

import asyncio
from dataclasses import dataclass
from functools import partial

from pydantic_core import from_json, to_json
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from messenger.admin import Stats, add_up
from messenger.dashboard.masking import MOST_BYTES, Masker
from messenger.dashboard.pages import Content, action_in, problems
from messenger.dashboard.readings import Reading, Readings
from messenger.dashboard.wording import counted
from messenger.errors import MessengerError, TransportUnavailable
from messenger.failed import FailedMessage, FailedMessages, Place

_PAGE = 50
_SEARCH_FOR = 0.9
_LONGEST_SEARCH = 200
_MOST_SHOWN = 32_000
# Counting 50,000 rows again would take its time out of the search's.
_COUNTS_FRESH_FOR = 5.0


@dataclass(frozen=True)
class Source:
    """What one list is made of: all the searchable places, or one queue's that are not."""

    key: str
    label: str
    places: list[Place]
    count: int | None
    problems: list[str]


class Failures:
    def __init__(self, failed: FailedMessages, readings: Readings, masker: Masker) -> None:
        self._failed = failed
        self._readings = readings
        self._masker = masker

    async def listing(self, query: QueryParams) -> Content:
        search = query.get("search", "").strip()
        if len(search) > _LONGEST_SEARCH:
            raise HTTPException(400, f"Search for at most {_LONGEST_SEARCH} characters.")
        sources = await self._sources()
        source = _chosen(query, sources)
        page = await self._failed.apage(
            limit=_PAGE,
            after=query.get("after"),
            patience=_SEARCH_FOR,
            view=partial(self._masker.message, with_body=bool(search)),
            search=search,
            batch=query.get("batch") or None,
            places=source.places,
        )
        found = list(dict.fromkeys(p for each in sources.values() for p in each.problems))
        is_filtered = bool(search or query.get("batch"))
        return {
            "problems": found,
            "sources": list(sources.values()),
            "source": source,
            "page": page,
            "is_cut_short": bool(page.next) and len(page.messages) < _PAGE,
            "is_filtered": is_filtered,
            "search": search,
            # A refresh must neither read a queue in order nor search again and again.
            "is_live": not source.key and (bool(found) or not is_filtered),
        }

    async def message(self, query: QueryParams) -> Content:
        source = _chosen(query, await self._sources())
        page = await self._failed.apage(limit=1, refs=[query.get("ref", "")], places=source.places)
        if source.problems and not page.messages:
            raise TransportUnavailable(source.problems[0])
        if not page.messages:
            raise HTTPException(404, "This message is no longer parked.")
        [parked] = page.messages
        shown = await asyncio.to_thread(self._masker.message, parked)
        payload = _readable(shown)
        return {
            "message": shown,
            "payload": payload[:_MOST_SHOWN],
            "size": len(parked.body),
            "is_cut": len(payload) > _MOST_SHOWN or len(parked.body) > MOST_BYTES,
            "is_live": False,
        }

    async def change(self, form: QueryParams) -> str:
        action = action_in(form, "retry", "remove")
        refs = [form[action]] if form[action] else form.getlist("ref")
        if not refs:
            raise MessengerError("Select some messages first.")
        source = _chosen(form, await self._sources())
        if action == "remove":
            done, verb = await self._failed.aremove(refs=refs, places=source.places), "Removed"
        else:
            report = await self._failed.aretry(refs=refs, places=source.places)
            done, verb = report.replayed, "Retried"
            if report.kept:
                raise MessengerError(
                    f"Retried {counted(len(done))}. {counted(len(report.kept))} stayed parked: "
                    f"{next(iter(report.kept.values()))}"
                )
        if (missing := len(set(refs)) - len(done)) > 0:
            outcome = f"{verb} {counted(len(done))}. {missing:,} could not be found."
            raise MessengerError(" ".join([outcome, *source.problems]))
        return f"{verb} {counted(len(done))}."

    async def _sources(self) -> dict[str, Source]:
        queues = await self._readings.queues(_COUNTS_FRESH_FOR)
        groups: dict[str, list[Place]] = {"": []}
        for place in self._failed.places():
            key = "" if place.is_searchable else f"{place.transport}/{place.owner}"
            groups.setdefault(key, []).append(place)
        return {key: _source(key, places, queues) for key, places in groups.items()}


def _source(key: str, places: list[Place], queues: dict[str, Reading[dict[str, Stats]]]) -> Source:
    owners = {(place.transport, place.owner) for place in places}
    stats = [found[owner] for name, owner in owners if (found := queues[name].value)]
    return Source(
        key,
        label=places[-1].queue if key else "Latest",
        # One that does not answer is left out, or it would keep the others from being listed.
        places=[place for place in places if key or queues[place.transport].value],
        count=add_up(stats).failed,
        problems=problems(queues[place.transport] for place in places),
    )


def _chosen(query: QueryParams, sources: dict[str, Source]) -> Source:
    if (source := sources.get(query.get("source", ""))) is None:
        raise HTTPException(404, "There is no such queue in the settings.")
    return source


def _readable(message: FailedMessage) -> str:
    try:
        return to_json(from_json(message.body), indent=2).decode()
    except ValueError:
        return message.body.decode()
