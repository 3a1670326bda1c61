"""Reading a YAML file into plain data, while remembering the line of every key."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from messenger.errors import ConfigurationError

KeyPath = tuple[str | int, ...]

_MAX_BYTES = 1024 * 1024
_MAX_VALUES = 50_000
_MAX_DEPTH = 30
_MERGE_TAG = "tag:yaml.org,2002:merge"
_TYPED_TAGS = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "int", "float"))


@dataclass
class Value:
    """A mapping or list of more values, or a scalar."""

    data: Any
    line: int

    def plain(self) -> Any:
        if isinstance(self.data, dict):
            return {key: value.plain() for key, value in self.data.items()}
        return [value.plain() for value in self.data] if isinstance(self.data, list) else self.data

    def as_written(self, path: KeyPath) -> KeyPath:
        """With keys in place of positions, where a list was written as a mapping."""
        if not path or not isinstance(self.data, dict):
            return path
        key = path[0]
        if isinstance(key, int) and key < len(self.data):
            key = list(self.data)[key]
        return (key, *self.data[key].as_written(path[1:])) if key in self.data else path

    def line_of(self, path: KeyPath) -> int:
        """The line of the deepest part of the path that the file has."""
        if path and isinstance(self.data, dict | list):
            children = self.data if isinstance(self.data, dict) else dict(enumerate(self.data))
            if path[0] in children:
                child: Value = children[path[0]]
                return child.line_of(path[1:])
        return self.line


def problem_at(file: Path, line: int, problem: str) -> ConfigurationError:
    return ConfigurationError(f"{file}, line {line}: {problem.rstrip('.')}.".replace("?.", "?"))


def read(file: Path) -> Value:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise ConfigurationError(f"{file} is over the limit of 1 MiB.")
    try:
        loader = _Loader(content)
        node = loader.get_single_node()
        return _Reader(file, loader).value(node, 1, 0) if node else Value(None, 1)
    except yaml.MarkedYAMLError as error:
        # Never str(error): it quotes the line, which may hold a password.
        if (place := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            problem = "this has a no-break space, as pasted text often does. Retype the spaces"
            raise problem_at(file, content.count(b"\n", 0, place) + 1, problem) from None
        mark = error.problem_mark or error.context_mark
        raise problem_at(file, mark.line + 1 if mark else 1, _explain(error)) from None
    except yaml.reader.ReaderError as error:
        raise ConfigurationError(
            f"{file} is not plain UTF-8 text ({error.reason}, at byte {error.position}). "
            "Save it as UTF-8."
        ) from None


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # PyYAML's scanner is quadratic in the depth of brackets, so refuse before it gets there.
        self._check_depth(self.flow_level)
        super().fetch_flow_collection_start(TokenClass)

    def add_indent(self, column: int) -> bool:
        self._check_depth(len(self.indents))
        return bool(super().add_indent(column))

    def _check_depth(self, depth: int) -> None:
        if depth > _MAX_DEPTH:
            mark = self.get_mark()
            raise yaml.MarkedYAMLError(problem=f"over {_MAX_DEPTH} levels deep", problem_mark=mark)


@dataclass
class _Reader:
    file: Path
    loader: yaml.SafeLoader
    count: int = field(default=0)

    def value(self, node: yaml.Node, line: int, depth: int) -> Value:
        self.count += 1
        if self.count > _MAX_VALUES or depth > _MAX_DEPTH:
            limits = f"{_MAX_VALUES:,} values or {_MAX_DEPTH} levels"
            raise problem_at(
                self.file, line, f"with its aliases expanded, the file is over {limits}"
            )
        if isinstance(node, yaml.MappingNode):
            return Value(self._mapping(node, depth), line)
        if isinstance(node, yaml.SequenceNode):
            return Value(
                [self.value(n, n.start_mark.line + 1, depth + 1) for n in node.value], line
            )
        if node.tag.startswith("!") or "python/" in node.tag:
            raise problem_at(
                self.file, line, f"the tag {node.tag} is not supported; write the value itself"
            )
        try:
            is_typed = node.tag in _TYPED_TAGS
            return Value(self.loader.construct_object(node) if is_typed else node.value, line)
        except ValueError, KeyError:
            raise problem_at(self.file, line, "this value cannot be read; quote it") from None

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Value]:
        inherited: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key, child in node.value:
            line = key.start_mark.line + 1
            value = self.value(child, line, depth + 1)
            if key.tag == _MERGE_TAG:
                for base in value.data if isinstance(value.data, list) else [value]:
                    if not isinstance(base.data, dict):
                        raise problem_at(self.file, line, "`<<` merges `key: value` blocks only")
                    inherited = base.data | inherited
            elif not isinstance(key, yaml.ScalarNode):
                raise problem_at(self.file, line, "a key must be text; quote it")
            elif key.value in own:
                first = own[key.value].line
                problem = f"{key.value!r} is repeated from line {first}. Keep one, or merge the two"
                raise problem_at(self.file, line, problem)
            else:
                own[key.value] = value
        return inherited | own


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem = " ".join(filter(None, (error.context, error.problem)))
    if "'\\t'" in problem:
        hint = "Indent with spaces, not tabs"
    elif "'%'" in problem:
        hint = "Quote a value that starts with %, as in '%env(MESSENGER_DSN)%'"
    elif "'`'" in problem:
        hint = "Remove the ``` lines"
    elif "alias" in problem:
        hint = "Quote a key or value that starts with *, as in '*'"
    elif "flow" in problem:
        hint = "Inside { } or [ ], quote a value that holds ${...}, ? or a comma"
    elif "single document" in problem:
        hint = "Remove the `---` line"
    else:
        hint = "Check the indentation, and quote any value that holds `: ` or ends in a colon"
    return f"this is not valid YAML ({problem}). {hint}"
