"""The function for transformers' attention interface."""

from typing import Any

import torch
from transformers.cache_utils import Cache

from ... import topk
from ._arguments import FOR_ATTENTION, FOR_OTHERS, refuse_unknown
from ._layout import Layout, Row
from ._topk_cache import paged_layer


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    topk_config: topk.Config | None = None,
    topk_cache: Cache | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """query, key and value are [batch, heads, new columns, head_dim]. The cache lacks them yet."""
    if topk_config is None:
        raise ValueError("enable_topk: the model names top-k attention, but was not given to it")
    if not isinstance(attention_mask, Layout):
        raise ValueError("enable_topk: attention_mask is ready-made, but must be [batch, tokens]")
    # Under autocast, a rotation in fp32 leaves q and k wider than v.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    _refuse_unsupported(q, k, v, options)
    layout = attention_mask.on(q.device)
    if topk_cache is None:
        if layout.rows is None or layout.real.shape[1] != q.shape[1]:
            raise ValueError(
                f"enable_topk: attention_mask covers {layout.real.shape[1]} tokens, "
                f"but there are {q.shape[1]} and no cache"
            )
        return _prefill(q, k, v, layout.rows, topk_config, scaling, slotted=False), None

    layer = paged_layer(topk_cache, module.layer_idx, k, layout, topk_config)
    layer.append(k, v, layout)
    if layout.rows is not None:
        return _prefill(q, layer.k, layer.v, layout.rows, topk_config, scaling, slotted=True), None
    table = layout.batch_index
    return topk.decode(q, layer.pages, table, layout.lengths, topk_config, scale=scaling), None


def _refuse_unsupported(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
) -> None:
    """Before the cache is written, so that it survives the error."""
    refuse_unknown("enable_topk", options, FOR_OTHERS, FOR_ATTENTION, ["dropout"])
    if options.get("is_causal") is False:
        raise ValueError("enable_topk: the model asks for attention that is not causal")
    if options.get("dropout"):
        raise ValueError("enable_topk: there is no attention dropout; call model.eval()")
    if options.get("output_attentions"):
        raise ValueError("enable_topk: output_attentions is set, but the weights are never stored")
    if options.get("cu_seq_lens_q") is not None:
        raise ValueError("enable_topk: cu_seq_lens_q packs sequences, but each needs its own row")
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise ValueError("enable_topk: there is no backward pass; call it under torch.no_grad()")
    if q.is_cuda and q.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"enable_topk: the model is in {q.dtype}, but a GPU needs bf16 or fp16")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    rows: tuple[Row, ...],
    config: topk.Config,
    scale: float | None,
    *,
    slotted: bool,
) -> torch.Tensor:
    """A call for each row reads k and v where they lie, and one long row fills a GPU."""
    out = q.new_zeros(q.shape)
    for index, row in enumerate(rows):
        keys = slice(row.length) if slotted else row.queries
        own = q[index, row.queries], k[index, keys], v[index, keys]
        if not len(own[0]):
            continue
        if isinstance(row.queries, slice):
            topk.attention(*own, config, scale=scale, out=out[index, row.queries])
        else:
            out[index, row.queries] = topk.attention(*own, config, scale=scale)
    return out
