"""Shows how far a long step has come, on standard error."""

import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")

_LINES_IN_A_LOG = 4


def track(items: Collection[Item], label: str) -> Iterator[Item]:
    """A bar on a terminal, and a few plain lines anywhere else."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=console, transient=True) as progress:
            yield from progress.track(items, description=label)
        return
    total = len(items)
    for done, item in enumerate(items, start=1):
        yield item
        if done * _LINES_IN_A_LOG // total > (done - 1) * _LINES_IN_A_LOG // total:
            print(f"{label}: {done}/{total}", file=sys.stderr)
