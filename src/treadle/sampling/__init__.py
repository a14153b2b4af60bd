"""From a prompt's token ids to new ones. Text is the caller's business."""

from treadle.sampling.engine import Engine
from treadle.sampling.request import Request, TokenLogprobs

__all__ = ["Engine", "Request", "TokenLogprobs"]
