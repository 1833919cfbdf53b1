"""SGLang's multimodal rotary kernels and ColossalAI's cos/sin gather."""

from collections.abc import Sequence

from torch import Tensor

from .. import rope
from .._dispatch import define

# q and k are [tokens, heads * head_size]. The binding splits the heads and builds the axis table,
# because each view made in Python would cost as much as the launch.
_apply_flat = define(
    "rope.apply_",
    "rope_apply_flat(Tensor(a!) q, Tensor(b!) k, Tensor cos_sin_cache, Tensor positions, "
    "Tensor? axis_map, str layout, int[] mrope_section, int head_size, int rotary_dim, "
    "bool is_neox_style) -> ()",
)


def triton_mrope_fused(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    mrope_interleaved: bool,
    mrope_interleaved_glm: bool,
    is_neox_style: bool,
    axis_map: Tensor | None,
) -> None:
    """Rotate q and k in place. `axis_map` counts only when both interleaved flags are set."""
    if not (mrope_interleaved and mrope_interleaved_glm):
        axis_map = None
    elif axis_map is None:
        raise ValueError("triton_mrope_fused: axis_map is None, but both interleaved flags need it")
    layout = "interleaved" if mrope_interleaved else "chunked"
    _apply_flat(
        q,
        k,
        cos_sin_cache,
        positions,
        axis_map,
        layout,
        mrope_section,
        head_size,
        rotary_dim,
        bool(is_neox_style),
    )


def triton_ernie45_rope_fused_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    is_neox_style: bool,
    match_cuda_rope: bool = False,
) -> None:
    """Rotate q and k in place in Ernie-4.5-VL's layout. `mrope_section` is (h, w, t).

    `match_cuda_rope` asks for the order of roundings of SGLang's CUDA kernel. The GPU kernel here
    always has that order, so the flag changes nothing.
    """
    if cos_sin_cache.device != q.device:
        cos_sin_cache = cos_sin_cache.to(q.device)
    _apply_flat(
        q,
        k,
        cos_sin_cache,
        positions,
        None,
        "ernie",
        mrope_section,
        head_size,
        rotary_dim,
        bool(is_neox_style),
    )


def get_xine_cache(lengths: Tensor, cache: Tensor, is_prompts: bool = False) -> Tensor:
    """The cache's rows for whole prompts, or for each sequence's last token."""
    if cache.requires_grad:  # the original runs under no_grad
        cache = cache.detach()
    return rope.gather_prefill(cache, lengths) if is_prompts else rope.gather_decode(cache, lengths)
