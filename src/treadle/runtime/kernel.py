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
from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from treadle.runtime.jit import compile_c_function, helper

FP32, FP16, BF16, INT8 = range(4)
STORAGE = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16, torch.int8: INT8}
ELEMENT_BYTES = (4, 2, 2, 1)
CALL_WORDS = 40  # room for a kernel's address and its arguments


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


class Accepts(NamedTuple):
    """The tensors that a parameter takes."""

    dtypes: tuple[torch.dtype, ...]
    optional: bool = False  # None is passed as the address 0
    strided: bool = False  # one stride of 1 is enough; other tensors must be contiguous


Floats = Annotated[int, Accepts((torch.float32,))]
Longs = Annotated[int, Accepts((torch.int64,))]
OptionalFloats = Annotated[int, Accepts((torch.float32,), optional=True)]
OptionalLongs = Annotated[int, Accepts((torch.int64,), optional=True)]
StoredMatrix = Annotated[Matrix, Accepts(tuple(STORAGE))]
StridedFloats = Annotated[Matrix, Accepts((torch.float32,), strided=True)]
StridedStored = Annotated[Matrix, Accepts((torch.float32, torch.float16, torch.bfloat16), strided=True)]


class _Parameter(NamedTuple):
    name: str
    kind: type  # int, float or Matrix
    accepts: Accepts | None = None  # None for a number
    dimensions: tuple[str, ...] = ()


class Kernel:
    """A function of a `Part`, and then of tensors, numbers and named tuples of them.

    Arguments are given by name, and so are the fields of a named tuple. It is compiled when first used, once on
    each machine.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.name = f"{function.__module__}.{function.__name__}"

    def bind(self, arguments: dict[str, Any]) -> tuple[int, list[int]]:
        """Check the arguments. Returns the number of rows, and the call as `CALL_WORDS` integers."""
        if not arguments.keys() <= self._names:
            raise TypeError(f"{self.name} has no parameter '{min(arguments.keys() - self._names)}'.")
        sizes = self._sizes(arguments)
        words = [self._address]
        for name, kind, accepts, _ in self._parameters:
            if accepts is None:
                number = sizes[name] if name in sizes else arguments[name]
                words.append(int(number) if kind is int else _bits_of(number))
            elif (tensor := arguments[name]) is None:
                words.append(0)
            elif kind is Matrix:
                words += (tensor.data_ptr(), *tensor.stride(), STORAGE[tensor.dtype])
            else:
                words.append(tensor.data_ptr())
        return sizes["rows"], words + [0] * (CALL_WORDS - len(words))

    def _sizes(self, arguments: dict[str, Any]) -> dict[str, int]:
        """The size of each named dimension, once all the tensors are seen to be as declared."""
        sizes = dict(self._fixed_sizes)
        absent: list[str] = []
        for parameter in self._tensors:
            name, _, accepts, dimensions = parameter
            tensor = arguments[name]
            if tensor is None and accepts.optional:
                absent += dimensions
                continue
            if not _is_accepted(tensor, accepts) or len(shape := tensor.shape) != len(dimensions):
                raise self._refusal(parameter, tensor, sizes)
            for dimension, size in zip(dimensions, shape, strict=True):
                if sizes.setdefault(dimension, size) != size or not (size or dimension == "rows"):
                    raise self._refusal(parameter, tensor, sizes)
        for dimension in absent:
            sizes.setdefault(dimension, 0)
        return sizes

    def _refusal(self, parameter: _Parameter, given: Any, sizes: dict[str, int]) -> ValueError:
        assert parameter.accepts
        shape = ", ".join(f"{name}={sizes.get(name) or 'any'}" for name in parameter.dimensions)
        layout = "with a stride of 1" if parameter.accepts.strided else "contiguous"
        wanted = f"a CPU tensor [{shape}] of {' or '.join(map(str, parameter.accepts.dtypes))}, {layout}"
        found = type(given).__name__
        if isinstance(given, Tensor):
            found = f"{list(given.shape)} of {given.dtype} on {given.device}, with strides {given.stride()}"
        return ValueError(f"{self.name} takes as '{parameter.name}' {wanted}, and not {found}.")

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        """Of the parameters after the `Part`."""
        return dict(list(typing.get_type_hints(self._function, include_extras=True).items())[1:-1])

    @functools.cached_property
    def _parameters(self) -> list[_Parameter]:
        return list(_flattened(self._hints))

    @functools.cached_property
    def _tensors(self) -> list[Any]:
        return [parameter for parameter in self._parameters if parameter.accepts]

    @functools.cached_property
    def _names(self) -> set[str]:
        """Those that a caller gives."""
        dimensions = {name for parameter in self._tensors for name in parameter.dimensions}
        return {parameter.name for parameter in self._parameters} - dimensions

    @functools.cached_property
    def _fixed_sizes(self) -> dict[str, int]:
        return {name: int(name) for parameter in self._tensors for name in parameter.dimensions if name.isdigit()}

    @functools.cached_property
    def _address(self) -> int:
        assert 1 + sum(4 if parameter.kind is Matrix else 1 for parameter in self._parameters) <= CALL_WORDS
        arguments = types.CPointer(types.Tuple([_numba_type(hint) for hint in self._hints.values()]))
        # These are copies with globals of their own. Closures would not do, since Numba's cache would pickle them.
        unpack = FunctionType(_unpack.__code__, {**globals(), "_body": helper(self._function)})
        entry = FunctionType(_entry.__code__, {**globals(), "_unpack": helper(unpack)})
        signature = ((types.int64, types.int64, types.int64, arguments), types.int64)
        self._compiled = compile_c_function(entry, self.name.replace(".", "_"), signature)
        return self._compiled.address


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
    if not tensor.data_ptr() and tensor.numel():  # a wrapper such as a DTensor, which has no memory of its own
        return False
    return 1 in tensor.stride() if accepts.strided else tensor.is_contiguous()


def _bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _flattened(hints: dict[str, Any]) -> Iterator[_Parameter]:
    for name, hint in hints.items():
        if typing.get_origin(hint) is Annotated:
            kind, accepts, shape = typing.get_args(hint)
            yield _Parameter(name, kind, accepts, tuple(shape.split()))
        elif hint in (int, float):
            yield _Parameter(name, hint)
        else:
            yield from _flattened(typing.get_type_hints(hint, include_extras=True))


def _numba_type(hint: Any) -> Any:
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    if hint in (int, float):
        return types.int64 if hint is int else types.float64
    return types.BaseTuple.from_types([_numba_type(field) for field in typing.get_type_hints(hint).values()], hint)
