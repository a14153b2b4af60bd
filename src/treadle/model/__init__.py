"""One transformer for every family. Start at `transformer.py`."""

from treadle.model.cache import KVCache, NewTokens
from treadle.model.tokens import Document, ForwardContext, Tokens
from treadle.model.transformer import Transformer

__all__ = ["Document", "ForwardContext", "KVCache", "NewTokens", "Tokens", "Transformer"]
