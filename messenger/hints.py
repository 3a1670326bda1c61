"""Reading users' annotations, which may name what only a type checker imports."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any, TypeAliasType


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """An undefined name raises only when its own annotation is resolved."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def unaliased(annotation: Any) -> Any:
    """What `type Name = ...` stands for."""
    while isinstance(annotation, TypeAliasType):
        annotation = annotation.__value__
    return annotation
