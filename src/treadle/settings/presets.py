"""Shapes that start from random weights. The causal ones are Qwen3's, so that they export."""

from typing import Any, NamedTuple

from treadle.settings.model import Arch


class Preset(NamedTuple):
    vocabulary: int  # of the tokenizer that it learns
    context: int
    width: int
    layers: int
    hidden: int
    head_width: int
    stack_layers: int  # in each half of an encoder-decoder of about the same size

    def shape(self, arch: Arch) -> dict[str, Any]:
        heads = self.width // self.head_width
        both = {"encoder_layers": self.stack_layers, "layers": self.stack_layers} if arch == "encoder-decoder" else {}
        sizes = {"context": self.context, "width": self.width, "layers": self.layers, "hidden": self.hidden}
        return {**sizes, "heads": heads, "kv_heads": heads, "head_width": self.head_width, "qk_norm": True, **both}


PRESETS = {
    "tiny": Preset(vocabulary=4096, context=256, width=256, layers=4, hidden=896, head_width=64, stack_layers=2),
    "small": Preset(vocabulary=32768, context=1024, width=768, layers=14, hidden=2048, head_width=64, stack_layers=6),
    "medium": Preset(
        vocabulary=32768, context=2048, width=1024, layers=24, hidden=2944, head_width=64, stack_layers=10
    ),
    "large": Preset(
        vocabulary=32768, context=2048, width=2048, layers=24, hidden=5632, head_width=128, stack_layers=10
    ),
}
