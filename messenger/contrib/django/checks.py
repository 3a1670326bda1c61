"""Django's system checks. They connect to nothing."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core import checks
from django.db import connections

from messenger.bus import Bus
from messenger.contrib import django as integration
from messenger.contrib.django.database import DjangoDatabase
from messenger.errors import MessengerError
lazy from messenger.mail import SendEmail

_MAIL_BACKEND = "messenger.contrib.django.mail.EmailBackend"


def check_bus(**_: Any) -> list[Any]:
    try:
        integration.bus.check()
    except MessengerError as error:
        return [checks.Error(str(error), id="messenger.E001")]
    return [*_check_sqlite(integration.bus), *_check_mail(integration.bus)]


def _check_sqlite(bus: Bus) -> Iterator[Any]:
    database = bus.application.outbox and bus.application.outbox.database
    if not (isinstance(database, DjangoDatabase) and database.kind == "sqlite"):
        return
    mode = connections[database.alias].settings_dict["OPTIONS"].get("transaction_mode")
    if str(mode).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        yield checks.Warning(
            "Workers write to this SQLite database too, so a transaction that reads before it "
            "writes may fail with 'database is locked'.",
            hint='Give it "OPTIONS": {"transaction_mode": "IMMEDIATE"} in DATABASES.',
            id="messenger.W001",
        )


def _check_mail(bus: Bus) -> Iterator[Any]:
    backends = [mailer.get("BACKEND") for mailer in getattr(settings, "MAILERS", {}).values()]
    if _MAIL_BACKEND not in (backends or [getattr(settings, "EMAIL_BACKEND", None)]):
        return
    code = bus.application.code
    if not code.dispatchers[None].handlers_for(SendEmail):
        yield checks.Warning(
            "Django dispatches its e-mail, and nothing here sends it.",
            hint='Set "mailer" in MESSENGER to an smtp:// DSN.',
            id="messenger.W002",
        )
    if not code.routing.transports_for(SendEmail):
        yield checks.Warning(
            "E-mail has no route, so it is sent at once and never retried.",
            hint='Add "messenger.send_email" to "routing" in MESSENGER.',
            id="messenger.W003",
        )
