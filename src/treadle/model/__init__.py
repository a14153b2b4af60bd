"""One transformer for every family. Start at `transformer.py`."""

from treadle.model.cache import Cache, Row
from treadle.model.tokens import Document, Tokens, Training
from treadle.model.transformer import Transformer

__all__ = ["Cache", "Document", "Row", "Tokens", "Training", "Transformer"]
