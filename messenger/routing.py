"""Which transports a message class goes to, by Symfony Messenger's rules."""

from collections.abc import Sequence
from difflib import get_close_matches

from messenger.catalog import Catalog
from messenger.errors import ConfigurationError, suggest
from messenger.imports import find_module, load
from messenger.message import import_path, wire_name


class Routing:
    """Rules for a class and its bases add up. Only if there is none does a wildcard apply."""

    def __init__(self) -> None:
        self._exact: dict[str, list[str]] = {}
        self._by_prefix: dict[str, Sequence[str]] = {}

    def add(self, key: str | type, transports: Sequence[str], catalog: Catalog) -> None:
        if not isinstance(key, str | type):
            raise ConfigurationError("a rule routes a message, not a handler. Name its class")
        key = key.removeprefix("\\") if isinstance(key, str) else key
        if isinstance(key, str) and "*" in key:
            self._by_prefix[_prefix(key, catalog)] = transports
            return
        routed = key if isinstance(key, type) else find_class(key, catalog)
        catalog.add(routed)
        self._exact.setdefault(import_path(routed), []).extend(transports)

    def transports_for(self, message_class: type) -> tuple[str, ...]:
        exact = (self._exact.get(import_path(base), ()) for base in message_class.__mro__)
        found: Sequence[str] = [name for names in exact for name in names]
        if not found:
            matching = [prefix for prefix in self._by_prefix if _is_under(prefix, message_class)]
            found = self._by_prefix[max(matching, key=len)] if matching else ()
        return tuple(dict.fromkeys(found))


def _is_under(prefix: str, message_class: type) -> bool:
    return any(name(message_class).startswith(prefix) for name in (import_path, wire_name))


def _prefix(wildcard: str, catalog: Catalog) -> str:
    prefix = wildcard.removesuffix("*")
    if "*" in prefix or (prefix and not prefix.endswith((".", "\\"))):
        raise ConfigurationError(
            r"a wildcard is '*' alone, or ends as shop.messages.* or App\Message\* does"
        )
    if not prefix:
        return prefix
    if module := find_module(prefix[:-1]):
        catalog.add_module(module, plain_models=True)
    elif not any(_is_under(prefix, known) for known in catalog.classes):
        if "\\" in prefix:
            raise _no_php_class(f"{prefix}Ping", f"no message's name starts with {prefix}")
        raise ConfigurationError(
            f"there is no module {prefix[:-1]!r}, and no message's name starts with {prefix!r}"
        )
    return prefix


def _no_php_class(example: str, problem: str) -> ConfigurationError:
    short = example.rpartition("\\")[2]
    return ConfigurationError(
        f'{problem}. Declare `class {short}(Message, name=r"{example}")` in a module under '
        "`handlers` or `messages`, or remove the rule if only PHP sends it"
    )


def find_class(key: str, catalog: Catalog) -> type:
    if known := catalog.find(key):
        return known
    if "\\" in key:
        close = get_close_matches(key, catalog.names, n=1, cutoff=0.9)
        raise _no_php_class(
            key, f"no message is called {key}" + "".join(f", only {c}" for c in close)
        )
    try:
        found = load(key)
    except ConfigurationError as error:
        if error.__cause__:  # The module is there, and broken.
            raise
        names = {*catalog.names, *map(import_path, catalog.classes)}
        hint = suggest(key, names) if names else f"As an import path: {error}"
        raise ConfigurationError(
            f"{key!r} is neither the import path of a class nor the wire name of a message under "
            f"`handlers` or `messages`. {hint}"
        ) from None
    if not isinstance(found, type):
        raise ConfigurationError(f"{key} is not a class. To route a whole module, write {key}.*")
    return found
