"""The base of every settings model: strict about keys, plain about what is wrong."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from messenger.errors import ConfigurationError, suggest

# Where settings were written, which decides what a duration with no unit means.
Dialect = Literal["python", "yaml", "symfony"]


class _UnknownKey(ValueError):
    def __init__(self, key: str, known: list[str], instead: str | None) -> None:
        super().__init__(
            f"{key!r} only means something in PHP. {instead}"
            if instead
            else f"unknown key {key!r}. {suggest(key, known)}"
        )
        self.key = key


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )
    php_only: ClassVar[Mapping[str, str]] = {}
    """Symfony's keys that have no meaning here, each with what to do instead."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        if data is None:
            return {}
        if isinstance(data, cls):
            return data
        known = list(cls.model_fields)
        if not isinstance(data, Mapping):
            raise ValueError(
                f"expected `key: value` lines here, with keys among {', '.join(known)}"
            )
        for key in data:
            if key not in known and cls.model_config["extra"] == "forbid":
                raise _UnknownKey(str(key), known, cls.php_only.get(key))
        # A key with nothing after it is the same as no key.
        return {key: value for key, value in data.items() if value is not None}


def listed(value: object) -> object:
    """Lets a lone item stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


Names = Annotated[list[str], BeforeValidator(listed, json_schema_input_type=str | list[str])]


def validate[Model: BaseModel](
    model: type[Model], data: Any, dialect: Dialect, path: tuple[str | int, ...] = ()
) -> Model:
    """Build the model, or raise the first problem with the path of the key at fault."""
    try:
        return model.model_validate(data, context={"dialect": dialect})
    except ValidationError as invalid:
        first = invalid.errors(include_input=False)[0]
    cause = first.get("ctx", {}).get("error")
    path += first["loc"]
    if isinstance(cause, _UnknownKey):
        path += (cause.key,)
    if cause is not None:
        problem = str(cause)
    elif first["type"] == "missing":
        problem = "this key is required. Add it"
    elif first["type"] in ("model_type", "dict_type"):
        problem = "expected `key: value` lines here"
    else:
        problem = first["msg"][0].lower() + first["msg"][1:]
    raise ConfigurationError(problem, path)


def summarize(invalid: ValidationError) -> str:
    """What is wrong with some data, field by field, without quoting the data."""
    problems = "; ".join(
        f"{'.'.join(map(str, error['loc']))}: {error['msg']}" if error["loc"] else error["msg"]
        for error in invalid.errors(include_input=False)[:10]
    )
    return problems.replace("recursion limit exceeded", "nested over the limit of 200 levels")
