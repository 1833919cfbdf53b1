"""The errors that a command prints as one line."""

from .._tools.errors import UsageError, summarize

__all__ = ["UsageError", "is_out_of_memory", "summarize"]


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, PyTorch and safetensors have no exception class for it."""
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(
        phrase in text for phrase in ("out of memory", "allocate memory", "bad_alloc")
    )
