"""From users' files to batches. An objective changes only the data, so the objectives live here."""

from treadle.data.collator import Collator

__all__ = ["Collator"]
