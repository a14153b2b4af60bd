"""Between text and token ids."""

from treadle.text.tokenizer import Roles, Tokenizer

__all__ = ["Roles", "Tokenizer"]
