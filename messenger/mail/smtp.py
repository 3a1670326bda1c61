"""An SMTP server: its DSN, and one conversation with it."""

import re
import smtplib
import ssl
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from messenger.dsn import Dsn
from messenger.errors import ConfigurationError, MessengerError, describe
from messenger.handlers.signals import Unrecoverable
from messenger.mail.addresses import parse_address
from messenger.schema import StrictModel, validate
from messenger.units import Seconds

_PORTS = {"smtp": 25, "smtps": 465}
_RAW_SENDER = re.compile(r"(?<=[?&]from=)[^&]*@[^&]*")
_CLOSING = 421


class MailNotSent(MessengerError):
    """The server is out of reach, or has refused the e-mail for now. A worker tries again."""


class Reply(NamedTuple):
    code: int
    text: str

    @property
    def is_permanent(self) -> bool:
        return 500 <= self.code < 600

    def __str__(self) -> str:
        return f"{self.code} {self.text}"


class _Options(StrictModel):
    timeout: Seconds = Field(default=30, gt=0)
    starttls: Literal["auto", "required", "never"] = "auto"
    cacert: Path | None = None
    local_domain: str | None = Field(default=None, pattern=r"^[!-~]+$")


class Server:
    def __init__(self, dsn: str, root: Path) -> None:
        # People write the sender as it is, with its @ and any +.
        self._dsn = Dsn.parse(
            _RAW_SENDER.sub(lambda raw: raw[0].replace("@", "%40").replace("+", "%2B"), dsn)
        )
        self._host = _host_of(self._dsn)
        self._port = self._dsn.port or _PORTS[self._dsn.scheme]
        query = dict(self._dsn.query)
        self.default_sender = _checked_sender(query.pop("from", None))
        try:
            self._options = validate(_Options, query, "python")
        except ConfigurationError as error:
            option = ".".join(map(str, error.path))
            raise ConfigurationError(f"in the mailer's DSN, `{option}`: {error}") from None
        guards_password = bool(self._dsn.password) and not _is_loopback(self._host)
        self._needs_tls = guards_password or self._options.starttls == "required"
        if guards_password and self._dsn.scheme == "smtp" and self._options.starttls == "never":
            raise ConfigurationError(
                "starttls=never would send the mailer's password in the clear. Remove it"
            )
        cacert = self._options.cacert and root / self._options.cacert
        try:
            self._tls = ssl.create_default_context(cafile=cacert)
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"cannot read cacert {cacert}: {describe(error)}") from None

    def __str__(self) -> str:
        return f"{self._host}:{self._port}"

    def send(
        self, sender: str, recipients: Sequence[str], head: bytes, body: bytes
    ) -> Mapping[str, Reply]:
        """Gives the recipients that were refused; the others have it. If it raises, none has."""
        try:
            with self._session() as client:
                is_ascii = head.isascii() and "".join([sender, *recipients]).isascii()
                options = self._mail_options(client, is_ascii, body.isascii())
                refused = client.sendmail(sender, recipients, head + body, options)
        except smtplib.SMTPRecipientsRefused as error:
            refused = error.recipients
            for code, text in refused.values():
                if code == _CLOSING:  # It hung up, on those that it had accepted too.
                    raise self._refusal(self._reply(code, text)) from None
        except smtplib.SMTPResponseException as error:
            raise self._refusal(self._reply(error.smtp_code, error.smtp_error)) from None
        except ssl.SSLCertVerificationError as error:
            raise MailNotSent(
                f"The certificate of {self} is not trusted ({error.verify_message}). "
                "For a private authority, add cacert=FILE to the mailer's DSN."
            ) from None
        except OSError as error:
            raise MailNotSent(f"Cannot send mail through {self}: {describe(error)}") from None
        return {address: self._reply(*reply) for address, reply in refused.items()}

    @contextmanager
    def _session(self) -> Iterator[smtplib.SMTP]:
        with closing(self._connect()) as client:
            client.ehlo_or_helo_if_needed()
            if self._dsn.scheme == "smtp":
                self._start_tls(client)
            if self._dsn.user and self._dsn.password:
                self._log_in(client, self._dsn.user, self._dsn.password)
            yield client
            with suppress(OSError):  # The e-mail is accepted: to fail now would send it twice.
                client.quit()

    def _connect(self) -> smtplib.SMTP:
        place = (self._host, self._port, self._options.local_domain)
        if self._dsn.scheme == "smtps":
            return smtplib.SMTP_SSL(*place, timeout=self._options.timeout, context=self._tls)
        return smtplib.SMTP(*place, timeout=self._options.timeout)

    def _start_tls(self, client: smtplib.SMTP) -> None:
        if client.has_extn("starttls") and self._options.starttls != "never":
            client.starttls(context=self._tls)
            client.ehlo_or_helo_if_needed()
        elif self._needs_tls:
            raise Unrecoverable(
                f"{self} does not offer STARTTLS, so neither the password nor the e-mail was "
                "sent. Use its TLS port: usually 587, or 465 with smtps://."
            )

    def _log_in(self, client: smtplib.SMTP, user: str, password: str) -> None:
        if not client.has_extn("auth"):
            raise Unrecoverable(f"{self} takes no login. Remove the user from the mailer's DSN.")
        if (user + password).isascii():
            client.login(user, password)
            return
        # smtplib logs in with ASCII only.
        secret = b64encode(f"\0{user}\0{password}".encode()).decode()
        code, text = client.docmd("AUTH", f"PLAIN {secret}")
        if code != 235:
            raise smtplib.SMTPAuthenticationError(code, text)

    def _mail_options(self, client: smtplib.SMTP, ascii_names: bool, ascii_body: bool) -> list[str]:
        if ascii_names:
            return ["BODY=8BITMIME"] if not ascii_body and client.has_extn("8bitmime") else []
        if not client.has_extn("smtputf8"):
            raise Unrecoverable(
                f"An address is not ASCII before its @, and {self} does not offer SMTPUTF8."
            )
        return ["SMTPUTF8", "BODY=8BITMIME"]

    def _reply(self, code: int, text: bytes | str) -> Reply:
        said = text if isinstance(text, str) else text.decode(errors="replace")
        if self._dsn.password:
            said = said.replace(self._dsn.password, "***")
        return Reply(code, " ".join(said.split()))

    def _refusal(self, reply: Reply) -> Exception:
        return (Unrecoverable if reply.is_permanent else MailNotSent)(f"{self} answered {reply}")


def _host_of(dsn: Dsn) -> str:
    if dsn.scheme not in _PORTS or not dsn.host or dsn.other_hosts or dsn.path.strip("/"):
        raise ConfigurationError(
            "a mailer's DSN is smtp:// or smtps://, one host and no path, "
            "as in smtp://localhost:1025"
        )
    if bool(dsn.user) != bool(dsn.password):
        raise ConfigurationError("give the mailer's DSN both a user and a password, or neither")
    return dsn.host


def _checked_sender(sender: object) -> str | None:
    if sender is None:
        return None
    try:
        parse_address(str(sender))
    except ValueError as error:
        raise ConfigurationError(f"in the mailer's DSN, `from`: {error}") from None
    return str(sender)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
