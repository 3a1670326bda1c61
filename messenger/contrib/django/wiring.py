"""A bus made from Django's settings, apps and databases."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Self

from django.apps import apps
from django.conf import settings as django_settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import module_has_submodule

from messenger.bus import Bus
from messenger.contrib.django.connections import fresh_connections, keeping_connections
from messenger.contrib.django.database import DjangoDatabase
from messenger.contrib.django.transactions import Transactions, in_callers_transaction
from messenger.errors import ConfigurationError
from messenger.outbox.dialects import DIALECTS
from messenger.schema import validate
from messenger.settings.loader import Origin, load_file
from messenger.settings.models import Settings


class DjangoBus(Bus):
    dispatch = keeping_connections()(Bus.dispatch)
    dispatch_many = keeping_connections()(Bus.dispatch_many)
    adispatch = in_callers_transaction()(Bus.adispatch)
    adispatch_many = in_callers_transaction()(Bus.adispatch_many)

    @classmethod
    def from_settings(cls) -> Self:
        if not apps.is_installed(__package__):
            raise ConfigurationError(f"Add {__package__!r} to INSTALLED_APPS.")
        settings, origin = _read_settings()
        with origin.at("outbox"):
            alias = _outbox_alias(settings)
        bus = cls.__new__(cls)
        bus._wire(settings.model_copy(update={"outbox": None}), origin)
        application = bus.application
        if connections[alias].vendor in DIALECTS:
            application.use_outbox(DjangoDatabase(alias))
        application.ambient_holder = partial(Transactions.if_open, application, alias)
        application.additions.handlers.extend(_handler_modules())
        application.additions.around_handlers.append(fresh_connections)
        return bus


def _read_settings() -> tuple[Settings, Origin]:
    given = getattr(django_settings, "MESSENGER", None)
    root = Path(getattr(django_settings, "BASE_DIR", None) or Path.cwd()).absolute()
    if isinstance(given, str | os.PathLike):
        return load_file(root / given)
    if not isinstance(given, Mapping):
        raise ConfigurationError(
            "Set MESSENGER in Django's settings: to a dict with the keys of messenger.yaml, or "
            "to the path of that file."
        )
    origin = Origin(root)
    with origin.at():
        return validate(Settings, dict(given), origin.dialect), origin


def _outbox_alias(settings: Settings) -> str:
    alias: str = settings.outbox.get_secret_value() if settings.outbox else DEFAULT_DB_ALIAS
    if alias not in connections:  # It is not repeated, as it may be a DSN with a password.
        raise ConfigurationError(
            f"in Django this names one of DATABASES: {', '.join(map(repr, connections))}"
        )
    return alias


def _handler_modules() -> list[str]:
    return [
        f"{app.name}.handlers"
        for app in apps.get_app_configs()
        if not app.name.startswith("django.") and module_has_submodule(app.module, "handlers")
    ]
