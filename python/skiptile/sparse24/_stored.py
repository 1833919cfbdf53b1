"""Reads a checkpoint's tensors, in whichever format it keeps its 2:4 weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .._arrays import dtype_name
from ._files import read_tensors
from ._format import decompress
from ._module import FP8

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, FP8)
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_UNUSED_GROUP_BITS = 0b1100
_NIBBLE_OF_BITS = {0b0011: 0x4, 0b0101: 0x8, 0b0110: 0x9, 0b1001: 0xC, 0b1010: 0xD, 0b1100: 0xE}


@dataclass(frozen=True)
class Stored:
    """A tensor of a file, or the several tensors that stand for one weight."""

    file: Path
    name: str  # of `data`, in the file
    data: torch.Tensor  # the values, if there is a `meta`
    meta: torch.Tensor | None = None
    scale: torch.Tensor | None = None  # for fp8: fp32 [N]

    @property
    def shape(self) -> list[int]:
        """The shape of the dense tensor."""
        shape = list(self.data.shape)
        return shape if self.meta is None else [shape[0], 2 * shape[1]]

    def unscaled(self) -> torch.Tensor:
        return self.data if self.meta is None else decompress(self.data, self.meta)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        if self.scale is None:
            return self.unscaled().to(dtype)
        return (self.unscaled().float() * self.scale[:, None]).to(dtype)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}: tensor '{self.name}' {problem}")

    def require_shape(self, *shapes: list[int]) -> None:
        if self.shape not in shapes:
            verb = "has" if self.meta is None else "holds a weight of"
            wanted = " or ".join(map(str, shapes))
            raise self.error(f"{verb} shape {self.shape}, but must have shape {wanted}")

    def require_dtype(self, dtypes: Sequence[torch.dtype]) -> None:
        if self.data.dtype not in dtypes:
            wanted = " or ".join(map(dtype_name, dtypes))
            raise self.error(f"has dtype {dtype_name(self.data.dtype)}, but must be {wanted}")


def _take(tensors: dict[str, Stored], name: str, partner: Stored) -> Stored:
    if name not in tensors:
        raise partner.error(f"needs tensor '{name}', which is missing")
    return tensors.pop(name)


def _dense_shape(values: Stored) -> tuple[int, int]:
    values.require_dtype(WEIGHT_DTYPES)
    if len(values.shape) != 2 or values.shape[1] % 2:
        raise values.error(
            f"has shape {values.shape}, but must have shape [N, K / 2], with K a multiple of 4"
        )
    return values.shape[0], 2 * values.shape[1]


def _with_scale(weight: Stored, scale: Stored) -> Stored:
    rows = weight.shape[0]
    scale.require_dtype(_SCALE_DTYPES)
    scale.require_shape([rows], [rows, 1], [1], [])
    return replace(weight, scale=scale.data.float().reshape(-1).expand(rows).contiguous())


def _take_portable(tensors: dict[str, Stored], prefix: str) -> Stored:
    values, meta = tensors.pop(prefix + "values"), tensors.pop(prefix + "meta")
    rows, columns = _dense_shape(values)
    meta.require_dtype((torch.int32, torch.uint32))
    meta.require_shape([rows, (columns + 31) // 32])
    try:
        decompress(values.data, meta.data)
    except ValueError as error:
        raise meta.error(str(error).removeprefix("sparse24.decompress: meta ")) from None
    weight = replace(values, meta=meta.data.view(torch.int32))
    if values.data.dtype != FP8:
        return weight
    return _with_scale(weight, _take(tensors, prefix + "scale", values))


def _meta_of_bitmask(bitmask: Stored, columns: int) -> torch.Tensor:
    rows, groups = bitmask.shape[0], columns // 4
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


def _take_bitmask(tensors: dict[str, Stored], prefix: str) -> Stored:
    """The sparse-24-bitmask format of compressed-tensors."""
    values = tensors.pop(prefix + "compressed")
    bitmask, shape = (_take(tensors, prefix + name, values) for name in ("bitmask", "shape"))
    rows, columns = _dense_shape(values)
    if (stated := shape.data.flatten()[:3].tolist()) != [rows, columns]:
        raise shape.error(f"says {stated}, but '{values.name}' has shape {values.shape}")
    bitmask.require_dtype((torch.uint8,))
    bitmask.require_shape([rows, (columns + 7) // 8])
    return replace(values, meta=_meta_of_bitmask(bitmask, columns))


def _prefixes(tensors: dict[str, Stored], last_part: str) -> list[str]:
    names = [name for name in tensors if name.rpartition(".")[2] == last_part]
    return [name.removesuffix(last_part) for name in names]


def read_checkpoint(path: Path) -> dict[str, Stored]:
    """Every tensor, checked, under the name that it has in a dense model's state dict."""
    tensors = {name: Stored(file, name, data) for file, name, data in read_tensors(path)}
    portable = [prefix for prefix in _prefixes(tensors, "values") if prefix + "meta" in tensors]
    bitmasked = _prefixes(tensors, "compressed")
    for take, prefixes in ((_take_portable, portable), (_take_bitmask, bitmasked)):
        for prefix in prefixes:
            weight = take(tensors, prefix)
            if tensors.setdefault(prefix + "weight", weight) is not weight:
                raise weight.error(f"and tensor '{prefix}weight' are the same weight twice")
    for prefix in _prefixes(tensors, "weight"):
        weight = tensors[prefix + "weight"]
        if weight.data.dtype == FP8 and weight.scale is None and len(weight.shape) == 2:
            scale = _take(tensors, prefix + "weight_scale", weight)
            tensors[prefix + "weight"] = _with_scale(weight, scale)
            tensors.pop(prefix + "input_scale", None)  # SparseLinear measures each token's own
    return tensors


def missing_tensor(path: Path, tensors: dict[str, Stored], name: str) -> ValueError:
    """The error for a tensor that a model needs and `tensors` lacks."""
    if name.rpartition(".")[2] == "weight":
        prefix = name.removesuffix("weight")
        for found, lost in (("values", "meta"), ("meta", "values"), ("bitmask", "compressed")):
            if prefix + found in tensors:
                return tensors[prefix + found].error(
                    f"needs tensor '{prefix}{lost}', which is missing"
                )
    return ValueError(f"{path}: tensor '{name}' is missing, but the model needs it")
