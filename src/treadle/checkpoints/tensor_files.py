"""Tensors on disk, one at a time: safetensors or PyTorch files, sharded or not. Their code is never run."""

import hashlib
import json
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from treadle.errors import TreadleError, read_json, reading

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_MAPPED_BYTES = 2**24


def shard_names(index: Path) -> list[str]:
    with reading(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise TreadleError(f"{index} names a file outside its folder.")
    return names


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in shard_names(index)]
    raise TreadleError(f"{folder} holds no weights: expected {' or '.join(WEIGHT_FILES)}.")


class TensorFiles(Mapping[str, Tensor]):
    """Tensors come mapped from their file, so copy what you keep.

    Pages that have been read count as resident until their mapping goes, so it is renewed every few megabytes.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            for name, shape in _shapes(path).items():
                self._files[name] = path
                self.shapes[name] = shape
        self._path: Path | None = None  # the PyTorch file that is open
        self._open: dict[str, Tensor] = {}
        self._bytes_read = 0

    def __getitem__(self, name: str) -> Tensor:
        path = self._files[name]
        with reading(path):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    return file.get_tensor(name)
            mapped = zipfile.is_zipfile(path)
            if path != self._path or name not in self._open or (mapped and self._bytes_read > _MAPPED_BYTES):
                self.close()
                self._path = path
                self._open = _unpickle(path)
        self._bytes_read += self._open[name].nbytes
        # PyTorch's older layout cannot be mapped. It is read whole, and given up tensor by tensor.
        return self._open[name] if mapped else self._open.pop(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def close(self) -> None:
        self._path = None
        self._open = {}
        self._bytes_read = 0


class HeldTensors(dict[str, Tensor]):
    """The same interface, for the weights of a model in memory."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.items()}

    def close(self) -> None:
        pass

    def checksum(self) -> str:
        total = 0
        for tensor in self.values():
            total = zlib.crc32(tensor.cpu().contiguous().view(torch.uint8).numpy().data, total)
        return f"{total:08x}"


def write_tensors(path: Path, shapes: Mapping[str, Sequence[int]], tensors: Iterator[Tensor]) -> str:
    """Write fp32 tensors as safetensors, one at a time, which the library cannot. Returns the file's SHA-256."""
    header = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)  # so that the tensors are aligned
    checksum = hashlib.sha256(opening := len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        file.write(opening)
        for shape in shapes.values():
            content = next(tensors).view(tuple(shape)).cpu().contiguous().numpy().astype("<f4", copy=False).data
            file.write(content)
            checksum.update(content)
    return checksum.hexdigest()


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with reading(f"{path}, which may be cut short or damaged"):
        if path.suffix != ".safetensors":
            return {name: tuple(tensor.shape) for name, tensor in _unpickle(path).items()}
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise TreadleError(f"{path} is damaged or holds more than tensors. Code in a model is never run.") from None
