"""Settings are frozen dataclasses. This module declares their fields and builds them from users' values."""

import dataclasses
import functools
import json
import re
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from treadle.errors import TreadleError, suggest

T = TypeVar("T")


def setting(default: Any, description: str, **limits: float) -> Any:
    """A field with its help text and its limits (`ge`, `gt`, `le`, `lt`, `min_length`)."""
    return dataclasses.field(default=default, metadata={"description": description, **limits})


class Settings:
    """The base of every group of settings."""

    __pydantic_config__: typing.ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}


def parse(kind: type[T], values: Mapping[str, Any], section: str = "", strict: bool = False) -> T:
    """Check and convert `values`. An error names the setting, after `section` if one is given.

    `strict` is for JSON, where "3" and true are not numbers.
    """
    import pydantic  # imported late, since --help has no use for it

    try:
        if strict:
            return validator(kind).validate_json(json.dumps(values), strict=True)  # type: ignore[arg-type]
        return validator(kind).validate_python(values)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), TreadleError):
            raise cause from None
        path = [str(part) for part in problem["loc"] if "[" not in str(part) and part not in _TYPE_NAMES]
        name = ".".join([section, *path] if section else path)
        if problem["type"] == "unexpected_keyword_argument":
            raise TreadleError(f"Unknown setting '{name}'. {suggest(path[-1], _names(kind))}") from None
        if problem["type"] == "missing":
            raise TreadleError(f"The setting '{name}' is required.") from None
        raise TreadleError(f"Bad value {problem['input']!r:.80} for '{name}': {problem['msg']}.") from None


def take(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Remove from `options` those that belong to this group of settings, and return them."""
    return {field.name: options.pop(field.name) for field in dataclasses.fields(kind) if field.name in options}


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The dotted names whose values differ, each with both values."""
    found = {}
    for key in {**old, **new}:
        before = old.get(key)
        after = new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found.update({f"{key}.{name}": pair for name, pair in differences(before, after).items()})
        elif before != after:
            found[key] = (before, after)
    return found


_TYPE_NAMES = {"str", "int", "float", "bool"}  # pydantic puts a union's branch in an error's path


@functools.cache
def validator(kind: type) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def _names(kind: Any) -> list[str]:
    """Every field's name, with those of nested sections in dotted form."""
    if not dataclasses.is_dataclass(kind):
        return [name for inner in typing.get_args(kind) for name in _names(inner)]
    names = []
    for field in dataclasses.fields(kind):
        names += [field.name, *(f"{field.name}.{inner}" for inner in _names(field.type))]
    return names


def parse_size(name: str, text: str) -> int:
    """Bytes, from the value of the setting `name`."""
    found = re.fullmatch(r"(\d+\.?\d*) *([KMGT])(i?)B?", text.strip(), re.IGNORECASE)
    if not found or not float(found[1]):
        raise TreadleError(f"Bad value '{text}' for '{name}'. Write a size with its unit, such as 3GiB or 800MB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2].upper())))
