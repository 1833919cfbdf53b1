"""The 2:4 operations in PyTorch, for contiguous matrices whose K is a multiple of 32.

They use comparisons and small tables, which are many times faster than `topk` or `sort` over
groups of four.
"""

import torch
from torch import Tensor


def prune(weight: Tensor, out: Tensor) -> Tensor:
    a, b, c, d = weight.abs().view(-1, 4).unbind(1)
    pairs = (a, b), (a, c), (a, d), (b, c), (b, d), (c, d)
    ab, ac, ad, bc, bd, cd = ((left >= right).view(torch.uint8) for left, right in pairs)
    # An element stays if it wins two of its three comparisons.
    keep = torch.stack([ab + ac + ad > 1, bc + bd > ab, cd >= ac + bc, ad + bd + cd < 2], dim=1)
    return torch.where(keep.view(weight.shape), weight, weight.new_zeros(()), out=out)


def _kept_columns(non_zeros: int) -> list[int]:
    """The two columns stored for a group whose non-zeros are the set bits; [0, 0] for too many."""
    columns = [column for column in range(4) if non_zeros >> column & 1]
    if len(columns) > 2:
        return [0, 0]
    padding = [column for column in (3, 2) if column not in columns]
    return sorted((columns + padding)[:2])


class Format:
    """Reads and writes the portable format. A table's rows are packed into one integer each."""

    def __init__(self, device: str) -> None:
        def table(rows: list[list[int]], packed: torch.dtype) -> Tensor:
            return torch.tensor(rows, dtype=torch.uint8, device=device).view(packed).flatten()

        groups = [_kept_columns(non_zeros) for non_zeros in range(16)]
        self._group_columns = table(groups, torch.int16)
        self._group_nibble = table([[low | high << 2] for low, high in groups], torch.uint8)
        # A byte of meta describes eight columns.
        kept = [[m & 3, m >> 2 & 3, 4 + (m >> 4 & 3), 4 + (m >> 6)] for m in range(256)]
        self._byte_columns = table(kept, torch.int32)
        dropped = [[int(column not in columns) for column in range(8)] for columns in kept]
        self._byte_dropped = table(dropped, torch.int64)

    def compress(self, weight: Tensor, values: Tensor, meta: Tensor) -> tuple[Tensor, Tensor]:
        # The product gathers a group's four flag bytes into four bits of its top byte.
        flags = (weight != 0).view(torch.int32).flatten()
        non_zeros = flags.mul_(0x01020408).bitwise_right_shift_(24)
        nibbles = self._group_nibble.index_select(0, non_zeros)
        columns = self._group_columns.index_select(0, non_zeros).view(torch.uint8)
        torch.gather(weight.view(-1, 4), 1, columns.view(-1, 2).long(), out=values.view(-1, 2))
        torch.add(nibbles[0::2], nibbles[1::2], alpha=16, out=meta.view(torch.uint8).flatten())
        if not nibbles.all():
            raise ValueError("a group has more than two non-zeros")
        return values, meta

    def decompress(self, values: Tensor, meta: Tensor, out: Tensor) -> Tensor:
        columns = self._look_up(self._byte_columns, meta).view(torch.uint8).view(-1, 4)
        out.zero_().view(-1, 8).scatter_(1, columns.long(), values.view(-1, 4))
        return out

    def mask_(self, weight: Tensor, meta: Tensor) -> Tensor:
        dropped = self._look_up(self._byte_dropped, meta).view(torch.bool)
        return weight.masked_fill_(dropped.view(weight.shape), 0)

    @staticmethod
    def _look_up(table: Tensor, meta: Tensor) -> Tensor:
        return table.index_select(0, meta.view(torch.uint8).flatten().int())
