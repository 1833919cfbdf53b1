"""Calls of transformers' generate() that the benchmark times, on a model and its stock twin."""

import copy
import importlib.util
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import data
from .case import Call, Workload

NEW_TOKENS = 64  # so many that generate()'s setup, and its one step that is never compiled, fade
_LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**18,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
    "eos_token_id": None,
}


def can_run(device: str, what: str) -> bool:
    if device == "cuda" and not importlib.util.find_spec("transformers"):
        print(f'Leaving out "{what}": pip install "skiptile[transformers]"', file=sys.stderr)
        return False
    return device == "cuda"


def llama_8b(device: str, layers: int = 32) -> Any:
    """With random weights."""
    # Importing transformers takes seconds, which the other cases should not pay.
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes: dict[str, Any] = {**_LLAMA_8B, "num_hidden_layers": layers}
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            LlamaConfig(**sizes), dtype=data.attention_dtype(device), attn_implementation="sdpa"
        ).eval()


def on_same_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _prompt(model: Any, tokens: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size, (1, tokens), device=model.device)


def _shape(model: Any, tokens: int) -> str:
    config = model.config
    shape = data.shape_text(1, tokens, config.num_attention_heads, config.head_dim)
    return f"{shape}, {config.num_hidden_layers} layers"


def _generate(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> object:
    mask = torch.ones_like(prompt)
    out = model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, **options)
    return out[:, prompt.shape[1] :]


def first_token(model: Any, stock: Any, tokens: int) -> Workload:
    prompt = _prompt(stock, tokens)
    return Workload(
        shape=_shape(stock, tokens),
        output="allocated",
        run=partial(_generate, model, prompt, 1),
        baselines={"stock": partial(_generate, stock, prompt, 1)},
    )


def _continuation(model: Any, prompt: Tensor, read: Any, *, compiled: bool) -> Call:
    """Generates from its own copy of `read`, the cache of all the prompt but its last token."""
    from transformers import CompileConfig, DynamicCache, StaticCache

    held = prompt.shape[1] - 1
    # Symbolic sizes would make a case depend on those before it.
    settings = CompileConfig(fullgraph=True, dynamic=False) if compiled else None
    own: Any = StaticCache(model.config, held + NEW_TOKENS) if compiled else DynamicCache()
    for index, layer in enumerate(read.layers):
        own.update(layer.keys, layer.values, index)

    def run() -> object:
        out = _generate(model, prompt, NEW_TOKENS, past_key_values=own, compile_config=settings)
        if compiled:  # transformers 5.17 crops no static cache
            for layer in own.layers:
                layer.cumulative_length.fill_(held)
        else:
            own.crop(-NEW_TOKENS)
        return out

    return run


def new_tokens(model: Any, stock: Any, tokens: int, *, compiled: bool = False) -> Workload:
    """A compiled case runs on a static cache, and has both of stock's settings as baselines."""
    prompt = _prompt(stock, tokens + 1)
    with torch.no_grad():
        read = model.base_model(prompt[:, :-1], use_cache=True).past_key_values
    baselines = {"stock eager": _continuation(stock, prompt, read, compiled=False)}
    if compiled:
        twin = on_same_weights(stock)  # a model keeps its compiled call, which a copy would share
        baselines["stock compiled"] = _continuation(twin, prompt, read, compiled=True)
    return Workload(
        shape=_shape(stock, tokens),
        output="allocated",
        run=_continuation(model, prompt, read, compiled=compiled),
        baselines=baselines,
        calls=NEW_TOKENS,
    )
