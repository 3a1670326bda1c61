"""Finding a forgotten `await` at start-up.

At run time Python only warns of one, and the message would be acknowledged with its work undone.
"""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any, get_origin

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError
from messenger.hints import signature_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def check_awaits(function: Callable[..., Any], parameters: Mapping[str, object]) -> None:
    """Looks at the function's own body. `parameters` has a stand-in for each, such as its class."""
    bare = inspect.unwrap(getattr(function, "__func__", function))
    if type(bare) is not FunctionType or (definition := _definition(bare)) is None:
        return
    nodes = list(_own_nodes(definition))
    names = _names(bare, parameters, nodes)
    for node in nodes:
        if not (isinstance(node, ast.Expr | ast.Await) and isinstance(node.value, ast.Call)):
            continue
        if type(called := _resolve(node.value.func, names)) is not FunctionType:
            continue
        call = f"{ast.unparse(node.value.func)}(...)"
        if isinstance(node, ast.Expr) and inspect.iscoroutinefunction(called):
            problem = f"{call} is never awaited, so it would not run. Put `await` before it"
            if isinstance(definition, ast.FunctionDef):
                problem += f", and make {bare.__name__} `async def`"
        elif isinstance(node, ast.Await) and _gives_envelope_at_once(called):
            problem = f"{call} gives nothing to await. Remove `await` or, on a bus, use adispatch"
        else:
            continue
        code = bare.__code__
        line = code.co_firstlineno + node.lineno - 2
        raise ConfigurationError(f"{problem} ({code.co_filename}, line {line})")


def check_middleware_awaits(middleware: Any) -> None:
    async def call_next() -> None: ...

    function = middleware if inspect.isroutine(middleware) else middleware.__call__
    second = list(signature_of(middleware).parameters)[1:2]
    check_awaits(function, dict.fromkeys(second, call_next))


def _definition(function: FunctionType) -> ast.AST | None:
    try:
        source = inspect.getsource(function)
        # The first line lets the source keep whatever indentation it has.
        tree = ast.parse(("if 1:\n" if source[0].isspace() else "\n") + source)
    except OSError, SyntaxError:
        return None
    found = next((node for node in ast.walk(tree) if isinstance(node, _SCOPES)), None)
    return found if getattr(found, "name", None) == function.__code__.co_name else None


def _own_nodes(parent: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, _SCOPES):
            yield node
            yield from _own_nodes(node)


def _names(
    function: FunctionType, parameters: Mapping[str, object], nodes: list[ast.AST]
) -> dict[str, object]:
    """What each name stands for, or None where that is not known before the call."""
    code = function.__code__
    names = function.__globals__ | dict.fromkeys(code.co_varnames + code.co_cellvars)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        names[name] = None
        with suppress(ValueError):  # The cell is still empty.
            names[name] = cell.cell_contents
    assigned = (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return {**names, **parameters, **dict.fromkeys(assigned)}


def _resolve(node: ast.expr, names: Mapping[str, object]) -> object:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_resolve(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _gives_envelope_at_once(function: FunctionType) -> bool:
    if not function.__module__.startswith("messenger.") or inspect.iscoroutinefunction(function):
        return False
    return get_origin(signature_of(function).return_annotation) is Envelope
