"""`SendEmail` and its attachments. Whatever could forge a header is refused as they are built."""

import mimetypes
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)

from messenger.errors import suggest
from messenger.mail.addresses import one_line, parse_address, parse_addresses
from messenger.message import Message

# The headers that are written from a field, and that field.
PART_HEADERS = {
    "content-type": "content_type",
    "content-id": "content_id",
    "content-transfer-encoding": "content",
    "mime-version": "content",
}
EMAIL_HEADERS = {
    "from": "sender",
    "to": "to",
    "cc": "cc",
    "bcc": "bcc",
    "resent-bcc": "bcc",
    "reply-to": "reply_to",
    "subject": "subject",
    **dict.fromkeys(("content-type", "content-transfer-encoding", "mime-version"), "text or html"),
}
ADDRESS_HEADERS = ("sender", "disposition-notification-to", "resent-from", "resent-to", "resent-cc")

_HEADER_NAME = re.compile(r"[!-9;-~]{1,76}")
_CONTENT_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127} *(;[\t -~]{0,700})?", re.ASCII)
_CONTENT_ID = re.compile(r"[ -;=?-~]{1,900}")
_UNKNOWN_TYPE = "application/octet-stream"
_LONGEST_FILENAME = 255


def _like(example: str, pattern: re.Pattern[str]) -> AfterValidator:
    def check(text: str) -> str:
        if not pattern.fullmatch(text):
            raise ValueError(f"write it in ASCII, like {example}")
        return text

    return AfterValidator(check)


def _check_filename(name: str) -> str:
    if len(name.encode()) > _LONGEST_FILENAME:
        raise ValueError(f"a file's name takes up to {_LONGEST_FILENAME} bytes")
    return name


def _check_address(text: str) -> str:
    parse_address(text)
    return text


def _check_headers(headers: dict[str, str], taken: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} is not a header's name: use ASCII with no space, colon or line break"
            )
        if field := taken.get(name.lower()):
            raise ValueError(f"the header {name} is written for you; set {field} instead")
        if name.lower() in ADDRESS_HEADERS:
            parse_addresses(value)
    return headers


def _listed(value: object) -> object:
    return (value,) if isinstance(value, str | Attachment) else () if value is None else value


def _refuse_unknown(model: type[BaseModel], data: Any, info: ValidationInfo) -> None:
    """In code, a misspelt `body=` would send an empty e-mail. On the wire it is a newer field."""
    if info.mode == "python" and isinstance(data, Mapping):
        known = {field.alias or name for name, field in model.model_fields.items()}
        for name in data.keys() - known - model.model_fields.keys():
            raise ValueError(f"there is no field {name!r}. {suggest(str(name), known)}")


_Line = Annotated[str, AfterValidator(one_line)]
_Address = Annotated[str, AfterValidator(_check_address)]
_Addresses = Annotated[tuple[_Address, ...], BeforeValidator(_listed)]


class Attachment(BaseModel):
    """A file in an e-mail. Text given as its `content` is encoded as UTF-8."""

    model_config = Message.model_config

    content: bytes = Field(repr=False)
    filename: Annotated[_Line, AfterValidator(_check_filename)] | None = None
    content_type: Annotated[_Line, _like("text/csv", _CONTENT_TYPE)] = _UNKNOWN_TYPE
    """By default it is guessed from the file's name."""
    content_id: Annotated[_Line, _like("logo, with no < >", _CONTENT_ID)] | None = None
    """Makes it an inline part, which the HTML shows with `<img src="cid:...">`."""
    headers: Annotated[
        dict[str, _Line], AfterValidator(partial(_check_headers, taken=PART_HEADERS))
    ] = Field(default={})

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            content: bytes | str,
            filename: str | None = None,
            content_type: str | None = None,
            content_id: str | None = None,
            headers: Mapping[str, str] = ...,
        ) -> None: ...

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], **fields: Any) -> Self:
        """Reads the file now, since the worker may be on another machine."""
        file = Path(path)
        return cls(content=file.read_bytes(), **{"filename": file.name, **fields})

    @property
    def is_inline(self) -> bool:
        disposition = find_header(self.headers, "Content-Disposition") or "inline"
        return self.content_id is not None and disposition.lower().startswith("inline")

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any, info: ValidationInfo) -> Any:
        _refuse_unknown(cls, data, info)
        if not isinstance(data, Mapping):
            return data
        content = data.get("content")
        content_type = data.get("content_type") or _guess_type(str(data.get("filename")))
        if isinstance(content, str) and info.mode == "python":  # In JSON it is base64.
            content = content.encode()
            if re.fullmatch(r"(?i)text/(?!.*charset=).*", str(content_type)):
                content_type = f"{content_type}; charset=utf-8"
        return {**data, "content": content, "content_type": content_type}


_Attachments = Annotated[tuple[Attachment, ...], BeforeValidator(_listed)]


class SendEmail(Message, name="messenger.send_email"):
    """An e-mail. An address is `ada@example.com` or `Ada <ada@example.com>`."""

    to: _Addresses = ()
    cc: _Addresses = ()
    bcc: _Addresses = ()
    sender: _Address | None = None
    """By default the `from` of the mailer's DSN."""
    reply_to: _Addresses = ()
    subject: _Line = ""
    text: str | None = Field(default=None, repr=False)
    html: str | None = Field(default=None, repr=False)
    alternatives: _Attachments = ()
    """Other forms of the body, such as text/calendar. They go between `text` and `html`."""
    attachments: _Attachments = ()
    headers: Annotated[
        dict[str, _Line], AfterValidator(partial(_check_headers, taken=EMAIL_HEADERS))
    ] = Field(default={})
    return_path: _Address | None = None
    """Where bounces go, if not to the sender."""
    deliver_to: _Addresses = ()
    """If given, only these get the e-mail, whoever `to`, `cc` and `bcc` name."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            to: str | Iterable[str] = (),
            cc: str | Iterable[str] = (),
            bcc: str | Iterable[str] = (),
            sender: str | None = None,
            reply_to: str | Iterable[str] = (),
            subject: str = "",
            text: str | None = None,
            html: str | None = None,
            alternatives: Attachment | Iterable[Attachment] = (),
            attachments: Attachment | Iterable[Attachment] = (),
            headers: Mapping[str, str] = ...,
            return_path: str | None = None,
            deliver_to: str | Iterable[str] = (),
        ) -> None: ...

    @property
    def recipients(self) -> list[str]:
        """The bare addresses that it goes to, each once."""
        named = self.deliver_to or (*self.to, *self.cc, *self.bcc)
        return list(dict.fromkeys(parse_address(text).addr_spec for text in named))

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: Any, info: ValidationInfo) -> Any:
        _refuse_unknown(cls, data, info)
        return data

    @model_validator(mode="after")
    def _check_recipients(self) -> Self:
        if not self.recipients:
            raise ValueError("an e-mail needs a recipient in to, cc or bcc")
        return self


def find_header(headers: Mapping[str, str], name: str) -> str | None:
    return next((value for key, value in headers.items() if key.lower() == name.lower()), None)


def _guess_type(filename: str) -> str:
    guessed, compression = mimetypes.guess_type(filename)
    return guessed if guessed and not compression else _UNKNOWN_TYPE
