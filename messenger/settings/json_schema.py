"""The JSON Schema of the settings file."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from messenger.schema import StrictModel
from messenger.settings.models import Settings


def json_schema() -> dict[str, Any]:
    """For editors: the settings as a file may hold them, wrapped or by environment."""
    schema = Settings.model_json_schema()
    annotations = ("default", "description")
    variable = {"type": "string", "pattern": r"\$\{|%env\("}
    classes = {each.__name__: each for each in StrictModel.__subclasses__()}
    for model in (schema, *schema["$defs"].values()):
        descriptions = _field_docstrings(classes[model["title"]])
        for name, field in model["properties"].items():
            field.pop("title", None)
            if name in descriptions:
                field["description"] = descriptions[name]
            if field.get("type") in ("integer", "number", "boolean") or "pattern" in str(field):
                rules = {key: field.pop(key) for key in list(field) if key not in annotations}
                field["anyOf"] = [rules, variable]
    wrapper = {"type": "object", "properties": {"messenger": {"$ref": "#"}}}
    schema["properties"]["framework"] = wrapper
    schema["patternProperties"] = {"^when@": {"$ref": "#"}, "^x-": {}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _field_docstrings(model: type) -> dict[str, str]:
    """Pydantic would read these whenever the class is made, and so slow every start."""
    [definition] = ast.parse(inspect.getsource(model)).body
    return {
        ast.unparse(field.target): ast.literal_eval(below.value)
        for field, below in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
