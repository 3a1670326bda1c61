"""Environment variables in settings. A variable's value is always text, never more YAML."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.main import DotEnv

from messenger.errors import ConfigurationError

_REFERENCE = re.compile(
    r"""
      (?P<escape> \$\$ (?=\{) )
    | \$\{ (?P<name> \w+ ) (?: :- (?P<default> (?: (?!\$\{) [^}] )* ) )? \}
    | %env\( (?P<processors> (?: \w*: )* ) (?P<symfony_name> \w+ ) \)%
    | (?P<malformed> \$\{ | %env\( )
    """,
    re.VERBOSE,
)
# The models convert text to numbers and booleans themselves, so these have nothing left to do.
_PROCESSORS = {"", "bool", "default", "float", "int", "resolve", "string", "trim"}


def read_environment(root: Path) -> dict[str, str]:
    """The project's `.env`, overridden by the real environment."""
    try:
        # Not dotenv_values(), under which the file wins inside its own ${...} references.
        from_file = DotEnv(root / ".env", encoding="utf-8-sig", override=False).dict()
    except (OSError, UnicodeError) as error:
        problem = getattr(error, "strerror", "it is not UTF-8 text")
        raise ConfigurationError(f"Cannot read {root / '.env'}: {problem}.") from None
    return {**{key: value for key, value in from_file.items() if value is not None}, **os.environ}


def expand(text: str, environment: Mapping[str, str]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match["escape"]:
            return "$"
        if match["malformed"]:
            raise ConfigurationError(
                "write a variable as ${NAME}, ${NAME:-default} or %env(NAME)%, not nested"
            )
        name = match["name"] or match["symfony_name"]
        processors = set((match["processors"] or "").split(":"))
        if unknown := processors - _PROCESSORS:
            raise ConfigurationError(f"the %env()% processor {min(unknown)!r} is not supported")
        default: str | None = "" if "default" in processors else match["default"]
        if default is not None:
            return environment.get(name) or default
        if name not in environment:
            raise ConfigurationError(
                f"the environment variable {name} is not set. Set it, put it in the project's "
                f".env, or give a default with ${{{name}:-default}}"
            )
        return environment[name]

    return _REFERENCE.sub(replace, text)
