"""What a file holds, once it is read and before it is tokenised."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.text.messages import Conversation, Message


class Filled(NamedTuple):
    """A template with a row's cells in it."""

    text: str
    fixed: tuple[tuple[int, int], ...] = ()  # the ranges of characters that are the template's own


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    content: Filled
    follows: str | None = None  # the last characters of the piece before, if this continues it
    is_last: bool = True


class Pair(NamedTuple):
    prompt: Filled
    response: Filled
    earlier: Sequence[Message] = ()  # a system message and past turns, from columns of their own


class Dropped(NamedTuple):
    reason: str  # as it reads after "3 records"


class Record(NamedTuple):
    content: Text | Pair | Conversation | Dropped
    kind: str  # what it is and which columns it came from, as the user is told
    where: str = ""

    @property
    def texts(self) -> list[str]:
        match self.content:
            case Text(content):
                return [content.text]
            case Pair(prompt, response, earlier):
                return [*(message["content"] for message in earlier), prompt.text, response.text]
            case Conversation(messages):
                return [message["content"] for message in messages]
        return []
