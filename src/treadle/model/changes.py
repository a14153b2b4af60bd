"""Noticing what a researcher has done to a model: hooks, other modules, and new weights.

Fast paths skip Python, and caches keep results, so both must know when the model is no longer what it was.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from treadle import ops
from treadle.errors import TreadleError
from treadle.model.transformer import Transformer

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# These are keyed alike, and say how each hook is to be called.
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


class ModelWatch:
    """Compares a model with what it was when last looked at."""

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._look()

    def has_changed(self) -> bool:
        structure = self._structure
        signature = self._signature
        had_passing_hook = self._saw_hook and not self._runs_other_code
        self._look()
        return had_passing_hook or structure != self._structure or not torch.equal(signature, self._signature)

    def runs_other_code(self) -> bool:
        """Quick enough for every step. It sees a new hook at once, and other code after `has_changed`."""
        has_hook = any(self._hook_tables)
        self._saw_hook |= has_hook
        return has_hook or self._runs_other_code

    def _look(self) -> None:
        modules = list(self._model.modules())
        self._structure = [_structure_of(module) for module in modules]
        self._signature = weight_signature([tensor for module in modules for tensor in _tensors_of(module)])
        self._hook_tables = hook_tables(modules)
        self._runs_other_code = any(map(runs_other_code, modules))
        self._saw_hook = False


def runs_other_code(module: nn.Module) -> bool:
    """Whether calling this module itself runs a hook, a mask or a `forward` that is not ours."""
    return any(hook_tables([module])) or vars(module).get("mask") is not None or _is_foreign(module)


def has_global_hooks() -> bool:
    return any(hook_tables([]))


def hook_tables(modules: list[nn.Module]) -> list[dict[int, Any]]:
    """The live dictionaries that hold forward hooks, global ones included. `any` of them is a quick test."""
    tables = [module_globals._global_forward_pre_hooks, module_globals._global_forward_hooks]
    return tables + [getattr(module, name) for module in modules for name in _FORWARD_HOOKS]


@torch.no_grad()
def weight_signature(tensors: list[Tensor]) -> Tensor:
    """Numbers that change when the weights do. It costs about as much as decoding one token.

    PyTorch's version counters would be free, but they miss `weight.data` and NumPy views. So each matrix is
    multiplied by a fixed random vector, and what is small is taken whole.
    """
    widest = max(tensor.shape[-1] for tensor in tensors)
    probe = torch.randn(1, widest, generator=torch.Generator().manual_seed(0))
    parts = []
    for tensor in tensors:
        if tensor.ndim == 2 and tensor.is_floating_point():
            row = probe[:, : tensor.shape[1]]
            tensor = ops.linear(row if tensor.is_cpu else row.to(tensor), tensor)
        elif tensor.ndim == 2:  # the values of an int8 matrix
            tensor = ops.linear(probe[:, : tensor.shape[1]], _unscaled(tensor))
        parts.append(tensor.flatten().float().cpu())
    return torch.cat(parts).nan_to_num()


def changes_beyond_weights(model: Transformer) -> list[str]:
    """The names of the modules that differ from a newly built model's in more than their weights' values."""
    built = dict(Transformer(model.config).named_modules())
    return [
        name or "the model"
        for name, module in model.named_modules()
        if name not in built
        or any(getattr(module, table) for table in _FORWARD_HOOKS)
        or _is_foreign(module)
        or _settings_of(module) != _settings_of(built[name])
    ]


def copy_changes(source: Transformer, target: Transformer) -> None:
    """Give another model of the same shape the hooks, masks and settings that were added to `source`."""
    built = dict(Transformer(source.config).named_modules())
    for name, module in source.named_modules():
        if name not in built or _is_foreign(module):
            raise TreadleError(
                f"The module '{name}' has code of its own, which cannot be carried over to a copy of the model. "
                "Make the same change with a forward hook."
            )
        twin = target.get_submodule(name)
        for table in (*_FORWARD_HOOKS, *_HOOK_OPTIONS):
            getattr(twin, table).update(getattr(module, table))
        usual = _settings_of(built[name])
        for key, value in _settings_of(module).items():
            if usual.get(key) != value:
                setattr(twin, key, value)


def _structure_of(module: nn.Module) -> tuple[Any, ...]:
    """A value that changes when the module's code, hooks or settings do, or when a weight moves to other memory."""
    hooks = [list(table) for table in hook_tables([module])]
    places = [(tensor.data_ptr(), tensor.dtype, tensor.stride()) for tensor in _tensors_of(module)]
    return module, module.forward, hooks, places, _settings_of(module)


def _is_foreign(module: nn.Module) -> bool:
    home = getattr(module.forward, "__globals__", {}).get("__name__", "")  # `__module__` is copied by decorators
    return not (home.startswith("treadle.model.") or isinstance(module, nn.ModuleList))


def _settings_of(module: nn.Module) -> dict[str, Any]:
    """Plain attributes, such as an attention's scale, pattern and mask."""
    return {
        key: value
        for key, value in vars(module).items()
        if key not in ("training", "forward")
        and not key.startswith("_")
        and (isinstance(value, int | float | ops.Pattern) or callable(value))
    }


def _tensors_of(module: nn.Module) -> list[Tensor]:
    quantized = getattr(module, "weight", None)
    return [*module.parameters(recurse=False), *(quantized if isinstance(quantized, ops.Int8) else ())]


def _unscaled(values: Tensor) -> ops.Int8:
    outputs, inputs = values.shape
    return ops.Int8(values, torch.ones(outputs), torch.zeros(inputs), torch.ones(inputs))
