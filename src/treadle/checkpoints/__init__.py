"""Finding, reading and writing models: Hugging Face folders and our own."""

from treadle.checkpoints.checkpoint import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
