"""From Django's `EmailMessage` to a `SendEmail`. It does not import Django."""

import re
from collections.abc import Iterable
from email.generator import BytesGenerator
from email.message import Message as Part
from io import BytesIO
from typing import Any

from messenger.mail.addresses import parse_addresses
from messenger.mail.message import EMAIL_HEADERS, PART_HEADERS, Attachment, SendEmail, find_header
from messenger.mail.mime import WIRE_POLICY


def from_django(email: Any) -> SendEmail:
    """What Django's SMTP backend would send for an `EmailMessage` or `EmailMultiAlternatives`.

    The parts are read from the MIME that it renders, so what a subclass adds is kept.
    """
    root = email.message()
    extra = {name: str(value) for name, value in email.extra_headers.items()}
    headers = _take_headers(root)
    for name in ("Date", "Message-ID"):  # Unless they were chosen, they are the mailer's to set.
        if find_header(extra, name) is None:
            headers.pop(name, None)

    def shown(name: str, addresses: Iterable[object]) -> list[str]:
        """In Django a header replaces the addresses that show, and not those that are used."""
        if (value := find_header(extra, name)) is None:
            return _texts(addresses)
        return list(map(str, parse_addresses(value)))

    has_body = bool(email.body or getattr(email, "alternatives", None))
    forms, attachments = _split(root, has_body)
    text = _pop_text(forms, 0, "text/plain")
    html = _pop_text(forms, -1, "text/html")
    is_redirected = any(find_header(extra, name) is not None for name in ("To", "Cc"))
    sender = find_header(extra, "From")
    return SendEmail(
        to=shown("To", email.to),
        cc=shown("Cc", email.cc),
        bcc=_texts(email.bcc),
        sender=sender or str(email.from_email),
        reply_to=shown("Reply-To", email.reply_to),
        subject=str(email.subject),
        text=text,
        html=html,
        alternatives=list(map(_attachment, forms)),
        attachments=attachments,
        headers=headers,
        return_path=str(email.from_email) if sender else None,
        deliver_to=_recipients(email) if is_redirected else (),
    )


def _texts(addresses: Iterable[object]) -> list[str]:
    return [str(address) for address in addresses if address]


def _recipients(email: Any) -> list[str]:
    if not (recipients := _texts(email.recipients())):
        raise ValueError("An e-mail needs a recipient in to, cc or bcc; a header is not one.")
    return recipients


def _take_headers(root: Part) -> dict[str, str]:
    """Leaves the root with only those that describe its content."""
    headers = _other_headers(root, EMAIL_HEADERS)
    for name in root.keys():  # noqa: SIM118 (a copy, as they are being deleted)
        if name.lower() not in ("content-type", "content-transfer-encoding"):
            del root[name]
    return headers


def _other_headers(part: Part, known: Iterable[str]) -> dict[str, str]:
    return {name: _unfolded(value) for name, value in part.items() if name.lower() not in known}


def _unfolded(value: object) -> str:
    return re.sub(r"\r?\n(?=[ \t])", "", str(value)).strip()


def _split(root: Part, has_body: bool) -> tuple[list[Part], list[Attachment]]:
    """The forms of the body, and the attachments. An unusual structure stays whole, as one form."""
    body, attachments = [root], []
    if root.get_content_type() in ("multipart/mixed", "multipart/related"):
        parts = _children(root)
        files = list(map(_attachment, parts[has_body:]))
        if root.get_content_subtype() == "mixed" or all(file.is_inline for file in files):
            body, attachments = parts[:has_body], files
    if body and body[0].get_content_type() == "multipart/alternative":
        return _children(body[0]), attachments
    return body, attachments


def _children(part: Part) -> list[Part]:
    return [child for child in part.get_payload() if isinstance(child, Part)]


def _pop_text(forms: list[Part], index: int, content_type: str) -> str | None:
    if not forms or forms[index].get_content_type() != content_type:
        return None
    part = forms.pop(index)
    return _content(part).decode(part.get_content_charset("utf-8"))


def _content(part: Part) -> bytes:
    content = part.get_payload(decode=True)
    if isinstance(content, bytes):
        return content
    whole = BytesIO()  # Django's own `as_bytes` takes no policy.
    BytesGenerator(whole, policy=WIRE_POLICY).flatten(part)
    return whole.getvalue().partition(b"\r\n\r\n")[2]


def _attachment(part: Part) -> Attachment:
    content = _content(part)  # First, as it gives a multipart's Content-Type its boundary.
    return Attachment(
        content=content,
        filename=part.get_filename(),
        content_type=_unfolded(part.get("Content-Type", "text/plain")),
        content_id=_unfolded(part.get("Content-ID", "")).strip("<>") or None,
        headers=_other_headers(part, PART_HEADERS),
    )
