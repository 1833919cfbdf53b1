"""What each attention layer has run since adaptive attention was enabled."""

from collections import Counter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import adaptive
from .._checks import Precision

_AnyRow = TypeVar("_AnyRow", bound=tuple[Any, ...])
_FORMATS = {"calls": "5", "density": "7.3f", "error": "6.4f", "decode_steps": "12"}
_IN_8_BITS = " (int8)"


class Row(NamedTuple):
    """`density` and `error` are means over the calls that are not among the `exact` ones."""

    layer: str
    calls: int
    density: float
    error: float
    exact: dict[str, int]  # dense calls by their reason, which ends in "(int8)" if they rounded


def reasons_in_words(exact: dict[str, int]) -> str:
    return ", ".join(f"{reason}: {calls}" for reason, calls in exact.items())


class Table(tuple[_AnyRow, ...]):
    """Rows that print as a table. They have the fields of `Row`, and perhaps `decode_steps`."""

    def __repr__(self) -> str:
        rows: tuple[Any, ...] = self
        fields = [name for name in (rows[0] if rows else Row)._fields if name in _FORMATS]
        width = max(len(name) for name in ("layer", *(row.layer for row in rows)))
        titles = (name.replace("_", " ").rjust(len(format(0, _FORMATS[name]))) for name in fields)
        rounded = any(reason.endswith(_IN_8_BITS) for row in rows for reason in row.exact)
        lines = [["layer".ljust(width), *titles, "dense calls" if rounded else "exact calls"]]
        for row in rows:
            figures = (format(getattr(row, name), _FORMATS[name]) for name in fields)
            lines.append([row.layer.ljust(width), *figures, reasons_in_words(row.exact)])
        return "\n".join("  ".join(cells).rstrip() for cells in lines)


class Tally:
    """One layer's calls. Its sums stay on their device until they are read."""

    def __init__(self) -> None:
        self.exact: Counter[str] = Counter()
        self._adaptive_calls = 0
        self._sums: Tensor | None = None

    @property
    def has_measured(self) -> bool:
        return self._sums is not None

    def add_dense(self, reason: str, precision: Precision) -> None:
        self.exact[reason if precision is None else reason + _IN_8_BITS] += 1

    def add(self, report: adaptive.Report) -> None:
        means = torch.stack([torch.as_tensor(figure) for figure in report]).mean(dim=1)
        self._sums = means if self._sums is None else self._sums.to(means.device) + means
        self._adaptive_calls += 1

    def row(self, layer: str) -> Row:
        density, error = 1.0, 0.0
        if self._sums is not None:
            density, error = (total / self._adaptive_calls for total in self._sums.tolist())
        calls = self._adaptive_calls + self.exact.total()
        return Row(layer, calls, density, error, dict(self.exact))
