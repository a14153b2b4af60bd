"""How data is named and read."""

import codecs
import os
from dataclasses import dataclass
from typing import Any

from treadle.errors import TreadleError
from treadle.settings.fields import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    prompt: str | None = setting(None, "column of prompts, or a template such as 'summarize: {article}'")
    response: str | None = setting(None, "column of responses, or a template")
    text: str | None = setting(None, "column of plain documents, or a template")
    encoding: str | None = setting(None, "of text files that are not UTF-8, nor UTF-16 with a BOM")

    def __post_init__(self) -> None:
        if (self.prompt is None) != (self.response is None) or (self.text and self.prompt):
            raise TreadleError("Give both --prompt and --response for pairs, or only --text for plain documents.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise TreadleError(f"Unknown --encoding '{self.encoding}'. Western Windows files use cp1252.") from None

    @property
    def reading(self) -> "Reading":
        """These settings alone, out of a larger group."""
        return Reading(prompt=self.prompt, response=self.response, text=self.text, encoding=self.encoding)


def as_list(data: Any) -> list[Any]:
    """One source or a list of them. A list of rows is one source."""
    several = isinstance(data, list | tuple) and not (data and isinstance(data[0], dict))
    return list(data) if several else [] if data is None else [data]


def describe(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else f"the {type(data).__name__} given"
