"""E-mail through the bus: dispatch a `SendEmail`, and a `Mailer` hands it to an SMTP server."""

from messenger.mail.mailer import Mailer
from messenger.mail.message import Attachment, SendEmail
from messenger.mail.smtp import MailNotSent

__all__ = ["Attachment", "MailNotSent", "Mailer", "SendEmail"]
