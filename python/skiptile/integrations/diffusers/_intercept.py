"""Catches the attention calls of one model's layers, under their own processors.

diffusers' native back end ends in PyTorch's function, after Ulysses' exchange, and older processors
call that directly. So a function mode around each layer sees them all, with whole sequences.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat._attention import check_tensor
from ...compat._sdpa import _autocast
from .. import _adaptive
from . import _operations
from ._run import OPERATION, Layer, Run

_HOOK_HANDLES = "_skiptile_adaptive_hook_handles"
_NATIVE = (AttentionBackendName.NATIVE,)
# These call PyTorch's function too, but not under context parallelism.
_PYTORCH_KERNELS = (
    AttentionBackendName._NATIVE_CUDNN,
    AttentionBackendName._NATIVE_EFFICIENT,
    AttentionBackendName._NATIVE_FLASH,
    AttentionBackendName._NATIVE_MATH,
)


def attention_layers(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if "processor" in vars(module) or "processor" in module._modules:
            yield name, module


def check_backend(processor: Any) -> None:
    if not hasattr(processor, "_attention_backend"):
        return
    parallel = getattr(processor, "_parallel_config", None)
    if parallel is not None and parallel.context_parallel_config.ring_degree > 1:
        raise ValueError(
            f"{OPERATION}: the model uses ring attention, but each head needs all of its tokens; "
            "use ulysses_degree alone"
        )
    backend = processor._attention_backend
    if backend is None:
        backend = _AttentionBackendRegistry.get_active_backend()[0]
    if backend not in (_NATIVE + _PYTORCH_KERNELS if parallel is None else _NATIVE):
        raise ValueError(
            f"{OPERATION}: the attention back end is '{AttentionBackendName(backend).value}', "
            "whose calls it cannot see; call set_attention_backend('native')"
        )


class _CatchAttention(TorchFunctionMode):
    def __init__(self, layer: Layer, is_cross_attention: bool) -> None:
        super().__init__()
        self._layer = layer
        self._is_cross_attention = is_cross_attention

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            out = self._attend(*args, **kwargs)
            if out is not None:
                return out
        elif function is Tensor.unflatten:  # PyTorch 2.10 cannot compile the method under a mode
            function = torch.unflatten
        return function(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """None for a call that stays the model's own."""
        handles = self._layer.run.handle, self._layer.handle
        reason: str | None = "cross-attention"
        if not self._is_cross_attention:
            options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal}
            reason = _adaptive.reason_to_stay_exact(query, key, value, **options)
        if reason is not None:
            _operations.note_exact(*handles, reason)
            return None
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            check_tensor(OPERATION, name, tensor, query)
        # A compiled graph runs outside autocast.
        qkv = _autocast(query), _autocast(key), _autocast(value)
        out: Tensor = _operations.attend(*handles, *qkv, attn_mask, scale)
        return out


class _Caught(torch.nn.Module):
    """Mixed into the class of an enabled layer.

    A pair of forward hooks would leave the mode on after Ctrl-C. A wrapper of `forward` would have
    to be removed in order with those of offloading and step caches.
    """

    _skiptile_layer: Layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_backend(self.processor)
        with _CatchAttention(self._skiptile_layer, getattr(self, "is_cross_attention", False)):
            return super().__call__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle could not find the class by its name."""
        return _new_caught, (type(self).__bases__[1],), *super().__reduce_ex__(protocol)[2:]


@functools.cache
def _caught_class(stock: type) -> type:
    return type(stock.__name__, (_Caught, stock), {})


def _new_caught(stock: type) -> object:
    return object.__new__(_caught_class(stock))


def timestep_parameter(model: torch.nn.Module) -> tuple[int, str] | None:
    """Its position and name in the model's forward."""
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    found = [name for name in names if name == "t" or "timestep" in name]
    name = min(found, key=len, default=None)  # not timestep_cond or audio_timestep
    return None if name is None else (names.index(name), name)


class _CallHooks:
    """Tell the run where each call of the model begins and ends, and its timestep."""

    def __init__(self, run: Run, timestep: tuple[int, str] | None) -> None:
        self._run = run
        self._timestep = timestep

    def before(self, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        timestep = None
        if self._timestep is not None:
            position, name = self._timestep
            timestep = args[position] if len(args) > position else kwargs.get(name)
        timestep = None if timestep is None else torch.as_tensor(timestep)
        _operations.begin_call(self._run.handle, timestep)

    def after(self, model: object, args: object, result: object) -> None:
        _operations.end_call(self._run.handle)


def install(model: torch.nn.Module, name: str, run: Run) -> None:
    for _, module in attention_layers(model):
        module._skiptile_layer = run.add_layer(name)
        module.__class__ = _caught_class(module.__class__)
    hooks = _CallHooks(run, timestep_parameter(model) if run.reads_timesteps else None)
    before = model.register_forward_pre_hook(hooks.before, with_kwargs=True)
    vars(model)[_HOOK_HANDLES] = before, model.register_forward_hook(hooks.after)


def enabled_layers(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, _Caught))


def remove(model: torch.nn.Module) -> None:
    for _, module in enabled_layers(model):
        module.__class__ = type(module).__bases__[1]
        del module._skiptile_layer
    for handle in vars(model).pop(_HOOK_HANDLES, ()):
        handle.remove()
