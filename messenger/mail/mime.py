"""From a `SendEmail` to the bytes that an SMTP server takes.

This uses the `email` package's older classes. The newer ones decode any =?utf-8?...?= in a value,
and some Python versions then write out the line break that it may hold.
"""

from collections.abc import Sequence
from email import charset, encoders, message_from_bytes
from email.header import Header
from email.headerregistry import Address
from email.message import Message as Part
from email.mime.multipart import MIMEMultipart
from email.policy import compat32

from messenger.mail.addresses import parse_address, parse_addresses
from messenger.mail.message import ADDRESS_HEADERS, Attachment, SendEmail, find_header

WIRE_POLICY = compat32.clone(linesep="\r\n", max_line_length=None, mangle_from_=False)

_LONGEST_LINE = 900  # SMTP allows 998, with the header's name.
_UTF8 = charset.Charset("utf-8")
_UTF8.body_encoding = charset.QP


def render(email: SendEmail) -> tuple[bytes, bytes]:
    """The e-mail's own headers, and the rest. Only a non-ASCII mailbox makes the first 8-bit."""
    shown = {
        "From": [email.sender] if email.sender else [],
        "To": email.to,
        "Cc": email.cc,
        "Reply-To": email.reply_to,
    }
    headers = {
        name: _addresses(list(map(parse_address, texts))) for name, texts in shown.items() if texts
    }
    headers["Subject"] = _encoded("Subject", email.subject, force="=?" in email.subject)
    headers |= {name: _encoded(name, value) for name, value in email.headers.items()}
    body = _body(email)
    if "MIME-Version" not in body:
        body["MIME-Version"] = "1.0"
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return head.encode(), body.as_bytes(policy=WIRE_POLICY)


def _addresses(addresses: Sequence[Address]) -> str:
    return ",\r\n ".join(
        str(address)
        if address.display_name.isascii() and "=?" not in address.display_name
        else f"{_encoded('Reply-To', address.display_name, force=True)} <{address.addr_spec}>"
        for address in addresses
    )


def _encoded(name: str, value: str, *, force: bool = False) -> str:
    if name.lower() in ADDRESS_HEADERS:
        return _addresses(parse_addresses(value))
    is_plain = value.isascii() and not force
    if is_plain and len(value) <= _LONGEST_LINE:
        return value
    can_fold = is_plain and all(len(word) <= _LONGEST_LINE for word in value.split(" "))
    return Header(value, "ascii" if can_fold else "utf-8", header_name=name).encode(linesep="\r\n")


def _body(email: SendEmail) -> Part:
    forms = [
        *_text(email.text, "plain"),
        *(_part(form, None) for form in email.alternatives),
        *_text(email.html, "html"),
    ]
    inline = [_part(file, "inline") for file in email.attachments if file.is_inline]
    files = [_part(file, "attachment") for file in email.attachments if not file.is_inline]
    body = _joined("alternative", forms or _text("", "plain"))
    body = _joined("related", [body, *inline], type=body.get_content_type())
    return _joined("mixed", [body, *files])


def _joined(subtype: str, parts: list[Part], **parameters: str) -> Part:
    if len(parts) == 1:
        return parts[0]
    return MIMEMultipart(subtype, None, parts, policy=None, **parameters)


def _text(text: str | None, subtype: str) -> list[Part]:
    if text is None:
        return []
    part = Part()
    part["Content-Type"] = f"text/{subtype}"
    part.set_payload(text, _UTF8)
    return [part]


def _part(file: Attachment, disposition: str | None) -> Part:
    if file.content_type.lower().startswith(("multipart/", "message/")):
        # MIME forbids base64 for these.
        part = message_from_bytes(f"Content-Type: {file.content_type}\n\n".encode() + file.content)
        part["Content-Transfer-Encoding"] = "7bit" if file.content.isascii() else "8bit"
    else:
        part = Part()
        part["Content-Type"] = file.content_type
        part.set_payload(file.content)
        encoders.encode_base64(part)
    if file.content_id:
        part["Content-ID"] = f"<{file.content_id}>"
    if disposition and find_header(file.headers, "Content-Disposition") is None:
        part["Content-Disposition"] = disposition
        if name := file.filename:
            is_plain = name.isascii() and "=?" not in name
            part.set_param(
                "filename", name, "Content-Disposition", charset=None if is_plain else "utf-8"
            )
    for header, value in file.headers.items():
        part[header] = _encoded(header, value)
    return part
