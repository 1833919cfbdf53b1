"""The supported models, each known by the class of its text decoder's attention."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers


class Rotary(NamedTuple):
    """How an attention layer gets from its projections to rotated q and k."""

    pairing: str
    norm_offset: float | None = None  # what its RMSNorm adds to the weight; None without a norm
    gated: bool = False  # each head of q is followed by a gate for that head's output


class Family(NamedTuple):
    name: str
    topk: bool = True
    rotary: Rotary | None = None


FAMILIES = {
    "LlamaAttention": Family("Llama"),
    "MistralAttention": Family("Mistral"),
    "MixtralAttention": Family("Mixtral"),
    "Qwen2Attention": Family("Qwen2"),
    "Qwen2MoeAttention": Family("Qwen2-MoE"),
    "Qwen3Attention": Family("Qwen3"),
    "Qwen3MoeAttention": Family("Qwen3-MoE"),
    "Qwen2_5_VLAttention": Family("Qwen2.5-VL", rotary=Rotary("half")),
    "Qwen3VLTextAttention": Family("Qwen3-VL", rotary=Rotary("half", norm_offset=0.0)),
    # Its heads of 256 channels are too wide for the top-k kernels of a GPU.
    "Qwen3_5Attention": Family("Qwen3.5", topk=False, rotary=Rotary("half", 1.0, gated=True)),
    "Glm4vTextAttention": Family("GLM-4.1V", rotary=Rotary("adjacent")),
    "Glm4vMoeTextAttention": Family("GLM-4.5V", rotary=Rotary("half")),
    "Ernie4_5_VLMoeTextAttention": Family("Ernie-4.5-VL", rotary=Rotary("adjacent")),
}
WITH_TOPK = {name: family for name, family in FAMILIES.items() if family.topk}
WITH_ROTARY = {name: family for name, family in FAMILIES.items() if family.rotary}


def attention_layers(
    operation: str, model: torch.nn.Module, families: Mapping[str, Family]
) -> list[Any]:
    # A class of the same name from elsewhere, such as a checkpoint's own code, may do anything.
    layers = [
        module
        for module in model.modules()
        if type(module).__name__ in families
        and type(module).__module__.startswith("transformers.models.")
    ]
    if not layers:
        raise ValueError(
            f"{operation}: model is a {type(model).__name__}, but must be one of these from "
            f"transformers: {', '.join(family.name for family in families.values())}"
        )
    return layers


def forward_name(layer: torch.nn.Module) -> str:
    """With a device map, accelerate's wrapper takes the place of `forward` and calls this one."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def runs(forward: object, function: Callable[..., Any]) -> bool:
    return isinstance(forward, functools.partial) and forward.func is function


def restore_forward(layer: Any, function: Callable[..., Any]) -> None:
    """Gives a layer whose forward pass is `function` its own again."""
    if runs(vars(layer).get("forward"), function):
        del layer.forward
    if runs(vars(layer).get("_old_forward"), function):
        layer._old_forward = type(layer).forward.__get__(layer)


def unshare_configs(model: Any) -> None:
    """The config names the attention function, and other models may be built on the same object."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), transformers.PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
