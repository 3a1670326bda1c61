"""The Django app. Add it to `INSTALLED_APPS`, set `MESSENGER`, and import `bus` from here."""

# Django imports this package before its apps are known, and the bus needs them.
lazy from messenger.contrib.django.project import bus
lazy from messenger.contrib.django.transactions import Transactional

__all__ = ["Transactional", "bus"]
