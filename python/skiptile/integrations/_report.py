"""What each attention layer has run since adaptive attention was enabled."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from ... import adaptive


class Row(NamedTuple):
    """`density` and `error` are means over the calls that are not among the `exact` ones."""

    layer: str
    calls: int
    density: float
    error: float
    exact: dict[str, int]  # calls, by the reason that they were exact


def reasons_in_words(exact: dict[str, int]) -> str:
    return ", ".join(f"{reason}: {calls}" for reason, calls in exact.items())


class Table(tuple[Row, ...]):
    """Rows that print as a table."""

    def __repr__(self) -> str:
        width = max(len(name) for name in ("layer", *(row.layer for row in self)))
        lines = [f"{'layer':{width}}  calls  density   error  exact calls"]
        lines += (
            f"{row.layer:{width}}  {row.calls:5}  {row.density:7.3f}  {row.error:6.4f}  "
            + reasons_in_words(row.exact)
            for row in self
        )
        return "\n".join(line.rstrip() for line in lines)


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
