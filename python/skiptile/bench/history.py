"""What benchmarks of sparse decode share: a paged cache, and dense attention on the same keys."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import attention_baselines as baselines
from . import data
from .case import Call, Workload
from .rotation import in_rotation

_PAGE_SIZE = 64


class History:
    """One layer's keys and values, both in shuffled pages and as dense attention likes them."""

    def __init__(
        self, device: str, sequences: int, tokens: int, sizes: tuple[int, int, int]
    ) -> None:
        heads, kv_heads, head_dim = sizes
        random = partial(data.random, device=device, dtype=data.attention_dtype(device))
        pages = sequences * tokens // _PAGE_SIZE
        self.k_pages, self.v_pages = (random(pages, _PAGE_SIZE, kv_heads, head_dim) for _ in "kv")
        self.table = torch.randperm(pages, device=device).int().view(sequences, -1)
        self.lengths = torch.full((sequences,), tokens, dtype=torch.int32, device=device)
        self.starts = torch.zeros_like(self.lengths)
        self.before_step = self.lengths - 1
        self.q = random(sequences, 1, heads, head_dim)
        self.k, self.v = (
            x[self.table].flatten(1, 2).transpose(1, 2).contiguous().transpose(1, 2)
            for x in (self.k_pages, self.v_pages)
        )

    def dense_forms(self) -> dict[str, Call]:
        """In the folded ones a group's heads stand in for queries, so each key is read once."""
        sequences, _, kv_heads, head_dim = self.k.shape
        folded = self.q.view(sequences, kv_heads, -1, head_dim).transpose(1, 2)
        forms: dict[str, Call] = {}
        for form, q in (("enable_gqa", self.q), ("folded heads", folded)):
            rivals = baselines.fastest_dense(q, self.k, self.v)
            if q.is_cuda:
                flash = "FlashAttention-2"
                rivals[flash] = partial(baselines.sdpa, flash, q, self.k, self.v)
            forms |= {f"{name} dense, {form}": call for name, call in rivals.items()}
        return forms | baselines.own_dense(folded, self.k, self.v)


Layer = TypeVar("Layer", bound=History)


def steps_in_turn(
    device: str, step: Callable[[Layer], object], layers: Sequence[Layer], bytes_moved: int
) -> Workload:
    """Like a model's layers, the caches take turns, so that none is read from L2."""
    forms = [layer.dense_forms() for layer in layers]

    def dense(name: str, calls: Mapping[str, Any]) -> Tensor:
        # Folded heads stay [batch, kv_heads, group, head_dim], because merging them is a copy.
        out: Tensor = calls[name]().transpose(1, 2)
        return out

    return Workload(
        shape=f"{data.shape_text(*layers[0].k.shape)}, {layers[0].q.shape[2]} heads",
        output="allocated",
        run=in_rotation(device, step, layers),
        baselines={name: in_rotation(device, partial(dense, name), forms) for name in forms[0]},
        bytes_moved=bytes_moved,
        calls=len(layers),
    )
