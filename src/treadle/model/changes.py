"""Noticing what a researcher has done to a model: hooks, other modules, and new weights.

Fast paths skip Python, and caches keep results, so both must know when the model is no longer what it was.
"""

import numbers
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from treadle import ops
from treadle.errors import TreadleError
from treadle.model.transformer import Transformer

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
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
        # A hook that was added and removed since then is gone, but what it did is still in the KV cache.
        hook_came_and_went = self._saw_hook and not self._runs_other_code
        self._look()
        return hook_came_and_went or structure != self._structure or not torch.equal(signature, self._signature)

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
    """Numbers that change when the weights do. On a CPU it costs about as much as decoding one token.

    PyTorch's version counters would be free, but they miss `weight.data` and NumPy views. So each matrix is
    multiplied by a fixed random vector, and what is small is taken whole. Results are compared as bits, NaN included.
    """
    matrices = [tensor for tensor in tensors if tensor.ndim == 2]
    widest = max(matrix.shape[1] for matrix in matrices)
    device = matrices[0].device
    probe = torch.randn(1, widest, generator=torch.Generator().manual_seed(0)).to(device)
    parts = []
    for tensor in tensors:
        if tensor.ndim == 2:
            row = probe[:, : tensor.shape[1]]
            if tensor.dtype in (torch.int8, torch.uint8):
                tensor = ops.linear(row, _unscaled(tensor.view(torch.int8)))
            elif tensor.is_cpu:
                tensor = ops.linear(row.cpu(), tensor)
            else:  # a product in 16 bits could round a small change away, so a sum of the bits joins it
                parts.append(tensor.contiguous().view(torch.int16).sum(1, dtype=torch.int32))
                tensor = ops.linear(row.to(tensor), tensor)
        parts.append(tensor.flatten().float().contiguous().view(torch.int32).to(device))
    return torch.cat(parts).cpu()


def changes_beyond_weights(model: Transformer) -> list[str]:
    """What sets the model apart from a newly built one, but for its weights' values. Each is put in a few words."""
    built = dict(Transformer(model.config).named_modules())
    changes = []
    for name, module in model.named_modules():
        where = name or "the model"
        if name not in built or _is_foreign(module):
            changes.append(f"code of its own in {where}")
            continue
        if any(getattr(module, table) for table in (*_FORWARD_HOOKS, *_BACKWARD_HOOKS)):
            changes.append(f"a hook on {where}")
        for key, value in _changed_settings(module, built[name]).items():
            changes.append(
                f"{where}.{key} = {getattr(value, '__name__', type(value).__name__) if callable(value) else value}"
            )
    return changes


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
        for table in (*_FORWARD_HOOKS, *_BACKWARD_HOOKS, *_HOOK_OPTIONS):
            getattr(twin, table).update(getattr(module, table))
        twin._is_full_backward_hook = module._is_full_backward_hook
        for key, value in _changed_settings(module, built[name]).items():
            setattr(twin, key, value)


def _structure_of(module: nn.Module) -> tuple[Any, ...]:
    """A value that changes when the module's code, hooks or settings do, or when a weight moves to other memory."""
    hooks = [list(table) for table in hook_tables([module])]
    places = [(tensor.data_ptr(), tensor.dtype, tensor.stride()) for tensor in _tensors_of(module)]
    return module, module.forward, hooks, places, _settings_of(module)


def _is_foreign(module: nn.Module) -> bool:
    """Whether its class, its `forward` or another of its methods is not ours."""
    if type(module) is nn.ModuleList:
        return False
    # The globals show where a function was written. A decorator would have copied `__module__`.
    homes = (type(module).__module__, getattr(module.forward, "__globals__", {}).get("__name__", ""))
    has_new_method = any(callable(value) for key, value in vars(module).items() if key not in ("forward", "mask"))
    return has_new_method or not all(home.startswith("treadle.model.") for home in homes)


def _settings_of(module: nn.Module) -> dict[str, Any]:
    """Plain attributes, such as an attention's scale, pattern and mask."""
    settings = {}
    for key, value in vars(module).items():
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        is_setting = isinstance(value, numbers.Real | ops.Pattern) or key == "mask"
        if is_setting and key not in ("training", "rounds_products") and not key.startswith("_"):
            settings[key] = value
    return settings


def _changed_settings(module: nn.Module, built: nn.Module) -> dict[str, Any]:
    usual = _settings_of(built)
    return {key: value for key, value in _settings_of(module).items() if usual.get(key) != value}


def _tensors_of(module: nn.Module) -> list[Tensor]:
    quantized = getattr(module, "weight", None)
    return [*module.parameters(recurse=False), *(quantized if isinstance(quantized, ops.Quantized) else ())]


def _unscaled(values: Tensor) -> ops.Quantized:
    outputs, inputs = values.shape
    return ops.Quantized(values, torch.ones(outputs), torch.zeros(inputs), torch.ones(inputs))
