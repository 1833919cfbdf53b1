"""Video attention over the ranks of a process group (Ulysses). See docs/distributed.md.

Messages keep tokens outermost. What a rank receives from all the others is then one whole sequence
as it lies, and its result is already in the order in which it is sent back.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _checks, video
from .._arrays import shape_of
from .._checks import Precision

__all__ = ["token_slice", "video_attention"]

_ATTENTION = "distributed.video_attention"


def _rank_and_size(operation: str, group: dist.ProcessGroup | None) -> tuple[int, int]:
    if not dist.is_initialized():
        raise RuntimeError(f"{operation}: call torch.distributed.init_process_group first")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"{operation}: this process is not in the group, but must be")
    return rank, dist.get_world_size(group)


def _shares(total: int, ranks: int) -> list[int]:
    """As even as can be, with the larger ones first."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def _slice_of(shares: Sequence[int], rank: int) -> slice:
    return slice(sum(shares[:rank]), sum(shares[: rank + 1]))


def token_slice(layout: video.Layout, *, group: dist.ProcessGroup | None = None) -> slice:
    """The tokens that this rank holds: its part in `torch.tensor_split` of the whole sequence."""
    _checks.instance("distributed.token_slice", "layout", layout, video.Layout)
    rank, ranks = _rank_and_size("distributed.token_slice", group)
    return _slice_of(_shares(layout.tokens, ranks), rank)


def _check_shape(name: str, x: Tensor, needed: tuple[int, ...]) -> None:
    if x.shape != needed:
        raise ValueError(
            f"{_ATTENTION}: {name} has shape {list(x.shape)}, but this rank needs {list(needed)}"
        )


def _check_shards(q: Tensor, k: Tensor, v: Tensor, own_tokens: int) -> None:
    """What packing the three into one message would hide from `video.attention`."""
    shards = {"q": q, "k": k, "v": v}
    for name, x in shards.items():
        _checks.instance(_ATTENTION, name, x, Tensor)
        shape_of(_ATTENTION, name, x, 4)
    batch, _, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    for name, x in shards.items():
        _check_shape(name, x, (batch, own_tokens, heads if name == "q" else kv_heads, head_dim))
        if x.dtype != q.dtype:
            raise TypeError(f"{_ATTENTION}: {name} has dtype {x.dtype}, but q has {q.dtype}")
        if x.device != q.device:
            raise ValueError(f"{_ATTENTION}: {name} is on {x.device}, but q is on {q.device}")
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{_ATTENTION}: {name} requires a gradient, but skiptile has no backward pass; "
                "call it under torch.no_grad()"
            )
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{_ATTENTION}: k has {kv_heads} heads, which must divide q's {heads}")


class _Exchange:
    """The all-to-all between shards of tokens and shards of heads, in both directions."""

    def __init__(self, tokens: int, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank, self.ranks = _rank_and_size(_ATTENTION, group)
        self._token_shares = _shares(tokens, self.ranks)
        self.own_tokens = self._token_shares[self.rank]

    def _by_rank(self, like: Tensor, head_shares: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """A flat buffer of own tokens, and each rank's [batch, tokens, heads, head_dim] in it."""
        batch, _, _, head_dim = like.shape
        shapes = [(self.own_tokens, batch, heads, head_dim) for heads in head_shares]
        sizes = [math.prod(shape) for shape in shapes]
        buffer = like.new_empty(sum(sizes))
        parts = zip(buffer.split(sizes), shapes, strict=True)
        return buffer, [part.view(shape).transpose(0, 1) for part, shape in parts]

    def _sizes_by_tokens(self, sequence: Tensor) -> list[int]:
        batch, _, heads, head_dim = sequence.shape
        return [tokens * batch * heads * head_dim for tokens in self._token_shares]

    def empty_sequence(self, like: Tensor, heads: int) -> Tensor:
        """[batch, all tokens, heads, head_dim], with the tokens outermost in memory."""
        batch, _, _, head_dim = like.shape
        return like.new_empty(sum(self._token_shares), batch, heads, head_dim).transpose(0, 1)

    def to_heads(self, pieces: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Sends `pieces[r]` to rank r in one message, and returns all tokens of this rank's."""
        like = pieces[0][0]
        heads = [[piece.shape[2] for piece in for_rank] for for_rank in pieces]
        sent, parts = self._by_rank(like, [sum(counts) for counts in heads])
        for part, for_rank, counts in zip(parts, pieces, heads, strict=True):
            for target, piece in zip(part.split(counts, dim=2), for_rank, strict=True):
                target.copy_(piece)
        sequence = self.empty_sequence(like, sum(heads[self.rank]))
        sizes = self._sizes_by_tokens(sequence), [part.numel() for part in parts]
        dist.all_to_all_single(sequence.transpose(0, 1).view(-1), sent, *sizes, group=self._group)
        received: Sequence[Tensor] = sequence.split(heads[self.rank], dim=2)
        return received

    def to_tokens(self, sequence: Tensor, head_shares: Sequence[int]) -> Tensor:
        """All heads of this rank's tokens, from each rank's `empty_sequence`."""
        received, parts = self._by_rank(sequence, head_shares)
        sizes = [part.numel() for part in parts], self._sizes_by_tokens(sequence)
        sent = sequence.transpose(0, 1).view(-1)
        dist.all_to_all_single(received, sent, *sizes, group=self._group)
        return torch.cat(parts, dim=2)


def video_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: video.Layout,
    *,
    half_width: int,
    sink: int = 0,
    text_lengths: Tensor | None = None,
    head_kinds: Tensor | None = None,
    scale: float | None = None,
    samples: int = 64,
    seed: int = 0,
    precision: Precision = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """This rank's tokens of `video.attention` over the whole sequence.

    q, k and v are [batch, tokens, heads, head_dim], with the tokens of `token_slice` and all heads.
    Every rank of `group` must call this, with the same other arguments: they describe the whole
    sequence, as for `video.attention`.
    """
    _checks.instance(_ATTENTION, "layout", layout, video.Layout)
    _checks.precision(_ATTENTION, precision)
    exchange = _Exchange(layout.tokens, group)
    _check_shards(q, k, v, exchange.own_tokens)
    batch, _, heads, _ = q.shape
    kv_heads = k.shape[2]
    kv_shares = _shares(kv_heads, exchange.ranks)
    q_shares = [share * heads // max(kv_heads, 1) for share in kv_shares]
    if head_kinds is not None:
        _checks.instance(_ATTENTION, "head_kinds", head_kinds, Tensor)
        _check_shape("head_kinds", head_kinds, (batch, heads))
        head_kinds = head_kinds[:, _slice_of(q_shares, exchange.rank)]

    pieces = q.split(q_shares, dim=2), k.split(kv_shares, dim=2), v.split(kv_shares, dim=2)
    own_q, own_k, own_v = exchange.to_heads(list(zip(*pieces, strict=True)))
    # A rank with no heads calls it too, so that a bad option raises on every rank.
    out = video.attention(
        own_q,
        own_k,
        own_v,
        layout,
        half_width=half_width,
        sink=sink,
        text_lengths=text_lengths,
        head_kinds=head_kinds,
        scale=scale,
        samples=samples,
        seed=seed,
        precision=precision,
        out=exchange.empty_sequence(q, own_q.shape[2]),
    )
    return exchange.to_tokens(out, q_shares)
