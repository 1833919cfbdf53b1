"""What each attention layer has run since adaptive attention was enabled."""

from collections import Counter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import adaptive

_AnyRow = TypeVar("_AnyRow", bound=tuple[Any, ...])
_FORMATS = {"calls": "5", "density": "7.3f", "error": "6.4f", "decode_steps": "12"}


class Row(NamedTuple):
    """`density` and `error` are means over the calls that are not among the `exact` ones."""

    layer: str
    calls: int
    density: float
    error: float
    exact: dict[str, int]  # calls, by the reason that they were exact


def reasons_in_words(exact: dict[str, int]) -> str:
    return ", ".join(f"{reason}: {calls}" for reason, calls in exact.items())


class Table(tuple[_AnyRow, ...]):
    """Rows that print as a table. They have the fields of `Row`, and perhaps `decode_steps`."""

    def __repr__(self) -> str:
        rows: tuple[Any, ...] = self
        fields = [name for name in (rows[0] if rows else Row)._fields if name in _FORMATS]
        width = max(len(name) for name in ("layer", *(row.layer for row in rows)))
        titles = (name.replace("_", " ").rjust(len(format(0, _FORMATS[name]))) for name in fields)
        lines = [["layer".ljust(width), *titles, "exact calls"]]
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
