"""Which fields are secret: by their type, or by what they are called."""

import re
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import lru_cache
from inspect import isclass
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, AliasPath, BaseModel, Secret, SecretBytes, SecretStr
from typing_extensions import is_typeddict

_ANYWHERE = re.compile(
    "passw(or)?d|passphrase|secret|token|credential|authorization|cookie|sessionid|cardnumber"
    "|(api|access|private|signing|encryption|session|license)key"
)
# These are parts of too many innocent words: shipping, author, passenger.
_AS_A_WORD = {"pass", "pwd", "pin", "otp", "auth", "jwt", "cvv", "cvc", "ssn", "iban", "signature"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NOT_OF_A_NAME = re.compile(r"[\W_]+")


def plain(name: str) -> str:
    """The same for api_key, apiKey and API-Key."""
    return _NOT_OF_A_NAME.sub("", name).lower()


def sounds_secret(name: str) -> bool:
    return bool(_ANYWHERE.search(plain(name))) or any(
        word.lower() in _AS_A_WORD for word in _WORD.findall(name)
    )


@lru_cache(maxsize=4096)
def secret_fields(message_class: type) -> frozenset[str]:
    """The plain names and aliases of its fields, at any depth, that are secret in either way."""
    found: set[str] = set()
    seen, unread = set(), [message_class]
    while unread:
        if (current := unread.pop()) not in seen:
            seen.add(current)
            for names, annotation in _fields(current):
                classes = list(_classes(annotation))
                if any(map(is_secret_type, classes)) or sounds_secret(names[0]):
                    found.update(map(plain, names))
                unread += classes
    return frozenset(found)


def is_secret_type(each: type) -> bool:
    if getattr(each, "__pydantic_root_model__", False):
        return any(
            is_secret_type(c) for _, root in _fields(each) for c in _classes(root) if c != each
        )
    return issubclass(each, SecretStr | SecretBytes | Secret)


def _fields(owner: type) -> Iterator[tuple[list[str], Any]]:
    if issubclass(owner, BaseModel) or hasattr(owner, "__pydantic_fields__"):
        for name, info in owner.__pydantic_fields__.items():
            aliases = (info.alias, info.serialization_alias, info.validation_alias)
            yield [name, *(each for alias in aliases for each in _names(alias))], info.annotation
    elif is_dataclass(owner) or is_typeddict(owner) or hasattr(owner, "_fields"):
        try:
            hints = get_type_hints(owner)
        except NameError:  # What cannot be told is taken for a secret.
            hints = dict.fromkeys(get_annotations(owner, format=Format.STRING), SecretStr)
        yield from (([name], hint) for name, hint in hints.items())


def _names(alias: str | AliasPath | AliasChoices | None) -> list[str]:
    if isinstance(alias, AliasChoices):
        return [name for choice in alias.choices for name in _names(choice)]
    if isinstance(alias, AliasPath):
        return [str(alias.path[0])]
    return [alias] if alias else []


def _classes(annotation: Any, depth: int = 0) -> Iterator[type]:
    if isclass(base := get_origin(annotation) or annotation):
        yield base
    # Through `NewType` and `type X = ...` too, which may refer to itself.
    meant = [getattr(base, name, None) for name in ("__supertype__", "__value__")]
    for inner in filter(None, (*get_args(annotation), *meant)) if depth < 8 else ():
        yield from _classes(inner, depth + 1)
