"""What a family of checkpoints is: a mapping of config fields and a table of weights, each run both ways."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from treadle.errors import TreadleError
from treadle.settings.fields import differences, merge, parse
from treadle.settings.model import Dropout, Experts, ModelConfig, Rotary, Sparse

Json = dict[str, Any]

_ACTIVATIONS = {  # theirs to ours; the first spelling of each is the one that we write
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


class Stored(NamedTuple):
    """Where one of our weights lies in their file."""

    name: str
    transposed: bool = False
    third: int | None = None  # which of query, key and value, in a tensor that holds all three
    by_head: bool = False  # whether the three alternate head by head
    if_gated: str = ""  # an ending that the name has only where the feed-forward is gated

    def within(self, tensor: Tensor, config: ModelConfig) -> Tensor:
        """A view of their tensor that holds our weight's elements, in order. Loading reads it, export writes it."""
        if self.transposed and tensor.ndim == 2:
            tensor = tensor.T
        if self.third is None:
            return tensor
        return tensor.unflatten(0, (config.heads if self.by_head else 1, 3, -1))[:, self.third].squeeze(0)

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        fused = (ours[0] * (1 if self.third is None else 3), *ours[1:])
        return fused[::-1] if self.transposed else fused


class Translation(NamedTuple):
    """Config fields that take more than a change of name."""

    read: Callable[[Json], Json]  # their config to some of our settings
    write: Callable[[ModelConfig], Json]


@dataclass(frozen=True)
class Family:
    name: str  # their model_type
    architecture: str
    fields: Mapping[str, tuple[str, Any]]  # our dotted setting: (their key, its default)
    fixed: Json  # our settings that they cannot vary
    weights: Mapping[str, str | Stored]  # our module: theirs, with {} for each number in the name
    translations: tuple[Translation, ...] = ()
    required: Json = field(default_factory=dict)  # their keys of which we support only this value
    base: str = ""  # a prefix of tensor names that some files leave out
    copies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # other names under which files keep a tensor
    unused: str = "(?!)"  # tensors that real files carry and no model reads
    written: Json = field(default_factory=dict)  # their keys that an export needs, and that we never read
    overflows_fp16: bool = False

    def read(self, theirs: Json) -> ModelConfig:
        for key, value in self.required.items():
            if (theirs.get(key, value) or None) != (value or None):
                raise TreadleError(f"The setting {key}={theirs[key]!r:.60} of this {self.name} model is not supported.")
        theirs = {**dict(self.fields.values()), **theirs}
        ours = self.fixed
        for name, (key, _) in self.fields.items():
            if (value := theirs[key]) is not None:
                section, _, inner = name.partition(".")
                value = read_activation(key, value) if name == "activation" else value
                ours = merge(ours, {section: {inner: value} if inner else value})
        ours = {
            "kv_heads": ours["heads"],
            "head_width": ours["width"] // ours["heads"],
            "hidden": 4 * ours["width"],
            **ours,
        }
        for translation in self.translations:
            ours = merge(ours, translation.read(theirs))
        return parse(ModelConfig, ours)

    def write(self, config: ModelConfig) -> Json:
        theirs: Json = {"model_type": self.name, "architectures": [self.architecture], **self.written}
        for name, (key, _) in self.fields.items():
            value: Any = config
            for part in name.split("."):
                value = getattr(value, part)
            theirs[key] = write_activation(value) if name == "activation" else value
        for translation in self.translations:
            theirs.update(translation.write(config))
        return theirs

    def obstacles(self, config: ModelConfig) -> dict[str, Any]:
        """The settings that would not survive being written as this family and read back."""
        try:
            returned = self.read(self.write(config))
        except (TreadleError, ZeroDivisionError):  # more heads than the width, for one
            return {"heads": config.heads, "head_width": config.head_width, "arch": config.arch}
        if not returned.tied:  # then the head is written as a copy of the embedding
            config = replace(config, tied=False)
        return {name: pair[0] for name, pair in differences(_essence(config), _essence(returned)).items()}

    def stored(self, name: str, config: ModelConfig) -> Stored:
        """Where the parameter that we call `name` is kept."""
        module, _, kind = name.rpartition(".")
        entry = self.weights[re.sub(r"\d+", "{}", module)]
        entry = Stored(entry) if isinstance(entry, str) else entry
        numbered = entry.name.format(*re.findall(r"\d+", module))
        return entry._replace(name=f"{numbered}{entry.if_gated if config.gated else ''}.{kind}")


def read_activation(key: str, name: str) -> str:
    if name not in _ACTIVATIONS:
        raise TreadleError(f"The setting {key}={name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def write_activation(ours: str) -> str:
    return next(theirs for theirs, name in _ACTIVATIONS.items() if name == ours)


def _essence(config: ModelConfig) -> Json:
    """The config without what cannot change its logits, and with its patterns spelled out."""
    layers = max(config.stack(), config.stack(encoder=True), key=len)
    attention = tuple(layer.attention for layer in layers)
    with_experts = tuple(layer.has_experts for layer in layers)
    rotates = config.positions == "rotary"
    experts = replace(config.experts, layers=with_experts, hidden=config.expert_hidden, balance=0)
    rotary = replace(config.rotary, fraction=config.rotary_width / config.head_width)
    if rotary.scaling == "none":
        rotary = Rotary(rotary.base, rotary.fraction, rotary.interleaved)
    t5 = config.positions == "t5"
    default = ModelConfig()
    essence = replace(
        config,
        biases=tuple(sorted(set(config.biases))),
        attention=attention if set(attention) != {"global"} else ("global",),
        window=config.window if "window" in attention else default.window,
        sparse=Sparse(),
        rotary=rotary if rotates else Rotary(),
        rotary_layers=config.rotary_layers if rotates and not all(layer.rotary for layer in layers) else (True,),
        window_rotary=config.window_rotary if rotates and "window" in attention else None,
        buckets=config.buckets if t5 else default.buckets,
        max_distance=config.max_distance if t5 else default.max_distance,
        two_way_buckets=config.two_way_buckets and t5,
        experts=experts if any(with_experts) else Experts(),
        hidden=default.hidden if all(with_experts) else config.hidden,
        dropout=Dropout(),
    )
    return dataclasses.asdict(essence)
