"""How some data was read, counted, so that the user can see that it is what they meant."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Summary:
    kinds: Counter[str] = field(default_factory=Counter)  # records, by what they are and their columns
    dropped: Counter[str] = field(default_factory=Counter)  # by the reason
    changed: Counter[str] = field(default_factory=Counter)  # by what befell them
    unknown: int = 0  # tokens that stand for text outside the vocabulary
    templated: bool = False  # whether any went through the chat template
    bare_pairs: bool = False  # whether any pair did not
    prompt: str | None = None  # a short one from the data, as the user would type it

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.kinds + other.kinds,
            self.dropped + other.dropped,
            self.changed + other.changed,
            self.unknown + other.unknown,
            self.templated or other.templated,
            self.bare_pairs or other.bare_pairs,
            self.prompt or other.prompt,
        )

    def lines(self, tokens: int) -> list[str]:
        lines = [counted(count, kind) for kind, count in self.kinds.items()]
        lines += [f"left out: {counted(count, 'records')} {reason}" for reason, count in self.dropped.items()]
        lines += [f"in {counted(count, 'records')}: {change}" for change, count in self.changed.items()]
        if self.unknown:
            lines.append(f"{counted(self.unknown, 'tokens')} unknown ({self.unknown / tokens:.2%}), whose text is lost")
        return lines


def counted(count: int, things: str) -> str:
    """`things` begins with a plural noun."""
    noun, space, rest = things.partition(" ")
    return f"{count:,} {noun.removesuffix('s') if count == 1 else noun}{space}{rest}"


def section(title: str, lines: list[str]) -> list[str]:
    """Lines under a title in the margin, as the commands print them."""
    return [f"{'' if index else title:<9}{line}" for index, line in enumerate(lines)]
