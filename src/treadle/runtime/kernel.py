"""CPU kernels with typed parameters.

A kernel works on raw addresses, so that a call is a row of integers that can be replayed without Python. Its
annotations say what must lie at each address:

    @Kernel
    def scale(part: Part, out: Annotated[Floats, "rows width"], x: Annotated[Floats, "rows width"], width: int): ...

    call(scale, out=out, x=x)

Every tensor's device, dtype, layout and shape is checked before its address is taken. An integer parameter that is
named like a dimension gets that size from the tensors, so it cannot disagree with them. The dimension `rows` becomes
`part.rows`. Indices within a tensor are for the kernel to check, with `require`.
"""

import functools
import struct
import typing
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from numba import types
from torch import Tensor

from treadle.runtime.jit import compile_c_function, helper

FP32, FP16, BF16, INT8, INT4, INT16 = range(6)
STORAGE = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16, torch.int8: INT8, torch.uint8: INT4}
ELEMENT_BYTES = (4, 2, 2, 1, 1, 2)  # of an element of the tensor; in 4 bits, that is a byte of a block
CALL_WORDS = 40  # room for a kernel's address, its arguments, and last the address of a count of rows or 0


class Part(NamedTuple):
    """A kernel's first argument. The kernel is called once for each part of the work, on any thread."""

    number: int
    parts: int
    rows: int


class Matrix(NamedTuple):
    """How a kernel sees a matrix that may be transposed, or stored in fewer bits."""

    address: int
    row_stride: int
    column_stride: int
    storage: int


class Stored(NamedTuple):
    """How a kernel sees a contiguous tensor that may be stored in fewer bits."""

    address: int
    storage: int


class Accepts(NamedTuple):
    """The tensors that a parameter takes."""

    dtypes: tuple[torch.dtype, ...]
    optional: bool = False  # None is passed as the address 0
    strided: bool = False  # one stride of 1 is enough; other tensors must be contiguous


Floats = Annotated[int, Accepts((torch.float32,))]
Longs = Annotated[int, Accepts((torch.int64,))]
OptionalFloats = Annotated[int, Accepts((torch.float32,), optional=True)]
OptionalLongs = Annotated[int, Accepts((torch.int64,), optional=True)]
StoredIntegers = Annotated[Stored, Accepts((torch.int8, torch.uint8))]
StridedWeights = Annotated[Matrix, Accepts(tuple(STORAGE), strided=True)]
StridedFloats = Annotated[Matrix, Accepts((torch.float32,), strided=True)]
StridedStored = Annotated[Matrix, Accepts((torch.float32, torch.float16, torch.bfloat16), strided=True)]


class _Parameter(NamedTuple):
    name: str
    place: int  # among the words of a call
    kind: type  # int, float, Matrix or Stored
    accepts: Accepts | None = None  # None for a number
    dimensions: tuple[str, ...] = ()


