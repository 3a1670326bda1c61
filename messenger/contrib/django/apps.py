from django.apps import AppConfig
from django.core import checks

from messenger.contrib.django.checks import check_bus


class MessengerConfig(AppConfig):  # type: ignore[misc]
    name = "messenger.contrib.django"
    label = "messenger"
    verbose_name = "Messenger"

    def ready(self) -> None:
        checks.register(check_bus, "messenger")
