"""How data is named and read."""

import codecs
import dataclasses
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
    messages: str | None = setting(None, "column of conversations")
    chat: bool | None = setting(None, "put pairs through the chat template; by default if the model has its own")
    chat_template: str | None = setting(None, "Jinja file to use in place of the model's chat template")
    special_tokens: bool | None = setting(None, "whether the data's spellings of special tokens are those tokens")
    encoding: str | None = setting(None, "of text files that are not UTF-8, nor UTF-16 with a BOM")

    def __post_init__(self) -> None:
        kinds = [column for column in (self.prompt, self.text, self.messages) if column is not None]
        if (self.prompt is None) != (self.response is None) or len(kinds) > 1:
            raise TreadleError(
                "Give both --prompt and --response for pairs, or only --text for plain documents, "
                "or only --messages for conversations."
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise TreadleError(f"Unknown --encoding '{self.encoding}'. Western Windows files use cp1252.") from None

    @property
    def reading(self) -> "Reading":
        """These settings alone, out of a larger group."""
        return Reading(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Reading)})

    @property
    def names_columns(self) -> bool:
        return any(column is not None for column in (self.prompt, self.text, self.messages))


def as_list(data: Any) -> list[Any]:
    """One source or a list of them. A list of rows is one source."""
    several = isinstance(data, list | tuple) and not (data and isinstance(data[0], dict))
    return list(data) if several else [] if data is None else [data]


def describe(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else f"the {type(data).__name__} given"
