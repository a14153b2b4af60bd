"""A model on disk, opened and checked but not yet read, and the streamed load that reads it."""

import math
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from treadle import ops
from treadle.checkpoints import native
from treadle.checkpoints.families import FAMILIES
from treadle.checkpoints.family import Family, Stored
from treadle.checkpoints.locate import ADAPTER_FILE, MODEL_FILE, locate
from treadle.checkpoints.resize import resize
from treadle.checkpoints.tensor_files import HeldTensors, TensorFiles, weight_files
from treadle.errors import TreadleError, read_json, reading
from treadle.model import Transformer
from treadle.model.changes import copy_changes
from treadle.model.weights import assign, quantized
from treadle.runtime.dispatch import has_bf16_kernels
from treadle.settings.loading import BITS, Precision
from treadle.settings.model import ModelConfig
from treadle.text import Tokenizer
from treadle.text.files import read_tokenizer

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_ADAPTERS = r".*\.lora_(up|down)"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path | None  # None for a model in memory
    config: ModelConfig
    family: str | None  # the one that it is in, or that it was trained from
    tokenizer: Tokenizer | None
    files: TensorFiles | HeldTensors
    places: dict[str, Stored]  # each of our parameters, in the files
    live: Transformer | None = None  # the model in memory, which may have hooks

    @staticmethod
    def of(model: Transformer, tokenizer: Tokenizer | None, family: str | None) -> "Checkpoint":
        """A loaded model as it is now, with any changes to its weights."""
        if not isinstance(model.head_weight, Tensor):
            raise TreadleError("A model in int8 or int4 cannot be exported or trained. Load it without that precision.")
        files = HeldTensors({name: parameter.detach() for name, parameter in model.named_parameters()})
        places = _match("the loaded model", model.config, files, Stored, _ADAPTERS)
        return Checkpoint(None, model.config, family, tokenizer, files, places, model)

    @property
    def name(self) -> str:
        return str(self.folder or "the loaded model")

    def needs_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TreadleError(f"{self.name} has no tokenizer.json, spiece.model, or vocab.json and merges.txt.")
        return self.tokenizer

    def require_embeddings_for(self, tokenizer: Tokenizer, config: ModelConfig) -> None:
        if len(tokenizer) > config.vocabulary:
            raise TreadleError(
                f"The tokenizer in {self.name} has {len(tokenizer)} tokens, but the model only {config.vocabulary}."
            )

    def load(
        self,
        device: torch.device,
        precision: Precision | None = None,
        config: ModelConfig | None = None,
        known_tokens: int | None = None,
    ) -> Transformer:
        """Read the weights one at a time into their final place and precision."""
        model = Transformer(config or self.config)
        matrices, rest = self._dtypes(device, precision)
        specs = model.specs()
        for name, value in self.values(config, known_tokens):
            large = specs[name].is_large_matrix
            placed = ops.allocate(specs[name].shape, (matrices or value.dtype) if large else rest, device)
            ops.copy_into(placed.view(value.shape), value)
            if placed.dtype == torch.float16 and value.dtype != torch.float16 and placed.isinf().any():
                raise TreadleError(f"The weight {name} is too large for fp16. Use --precision bf16.")
            assign(
                model, name, quantized(placed, specs[name], BITS[precision]) if large and precision in BITS else placed
            )
        model.rounds_products = precision == "bf16" and has_bf16_kernels(device)
        if self.live:
            copy_changes(self.live, model)
        return model

    def values(
        self, config: ModelConfig | None = None, known_tokens: int | None = None, merge_lora: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Each weight's elements in order, mapped from its file, so only what is copied is read.

        `config` may have a longer context or more tokens. Embeddings from `known_tokens` on are made anew.
        """
        specs = Transformer(config or self.config).specs()
        with ThreadPoolExecutor(1) as beside:
            verified = beside.submit(native.verify, self.folder, native.WEIGHTS_FILE) if self.folder else None
            for name, value in self._weights(merge_lora):
                yield name, resize(value, specs[name], known_tokens)
            yield from ((name, self.files[name]) for name in self.files if name not in specs and not merge_lora)
            if verified:
                verified.result()
        self.files.close()

    def _dtypes(self, device: torch.device, precision: Precision | None) -> tuple[torch.dtype | None, torch.dtype]:
        """Of the large matrices, None meaning as stored; and of the other weights and the arithmetic."""
        if device.type == "cpu":
            return DTYPES.get(precision or ""), torch.float32
        if precision in BITS:
            raise TreadleError(f"--precision {precision} runs only on the CPU. Use bf16, or --device cpu.")
        dtype = DTYPES[precision] if precision else self.files[self.places["embedding.weight"].name].dtype
        if dtype == torch.float16 and self.family in FAMILIES and FAMILIES[self.family].overflows_fp16:
            if precision:
                raise TreadleError(f"The activations of {self.family} overflow in fp16. Use --precision bf16 or fp32.")
            dtype = torch.bfloat16
        return dtype, dtype

    def _weights(self, merge_lora: bool) -> Iterator[tuple[str, Tensor]]:
        """The largest first: each exists twice while it is copied, and at the start there is room for that."""
        sizes = {name: math.prod(shape) for name, shape in self.files.shapes.items()}
        held_name = None
        held = torch.empty(0)
        for name, place in sorted(self.places.items(), key=lambda item: (-sizes[item[1].name], item[1].name)):
            if place.name != held_name:
                held_name = place.name
                held = self.files[place.name]
            if held.dtype not in DTYPES.values():
                raise TreadleError(f"The tensor {place.name} in {self.name} is {held.dtype}, not fp32, fp16 or bf16.")
            value = place.within(held, self.config)
            up, down = (name.removesuffix("weight") + part for part in ("lora_up", "lora_down"))
            yield (
                name,
                torch.addmm(value, self.files[up], self.files[down]) if merge_lora and up in self.files else value,
            )


class Loaded(Protocol):
    """A `LanguageModel`, which may stand wherever a model's name may."""

    def checkpoint(self) -> Checkpoint: ...


def open_checkpoint(name: str | os.PathLike[str] | Loaded) -> Checkpoint:
    """Everything that can be wrong with a model is found here, before any long work."""
    if not isinstance(name, str | os.PathLike):
        if not hasattr(name, "checkpoint"):
            raise TreadleError(f"Expected a model's name, a folder or a loaded model, not {name!r:.60}.")
        return name.checkpoint()
    folder = locate(name, check=read_config)
    config, family = read_config(folder)
    files = TensorFiles(weight_files(folder))
    if (folder / MODEL_FILE).exists():
        places = _match(folder, config, files, Stored, _ADAPTERS)
    else:
        assert family is not None
        config, places = _match_family(folder, config, files, FAMILIES[family])
    tokenizer = read_tokenizer(folder)
    return Checkpoint(folder, config, family, tokenizer, files, places)


def read_config(folder: Path) -> tuple[ModelConfig, str | None]:
    if (folder / MODEL_FILE).exists():
        return native.read_config(folder)
    if (folder / ADAPTER_FILE).exists():
        raise TreadleError(
            f"{folder} holds a PEFT adapter ({ADAPTER_FILE}), which treadle cannot apply. "
            "Merge it into its base with PEFT's merge_and_unload, and save the result."
        )
    path = folder / "config.json"
    if not path.exists():
        raise TreadleError(f"{folder} is not a model: it has no config.json, and is not a run's folder.")
    theirs = read_json(path)
    family = theirs.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise TreadleError(f"{path} has model_type {family!r}. The supported families are {', '.join(FAMILIES)}.")
    if theirs.get("quantization_config"):
        raise TreadleError(f"{path} has a quantization_config, which is not supported. Use the unquantised model.")
    try:
        with reading(path):
            return FAMILIES[family].read(theirs), family
    except TreadleError as error:
        raise TreadleError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _match_family(
    folder: Path, config: ModelConfig, files: TensorFiles, family: Family
) -> tuple[ModelConfig, dict[str, Stored]]:
    def place(name: str) -> Stored:
        stored = family.stored(name, config)
        spellings = (stored.name.removeprefix(family.base), stored.name, *family.copies.get(stored.name, ()))
        return stored._replace(name=next((spelling for spelling in spellings if spelling in files), stored.name))

    head = place("head.weight").name
    embedding = place("embedding.weight").name
    unused = family.unused
    if config.tied and head in files and embedding in files:
        # Some files repeat a tied head, and some configs call a head tied that is not.
        config = replace(config, tied=torch.equal(files[head], files[embedding]))
        unused += f"|{re.escape(head)}"
        files.close()
    return config, _match(folder, config, files, place, unused)


def _match(
    folder: object, config: ModelConfig, files: TensorFiles | HeldTensors, place: Callable[[str], Stored], unused: str
) -> dict[str, Stored]:
    places = {}
    for name, parameter in Transformer(config).named_parameters():
        stored = places[name] = place(name)
        if stored.name not in files:
            raise TreadleError(f"The tensor {stored.name} is missing from {folder}.")
        found = files.shapes[stored.name]
        expected = stored.shape(tuple(parameter.shape))
        if found != expected:
            raise TreadleError(
                f"The tensor {stored.name} in {folder} has shape {found}, but the config says {expected}."
            )
    used = {stored.name for stored in places.values()}
    if left := [name for name in files if name not in used and not re.fullmatch(unused, name)]:
        raise TreadleError(f"{folder} has tensors that its config has no use for: {', '.join(left[:5])}.")
    return places
