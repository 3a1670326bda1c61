"""The project's bus. As a module, it is built once, and imports no handler until it is used."""

from messenger.contrib.django.wiring import DjangoBus

bus = DjangoBus.from_settings()
