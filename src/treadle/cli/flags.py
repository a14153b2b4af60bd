"""Flags derived from the typed settings. Values stay text here; the settings convert and check them."""

import argparse
import dataclasses
import json
import tomllib
import types
import typing
from collections.abc import Collection
from typing import Any, Literal

from treadle.errors import TreadleError


def add_flags(parser: Any, settings: type, leave_out: Collection[str] = ()) -> None:
    """A flag for each field that is not a section."""
    fields = sorted(dataclasses.fields(settings), key=lambda field: field.name not in settings.__annotations__)
    for field in fields:
        kind: Any = field.type
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            kind = typing.get_args(kind)[0]  # the other is None
        repeats = typing.get_origin(kind) is tuple
        kind = typing.get_args(kind)[0] if repeats else kind
        if field.name in leave_out or dataclasses.is_dataclass(kind):
            continue
        text = field.metadata["description"].replace("%", "%%")
        shows_default = field.default not in (None, "") and not isinstance(field.default, bool | tuple)
        options: dict[str, Any] = {"help": f"{text} (default {field.default})" if shows_default else text}
        if kind is bool:
            options["action"] = "store_true" if field.default is False else argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is dict:
            options |= {"type": json.loads, "metavar": "JSON"}
        elif typing.get_origin(kind) is Literal:
            options["metavar"] = "|".join(typing.get_args(kind))
        else:
            options["metavar"] = {int: "N", float: "X"}.get(kind, field.name.upper())
        if repeats:
            options |= {"action": "append", "help": f"{text}; may be repeated"}
        parser.add_argument(f"--{field.name.replace('_', '-')}", **options)


def parse_assignment(text: str) -> dict[str, Any]:
    """`a.b=1` as {"a": {"b": 1}}. The value is TOML, or else plain text."""
    name, equals, spelled = text.partition("=")
    if not equals or not name:
        raise TreadleError(f"--set takes section.key=value, not '{text}'.")
    try:
        value = tomllib.loads(f"value = {spelled}")["value"]
    except tomllib.TOMLDecodeError:  # a shell has taken away the quotation marks
        is_list = spelled.startswith("[") and spelled.endswith("]")
        value = [item.strip() for item in spelled[1:-1].split(",")] if is_list else spelled
    for key in reversed(name.strip().split(".")):
        value = {key.replace("-", "_"): value}
    return value
