"""Reads a checkpoint's tensors, in whichever format it keeps its 2:4 weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .._arrays import dtype_name
from ._bitmask import meta_of_bitmask, scatter
from ._convert import compress_if_sparse
from ._files import read_tensors
from ._format import decompress
from ._module import FP8

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, FP8)
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# For activations and the KV cache in fp8. SparseLinear scales each token for itself, and the cache
# keeps the model's dtype.
_ACTIVATION_SCALES = {
    f"{activation}_{kind}"
    for activation in ("input", "output", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "zero_point")
}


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

    def meta_error(self, error: ValueError) -> ValueError:
        """An operation's complaint about `meta`, with the name that it has in the file."""
        meta = replace(self, name=self.name.removesuffix("values") + "meta")
        return meta.error(str(error).partition(": meta ")[2] or str(error))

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
    weight = replace(values, meta=meta.data.view(torch.int32))
    if values.data.dtype != FP8:
        return weight
    return _with_scale(weight, _take(tensors, prefix + "scale", values))


def _take_bitmask(tensors: dict[str, Stored], prefix: str) -> Stored:
    """The sparse-bitmask or sparse-24-bitmask format of compressed-tensors."""
    values = tensors.pop(prefix + "compressed")
    bitmask, shape = (_take(tensors, prefix + name, values) for name in ("bitmask", "shape"))
    if values.data.ndim == 1:
        dense = scatter(values, bitmask, shape, _take(tensors, prefix + "row_offsets", values))
        # Compressed again at once, so that the dense weights are not all held together.
        may_be_sparse = dense.ndim == 2 and dense.shape[1] % 4 == 0 and dense.dtype in WEIGHT_DTYPES
        pair = compress_if_sparse(dense) if may_be_sparse else None
        return replace(values, data=pair[0], meta=pair[1]) if pair else replace(values, data=dense)
    rows, columns = _dense_shape(values)
    if (stated := shape.data.flatten()[:3].tolist()) != [rows, columns]:
        raise shape.error(f"says {stated}, but '{values.name}' has shape {values.shape}")
    return replace(values, meta=meta_of_bitmask(bitmask, rows, columns))


def _prefixes(tensors: dict[str, Stored], last_part: str) -> list[str]:
    names = [name for name in tensors if name.rpartition(".")[2] == last_part]
    return [name.removesuffix(last_part) for name in names]


def _put(tensors: dict[str, Stored], name: str, joined: Stored) -> None:
    if tensors.setdefault(name, joined) is not joined:
        raise joined.error(f"and tensor '{name}' are the same weight twice")


def join_portable(tensors: dict[str, Stored]) -> None:
    """Replace each `values`, `meta` and `scale` with one `weight`. No nibble is checked."""
    for prefix in _prefixes(tensors, "values"):
        if prefix + "meta" in tensors:
            _put(tensors, prefix + "weight", _take_portable(tensors, prefix))


def _join_bitmasks(tensors: dict[str, Stored]) -> None:
    prefixes = _prefixes(tensors, "compressed")
    # Before 0.9, compressed-tensors compressed every tensor, and kept the whole of its name.
    has_whole_names = any(f".{prefix}".endswith(".weight.") for prefix in prefixes)
    for prefix in prefixes:
        name = prefix.removesuffix(".") if has_whole_names else prefix + "weight"
        _put(tensors, name, _take_bitmask(tensors, prefix))


def _join_scales(tensors: dict[str, Stored]) -> None:
    for prefix in _prefixes(tensors, "weight"):
        weight = tensors[prefix + "weight"]
        if weight.data.dtype == FP8 and weight.scale is None and len(weight.shape) == 2:
            scale = _take(tensors, prefix + "weight_scale", weight)
            tensors[prefix + "weight"] = _with_scale(weight, scale)
            zero_point = tensors.pop(prefix + "weight_zero_point", None)
            if zero_point and zero_point.dense(torch.float32).any():
                raise zero_point.error("is not zero, but fp8 weights must be symmetric")


def read_checkpoint(path: Path, needed: Iterable[str] = ()) -> dict[str, Stored]:
    """Every tensor, checked, under the name that it has in a dense model's state dict.

    The scales of activations are left out, unless a `needed` name ends as theirs does.
    """
    tensors = {name: Stored(file, name, data) for file, name, data in read_tensors(path)}
    join_portable(tensors)
    for stored in tensors.values():
        try:
            stored.unscaled()
        except ValueError as error:
            raise stored.meta_error(error) from None
    _join_bitmasks(tensors)
    _join_scales(tensors)
    unused = _ACTIVATION_SCALES - {name.rpartition(".")[2] for name in needed}
    return {name: one for name, one in tensors.items() if name.rpartition(".")[2] not in unused}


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
