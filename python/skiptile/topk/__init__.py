"""Top-k block attention for long contexts (InfLLM-v2, NSA). See docs/topk.md.

q is [total_q, heads, head_dim], and k and v are [total_k, kv_heads, head_dim]. A sequence's queries
are its last tokens. `cu_seqlens_q` and `cu_seqlens_k` divide a packed batch into sequences, and
each needs its `max_seqlen`; the `_k` arguments default to the `_q` ones. Without them there is one
sequence.
"""

from ._config import Config
from ._indexed import select_indexed
from ._nsa import nsa
from ._packed import attend, attention, block_scores, compress_keys, select
from ._paged import PagedCache, decode, update_compressed_

__all__ = [
    "Config",
    "PagedCache",
    "attend",
    "attention",
    "block_scores",
    "compress_keys",
    "decode",
    "nsa",
    "select",
    "select_indexed",
    "update_compressed_",
]
