"""Decodes compressed-tensors' two formats, in which a bit says whether each element is stored."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from ._stored import Stored

_UNUSED_GROUP_BITS = 0b1100
_NIBBLE_OF_BITS = {0b0011: 0x4, 0b0101: 0x8, 0b0110: 0x9, 0b1001: 0xC, 0b1010: 0xD, 0b1100: 0xE}


def meta_of_bitmask(bitmask: "Stored", rows: int, columns: int) -> torch.Tensor:
    """For sparse-24-bitmask, which stores exactly two elements of each group."""
    bitmask.require_dtype((torch.uint8,))
    bitmask.require_shape([rows, (columns + 7) // 8])
    groups = columns // 4
    bits = torch.stack([bitmask.data & 15, bitmask.data >> 4], dim=2).flatten(1)[:, :groups]
    bits = torch.nn.functional.pad(bits, (0, -groups % 8), value=_UNUSED_GROUP_BITS)
    nibbles = bits.new_tensor([_NIBBLE_OF_BITS.get(four, 0) for four in range(16)])[bits.int()]
    if not nibbles.all():
        row, group = divmod(int(nibbles.argmin()), nibbles.shape[1])
        raise bitmask.error(
            f"keeps {int(bits[row, group]).bit_count()} of the four columns at row {row}, "
            f"column {4 * group}, but must keep 2"
        )
    pairs = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(rows, (groups + 7) // 8)


def scatter(
    values: "Stored", bitmask: "Stored", shape: "Stored", row_offsets: "Stored"
) -> torch.Tensor:
    """For sparse-bitmask, which stores the non-zeros of any tensor in one run."""
    sizes = shape.data.tolist()
    if shape.data.ndim != 1 or not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise shape.error("must be a list of sizes")
    *rows, columns = sizes or [1]
    bitmask.require_dtype((torch.uint8,))
    if bitmask.data.ndim == 0 and not sizes:  # that of a single number
        packed = bitmask.data.reshape(1)
    elif bitmask.shape == [*rows, (columns + 7) // 8]:
        packed = bitmask.data
    else:
        raise shape.error(f"says {sizes}, but '{bitmask.name}' has shape {bitmask.shape}")
    bits = packed.unsqueeze(-1) >> torch.arange(8, dtype=torch.uint8) & 1
    kept = bits.flatten(-2)[..., :columns].bool()
    counts = kept.sum(-1)
    if values.shape != [total := int(counts.sum())]:
        raise values.error(f"has shape {values.shape}, but '{bitmask.name}' keeps {total} elements")
    if row_offsets.data.tolist() != (counts.cumsum(0) - counts).tolist():
        raise row_offsets.error(f"does not agree with '{bitmask.name}'")
    # PyTorch does not scatter fp8.
    data = values.data.view(torch.uint8) if values.data.itemsize == 1 else values.data
    return (
        data.new_zeros(kept.shape).masked_scatter_(kept, data).view(values.data.dtype).view(sizes)
    )
