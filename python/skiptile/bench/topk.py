"""Benchmark cases for skiptile.topk."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import topk
from .._tools.models import TOPK_MODELS, TopkModel
from . import data
from .case import Call, Case, Workload


class _EagerBlockScores:
    """Block scores in PyTorch. The masks depend on the shapes alone, so they are not timed."""

    def __init__(self, scores: Tensor, out: Tensor, config: topk.Config, keys: int) -> None:
        self.scores, self.out, self.pooling = scores, out, config.pooling
        self.step = config.block // config.stride
        self.reach_back = config.kernel // config.stride - 1
        self.weights = np.convolve(np.ones(self.step), np.ones(self.reach_back + 1)).tolist()

        _, queries, blocks = out.shape
        own = torch.arange(keys - queries, keys, device=out.device).unsqueeze(1) // config.block
        block = torch.arange(blocks, device=out.device)
        self.pooled = (block >= config.init_blocks) & (block <= own - config.local_blocks)
        self.infinities = torch.where(block > own, -torch.inf, torch.inf)

    def scores_needed(self) -> int:
        """How many scores lie under the blocks that are neither forced nor after the query."""
        blocks = self.pooled.sum(dim=1)
        per_query = blocks * self.step + (blocks > 0) * self.reach_back
        return self.scores.shape[0] * int(per_query.sum())

    def _force(self, block_scores: Tensor) -> Tensor:
        return torch.where(self.pooled, block_scores, self.infinities, out=self.out)

    def max_pool(self) -> Tensor:
        window = len(self.weights)
        return self._force(
            torch.max_pool1d(self.scores, window, self.step, self.reach_back, ceil_mode=True)
        )

    def strided_slices(self) -> Tensor:
        # A maximum is exact in the scores' own type. A sum needs fp32, which the output has.
        aligned = self.scores[..., :: self.step]
        if self.pooling == "max":
            total = aligned.clone()
        else:
            total = self.out.copy_(aligned).mul_(self.weights[self.reach_back])
        for offset, weight in enumerate(self.weights, start=-self.reach_back):
            if offset == 0:
                continue
            first = 1 if offset < 0 else 0
            columns = self.scores[..., first * self.step + offset :: self.step]
            columns = columns[..., : total.shape[2] - first]
            target = total[..., first : first + columns.shape[2]]
            if self.pooling == "max":
                torch.maximum(target, columns, out=target)
            else:
                target.add_(columns, alpha=weight)
        return self._force(total)


def block_scores(device: str, model: TopkModel, queries: int, keys: int) -> Workload:
    config = model.config
    compressed = (keys - config.kernel) // config.stride + 1
    scores = torch.rand(model.kv_heads, queries, compressed, device=device, dtype=torch.bfloat16)
    out = torch.empty(model.kv_heads, queries, keys // config.block, device=device)
    eager = _EagerBlockScores(scores, out, config, keys)
    baselines: dict[str, Call] = {"strided slices": eager.strided_slices}
    if config.pooling == "max":
        baselines["max_pool1d"] = eager.max_pool
    return Workload(
        shape=data.shape_text(*scores.shape),
        output="out=",
        run=lambda: topk.block_scores(scores, config, max_seqlen_k=keys, out=out),
        baselines=baselines,
        bytes_moved=eager.scores_needed() * scores.itemsize + out.nbytes,
    )


def cases(device: str) -> Iterator[Case]:
    prefill, chunk = (32768, 8192) if device == "cuda" else (8192, 1024)
    lengths = {f"{prefill // 1024}k prefill": (prefill, prefill), "128k chunk": (chunk, 131072)}
    for model in TOPK_MODELS:
        for label, (queries, keys) in lengths.items():
            yield Case(
                "topk.block_scores",
                f"{model.config.pooling}, {label}",
                partial(block_scores, device, model, queries, keys),
            )
