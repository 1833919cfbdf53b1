"""Drop-ins for the kernels that skiptile replaces. See docs/compat.md."""

from ._flash import flash_attn_func, flash_attn_varlen_func
from ._flash_decode import flash_attn_with_kvcache
from ._placement import (
    hunyuan_hidden_states_placement,
    hunyuan_sparse_head_placement,
    hunyuan_token_reorder_to_frame_major,
    hunyuan_token_reorder_to_token_major,
    ref_hunyuan_hidden_states_placement,
    ref_hunyuan_sparse_head_placement,
)
from ._rope import get_xine_cache, triton_ernie45_rope_fused_inplace, triton_mrope_fused
from ._sage import sageattn
from ._score import transform_score
from ._sdpa import scaled_dot_product_attention
from ._sparse import Compressor, SparseEmulation, SparseUtils

__all__ = [
    "Compressor",
    "SparseEmulation",
    "SparseUtils",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_xine_cache",
    "hunyuan_hidden_states_placement",
    "hunyuan_sparse_head_placement",
    "hunyuan_token_reorder_to_frame_major",
    "hunyuan_token_reorder_to_token_major",
    "ref_hunyuan_hidden_states_placement",
    "ref_hunyuan_sparse_head_placement",
    "sageattn",
    "scaled_dot_product_attention",
    "transform_score",
    "triton_ernie45_rope_fused_inplace",
    "triton_mrope_fused",
]
