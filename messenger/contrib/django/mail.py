"""A backend for Django's `MAILERS`."""

import logging
from collections.abc import Iterable
from typing import Any

from django.core.mail.backends.base import BaseEmailBackend

from messenger.contrib import django as integration
from messenger.mail.django import from_django

logger = logging.getLogger("messenger.mail")


class EmailBackend(BaseEmailBackend):  # type: ignore[misc]
    """Dispatches each e-mail as a `SendEmail`."""

    def __init__(self, fail_silently: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.fail_silently = fail_silently

    def send_messages(self, email_messages: Iterable[Any]) -> int:
        # All are converted first, so that a bad one sends none.
        emails = [from_django(email) for email in email_messages if email.recipients()]
        return sum(map(self._dispatch, emails))

    def _dispatch(self, email: object) -> bool:
        try:
            integration.bus.dispatch(email)
        except Exception:
            if not self.fail_silently:
                raise
            # Not an error, which Django might try to mail to the admins.
            logger.warning("An e-mail was not sent.", exc_info=True)
            return False
        return True