class Kernel:
    """A function of a `Part`, and then of tensors, numbers and named tuples of them.

    Arguments are given by name, and so are the fields of a named tuple. It is compiled when first used, once on
    each machine.
    """

    ALL: ClassVar[list["Kernel"]] = []

    def __init__(self, function: Callable[..., None]) -> None:
        Kernel.ALL.append(self)
        self._function = function
        self.name = f"{function.__module__}.{function.__name__}"
        self._sizes = functools.lru_cache(256)(self._match_dimensions)  # since the same shapes come again and again

    def compile(self) -> None:
        _ = self._empty_call

    def bind(self, arguments: dict[str, Any]) -> tuple[int, bytes]:
        """Check the arguments. Returns the number of rows, and the call as `CALL_WORDS` words of 64 bits."""
        if arguments.keys() != self._names:
            raise TypeError(f"{self.name} takes {sorted(self._names)}, and not {sorted(arguments)}.")
        words = list(self._empty_call)
        shapes: list[torch.Size | None] = []
        for name, place, kind, accepts, _ in self._tensors:
            tensor = arguments[name]
            if tensor is None and accepts.optional:
                shapes.append(None)
                continue
            if not _is_accepted(tensor, accepts):
                raise self._refusal(name, accepts, tensor)
            shapes.append(tensor.shape)
            words[place] = tensor.data_ptr()
            if kind is Matrix and tensor.ndim == 2:
                words[place + 1 : place + 4] = (*tensor.stride(), STORAGE[tensor.dtype])
            elif kind is Stored:
                words[place + 1] = STORAGE[tensor.dtype]
        sizes = self._sizes(tuple(shapes))
        for name, place in self._numbers:
            words[place] = sizes[name] if name in sizes else arguments[name]
        return sizes["rows"], self._layout.pack(*words)

    def _match_dimensions(self, shapes: tuple[torch.Size | None, ...]) -> dict[str, int]:
        """The size of each named dimension. One that only absent tensors have is 0."""
        sizes: dict[str, int] = {}
        for parameter, shape in zip(self._tensors, shapes, strict=True):
            if shape is None:
                continue
            wanted = [int(name) if name.isdigit() else sizes.get(name) for name in parameter.dimensions]
            fits = len(shape) == len(wanted) and all(
                size == (size if known is None else known) and (size > 0 or name == "rows")
                for name, size, known in zip(parameter.dimensions, shape, wanted, strict=True)
            )
            if not fits:
                named = zip(parameter.dimensions, wanted, strict=True)
                spelled = ", ".join(name if known is None else f"{name}={known}" for name, known in named)
                raise ValueError(
                    f"{self.name} takes as '{parameter.name}' the shape [{spelled}], and not {list(shape)}."
                )
            sizes.update(zip(parameter.dimensions, shape, strict=True))
        return {name: sizes.get(name, 0) for parameter in self._tensors for name in parameter.dimensions}

    def _refusal(self, name: str, accepts: Accepts, given: Any) -> ValueError:
        layout = "with a stride of 1" if accepts.strided else "contiguous"
        wanted = f"a CPU tensor of {' or '.join(map(str, accepts.dtypes))}, {layout}"
        found = type(given).__name__
        if isinstance(given, Tensor):
            found = f"one of {given.dtype} on {given.device}, with strides {given.stride()}"
        return ValueError(f"{self.name} takes as '{name}' {wanted}, and not {found}.")

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        """Of the parameters after the `Part`."""
        return dict(list(typing.get_type_hints(self._function, include_extras=True).items())[1:-1])

    @functools.cached_property
    def _parameters(self) -> list[_Parameter]:
        parameters = []
        place = 1  # the first word is the kernel's own address
        for name, hint in _flattened(self._hints):
            kind, accepts, shape = typing.get_args(hint) or (hint, None, "")
            parameters.append(_Parameter(name, place, kind, accepts, tuple(shape.split())))
            place += len(kind._fields) if kind in (Matrix, Stored) else 1
        assert place < CALL_WORDS
        return parameters

    @functools.cached_property
    def _tensors(self) -> list[Any]:
        return [parameter for parameter in self._parameters if parameter.accepts]

    @functools.cached_property
    def _numbers(self) -> list[tuple[str, int]]:
        return [(parameter.name, parameter.place) for parameter in self._parameters if not parameter.accepts]

    @functools.cached_property
    def _names(self) -> set[str]:
        """Those that a caller gives."""
        dimensions = {name for parameter in self._tensors for name in parameter.dimensions}
        return {parameter.name for parameter in self._parameters} - dimensions

    @functools.cached_property
    def _layout(self) -> struct.Struct:
        floats = {parameter.place for parameter in self._parameters if parameter.kind is float}
        return struct.Struct("".join("d" if place in floats else "q" for place in range(CALL_WORDS)))

    @functools.cached_property
    def _empty_call(self) -> list[int]:
        """The kernel's address, for which it is compiled, and then zeros."""
        arguments = types.CPointer(types.Tuple([_numba_type(hint) for hint in self._hints.values()]))
        # These are copies with globals of their own. Closures would not do, since Numba's cache would pickle them.
        unpack = FunctionType(_unpack.__code__, {**globals(), "_body": helper(self._function)})
        entry = FunctionType(_entry.__code__, {**globals(), "_unpack": helper(unpack)})
        signature = ((types.int64, types.int64, types.int64, arguments), types.int64)
        self._compiled = compile_c_function(entry, self.name, signature)
        return [self._compiled.address] + [0] * (CALL_WORDS - 1)


_body: Any = None


def _unpack(part: Part, arguments: Any) -> None:
    _body(part, *arguments[0])


def _entry(number: int, parts: int, rows: int, arguments: Any) -> int:
    """Returns 1 if the kernel raised. An exception cannot pass through a C function, which would only print it."""
    try:
        _unpack(Part(number, parts, rows), arguments)
    except Exception:
        return 1
    return 0


@helper
def require(holds: bool) -> None:
    """Stop a kernel before it follows an index that is out of range."""
    if not holds:
        raise IndexError


@helper
def share(count: int, part: Part) -> tuple[int, int]:
    """The start and end of this part's share of range(count)."""
    return count * part.number // part.parts, count * (part.number + 1) // part.parts


def _is_accepted(tensor: Any, accepts: Accepts) -> bool:
    if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype in accepts.dtypes):
        return False
    # A wrapper such as a DTensor has no memory of its own.
    has_memory = tensor.data_ptr() != 0 or tensor.numel() == 0
    return has_memory and (1 in tensor.stride() if accepts.strided else tensor.is_contiguous())


def _flattened(hints: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The parameters, with the fields of a named tuple in its place."""
    for name, hint in hints.items():
        if hint in (int, float) or typing.get_origin(hint) is Annotated:
            yield name, hint
        else:
            yield from _flattened(typing.get_type_hints(hint, include_extras=True))


def _numba_type(hint: Any) -> Any:
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    if hint in (int, float):
        return types.int64 if hint is int else types.float64
    return types.BaseTuple.from_types([_numba_type(field) for field in typing.get_type_hints(hint).values()], hint)
