"""What the pages about queues, workers, batches and schedules show and do."""

import asyncio
from collections.abc import Iterable
from typing import Any

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from messenger import admin
from messenger.dashboard import charts
from messenger.dashboard.readings import MOST_BATCHES, Reading, Readings
from messenger.errors import BatchError
from messenger.loops import in_thread
from messenger.message import wire_name
from messenger.wiring.application import Application

Content = dict[str, Any]


def problems(readings: Iterable[Reading[Any]]) -> list[str]:
    return list(dict.fromkeys(reading.problem for reading in readings if reading.problem))


def action_in(form: QueryParams, *actions: str) -> str:
    """A button's name says what to do, and its value to what."""
    if chosen := next((action for action in actions if action in form), None):
        return chosen
    raise HTTPException(400, "The form does not say what to do.")


class Pages:
    def __init__(self, application: Application, readings: Readings) -> None:
        self._application = application
        self._readings = readings

    async def overview(self, query: QueryParams) -> Content:
        app, read = self._application, self._readings
        span = query["span"] if query.get("span") in charts.SPANS else "15m"
        transport = query["transport"] if query.get("transport") in app.links else None
        queues, paused, workers, recent, history, outbox = await asyncio.gather(
            read.queues(),
            read.paused(),
            read.workers(),
            read.history(charts.SPANS["15m"].seconds),
            read.history(charts.SPANS[span].seconds),
            read.outbox(),
        )
        counted = {
            name: admin.add_up(each.value.values()) for name, each in queues.items() if each.value
        }
        work = [stats for name, stats in counted.items() if name not in app.failure_transports]
        failed = [stats.failed for stats in counted.values() if stats.failed is not None]
        is_reported = workers.value is not None and app.settings.statistics
        return {
            "problems": problems([*queues.values(), paused, workers, history, outbox]),
            "queues": queues,
            "schemes": {name: dsn.scheme for name, dsn in app.dsns.items()},
            "failure_transports": app.failure_transports,
            "total": admin.add_up(work),
            "failed": sum(failed) if failed else None,
            "outbox": outbox.value,
            "paused": paused.value,
            "workers": workers.value if is_reported else None,
            "rate": charts.per_minute(recent.value) if is_reported and recent.value else None,
            "charts": history.value and charts.draw(history.value, charts.SPANS[span], transport),
            "spans": charts.SPANS,
            "span": span,
            "transport": transport,
        }

    async def steer(self, form: QueryParams) -> str:
        control = self._readings.control
        if action_in(form, "pause", "resume") == "pause":
            await in_thread(control.pause, form["pause"])
            return f"Paused {form['pause']}. Its workers finish what they are running."
        await in_thread(control.resume, form["resume"])
        return f"Resumed {form['resume']}."

    async def workers(self, query: QueryParams) -> Content:
        workers = await self._readings.workers()
        return {"problems": problems([workers]), "workers": workers.value}

    async def batches(self, query: QueryParams) -> Content:
        batches = await self._readings.batches()
        return {"problems": problems([batches]), "batches": batches.value, "most": MOST_BATCHES}

    async def cancel_batch(self, form: QueryParams) -> str:
        batch = await self._application.batches.acancel(form[action_in(form, "cancel")])
        if not batch.cancelled:
            raise BatchError(f"{batch.name or batch.id} had already finished.")
        return f"Cancelled {batch.name or batch.id}. Members that have not started are skipped."

    async def schedules(self, query: QueryParams) -> Content:
        schedules = self._application.code.schedules
        return {"schedules": [(each, wire_name(type(each.message))) for each in schedules]}
