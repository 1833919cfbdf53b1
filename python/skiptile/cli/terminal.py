"""The look that the commands' tables share."""

from collections.abc import Collection

from rich import box
from rich.console import Console
from rich.table import Table

# rich would squeeze redirected output into 80 columns, which splits rows for grep.
_REDIRECTED_WIDTH = 240


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means that an operation failed


def console() -> Console:
    """Standard output. Markup is off, because shapes and file names contain brackets."""
    result = _Console(markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = _REDIRECTED_WIDTH
    return result


def table(*headings: str, numeric: Collection[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        if heading in numeric:
            result.add_column(heading, justify="right", no_wrap=True)
        else:
            result.add_column(heading, overflow="fold")
    return result
