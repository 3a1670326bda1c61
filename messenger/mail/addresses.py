"""Reading addresses, and keeping line breaks out of whatever goes into a header."""

import re
from email.errors import NonASCIILocalPartDefect, ObsoleteHeaderDefect
from email.headerregistry import Address
from email.policy import default
from functools import lru_cache

import idna

# All that `str.splitlines` breaks at, and the other control characters but the tab.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*|\[[\w.:]+\]", re.ASCII)
_HARMLESS = (NonASCIILocalPartDefect, ObsoleteHeaderDefect)
_LONGEST_ADDRESS = 900


def one_line(text: str) -> str:
    if found := _CONTROL.search(text):
        raise ValueError(
            f"a line break or control character ({found[0]!r}) cannot go into a header; remove it"
        )
    return text


def parse_addresses(text: str) -> list[Address]:
    """Those in a header's value, with their domains in ASCII."""
    one_line(text)
    try:
        header = default.header_factory("to", text)
        if all(isinstance(defect, _HARMLESS) for defect in header.defects):
            return list(map(_checked, header.addresses))
    except Exception:  # The parser has many ways of failing on malformed text.
        pass
    raise _not_an_address(text)


@lru_cache(maxsize=1024)
def parse_address(text: str) -> Address:
    found = parse_addresses(text) if len(text) <= _LONGEST_ADDRESS else []
    if len(found) != 1:
        raise _not_an_address(text)
    return found[0]


def _checked(address: Address) -> Address:
    # Not the standard library's codec, whose old rules send straße.de's mail to strasse.de.
    domain = address.domain
    domain = domain if domain.isascii() else idna.encode(domain, uts46=True).decode()
    if not address.username or not _DOMAIN.fullmatch(domain):
        raise ValueError("a part is missing")
    # The parser decodes =?utf-8?...?= words, which may hold anything.
    return Address(one_line(address.display_name), one_line(address.username), domain.lower())


def _not_an_address(text: str) -> ValueError:
    return ValueError(
        f"{text[:100]!r} is not one e-mail address. Write ada@example.com or "
        '"Lovelace, Ada" <ada@example.com>, and give several as a list'
    )
