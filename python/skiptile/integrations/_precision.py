"""Which of a model's attention calls run in 8 bits, when the user asks for them."""

from .._checks import Precision

# Each call quantises all of k and v, which a shorter one cannot pay back.
FEWEST_QUERIES_AND_KEYS = 2048


def precision_for(wanted: Precision, queries: int, keys: int) -> Precision:
    """The `precision` of one call. Decode steps and cross-attention to a prompt get None."""
    if wanted is None or queries < FEWEST_QUERIES_AND_KEYS or keys < FEWEST_QUERIES_AND_KEYS:
        return None
    return wanted
