"""Benchmark cases for transformers' generate(), with and without adaptive attention."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from . import generation
from .case import Case, Method, Workload


@cache
def _llama(device: str) -> Any:
    """All cases share its weights."""
    return generation.llama_8b(device, layers=8)


def _adaptive(stock: Any, density: float | None) -> Any:
    from ..integrations.transformers import enable_adaptive_attention

    model = generation.on_same_weights(stock)
    enable_adaptive_attention(model, density=density)
    return model


def first_token(stock: Any, tokens: int, density: float | None) -> Workload:
    return generation.first_token(_adaptive(stock, density), stock, tokens)


def new_tokens(
    stock: Any, tokens: int, density: float | None, *, compiled: bool = False
) -> Workload:
    return generation.new_tokens(_adaptive(stock, density), stock, tokens, compiled=compiled)


def _on_llama(device: str, workload: Callable[..., Workload], *arguments: object) -> Workload:
    return workload(_llama(device), *arguments)


def cases(device: str) -> Iterator[Case]:
    if not generation.can_run(device, "generate()"):
        return
    for density, lengths in ((0.15, (2**15, 2**17)), (None, (512, 2**12, 2**14))):
        kinds: list[tuple[str, str, Callable[..., Workload]]] = [
            ("adaptive.attention", "first token", first_token),
            ("adaptive.decode", "eager", new_tokens),
        ]
        if density:
            kinds.append(("adaptive.decode", "compiled", partial(new_tokens, compiled=True)))
        for operation, kind, workload in kinds:
            for tokens in lengths:
                size = f"{tokens // 1024}k" if tokens >= 1024 else tokens
                budget = f"density {density}" if density else "defaults"
                build = partial(_on_llama, device, workload, tokens, density)
                variant = f"generate() {kind}, {budget}, {size}"
                yield Case(operation, variant, build, Method.ALTERNATING)
