"""The handler of `SendEmail`."""

import logging
from collections.abc import Mapping
from email.utils import formatdate
from hashlib import blake2b
from pathlib import Path

from messenger.handlers.context import Context
from messenger.handlers.decorators import handler
from messenger.handlers.signals import Unrecoverable
from messenger.mail.addresses import parse_address
from messenger.mail.message import SendEmail, find_header
from messenger.mail.mime import render
from messenger.mail.smtp import MailNotSent, Reply, Server
from messenger.stamps import LocalStamp, ReceivedStamp

logger = logging.getLogger("messenger.mail")


class Mailer:
    """Sends each `SendEmail` through the server at `smtp://user:password@host:587?from=...`."""

    def __init__(self, dsn: str, *, root: Path = Path()) -> None:
        """A relative `cacert` starts at `root`."""
        self._server = Server(dsn, root)
        self.is_muted = False
        """Under a fake bus, it does all but talk to the server."""

    def __repr__(self) -> str:
        return f"<Mailer {self._server}>"

    @handler(name="messenger.mail.Mailer.send")
    def send(self, email: SendEmail, context: Context) -> str:
        """Gives the Message-ID."""
        # What `model_copy` made has had no validation yet, if it is handled inline.
        fields = email.model_dump(include=set(SendEmail.model_fields), warnings=False)
        email = email.model_copy(update=dict(SendEmail.model_validate(fields)))
        sender = email.sender or self._server.default_sender
        if sender is None:
            raise Unrecoverable("The e-mail has no sender. Set one, or from= in the mailer's DSN.")
        email = _completed(email, sender, context.id)
        return_path = parse_address(email.return_path or sender).addr_spec
        parts = render(email)
        if not self.is_muted and (
            refused := self._server.send(return_path, email.recipients, *parts)
        ):
            self._follow_up(email, refused, context)
        return str(find_header(email.headers, "Message-ID"))

    def _follow_up(self, email: SendEmail, refused: Mapping[str, Reply], context: Context) -> None:
        """Recipients with different fates cannot share a retry, so the refused get copies."""
        by_permanence: dict[bool, list[str]] = {}
        for address, reply in refused.items():
            by_permanence.setdefault(reply.is_permanent, []).append(address)
        reasons = ", ".join(f"{address} ({reply})" for address, reply in refused.items())
        problem = f"{self._server} refused {reasons}."
        some_have_it = len(refused) < len(email.recipients)
        received = context.envelope.last(ReceivedStamp)
        if not some_have_it and (len(by_permanence) == 1 or received is None):
            raise (MailNotSent if False in by_permanence else Unrecoverable)(problem)
        if received is None:
            # Inline there is no queue for a copy, and a retry would reach the others twice.
            raise Unrecoverable(f"{problem} The other recipients have the e-mail.")
        logger.warning("%s: %s Queuing a copy for just those.", context.id, problem)
        stamps = [stamp for stamp in context.envelope.stamps if not isinstance(stamp, LocalStamp)]
        for addresses in by_permanence.values():
            copy = email.model_copy(update={"deliver_to": tuple(addresses)})
            # Not by its routing: with none it would run inline, and fail this message too.
            context.dispatch(
                copy, transport=received.transport, queue=received.queue, stamps=stamps
            )


def _completed(email: SendEmail, sender: str, id: str) -> SendEmail:
    """With all that its recipients will see, so that a copy looks the same."""
    # A caller may give two e-mails one id, and mailboxes drop a Message-ID that they have seen.
    digest = blake2b(repr((id, email.subject, email.recipients)).encode(), digest_size=16)
    defaults = {
        "Date": formatdate(usegmt=True),
        "Message-ID": f"<{digest.hexdigest()}@{parse_address(sender).domain}>",
    }
    missing = {k: v for k, v in defaults.items() if find_header(email.headers, k) is None}
    return email.model_copy(update={"sender": sender, "headers": missing | email.headers})
