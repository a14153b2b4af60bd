"""All of the model's arithmetic. Each operator is one function, with tuned kernels and PyTorch behind it."""

from treadle.ops.arena import arena
from treadle.ops.attention import attend, attend_cached, store_cached
from treadle.ops.cpu.tape import NotRecordable, Tape, refuse_recording
from treadle.ops.devices import to_device
from treadle.ops.dispatch import portable, tuned
from treadle.ops.linear import Int8, copy_into, grouped_linear, linear, look_up, multiply, quantize
from treadle.ops.loss import NO_TARGET, head_loss, score_targets
from treadle.ops.memory import allocate
from treadle.ops.noise import Noise, key_of
from treadle.ops.recompute import recompute
from treadle.ops.rowwise import activate, add, dropout, normalize, rotate, waves
from treadle.ops.scoring import Scoring
from treadle.ops.spans import Spans
from treadle.ops.visibility import Pattern, Run

__all__ = [
    "NO_TARGET",
    "Int8",
    "Noise",
    "NotRecordable",
    "Pattern",
    "Run",
    "Scoring",
    "Spans",
    "Tape",
    "activate",
    "add",
    "allocate",
    "arena",
    "attend",
    "attend_cached",
    "copy_into",
    "dropout",
    "grouped_linear",
    "head_loss",
    "key_of",
    "linear",
    "look_up",
    "multiply",
    "normalize",
    "portable",
    "quantize",
    "recompute",
    "refuse_recording",
    "rotate",
    "score_targets",
    "store_cached",
    "to_device",
    "tuned",
    "waves",
]
