"""Reference for `skiptile.topk.nsa`, on one sequence."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import topk
from .attention import masked

if TYPE_CHECKING:
    from ..topk import Config


def branches(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    k_compressed: ArrayLike,
    v_compressed: ArrayLike,
    config: "Config",
    *,
    window: int = 512,
    k_window: ArrayLike | None = None,
    v_window: ArrayLike | None = None,
    scale: float | None = None,
) -> NDArray[np.float64]:
    """[queries, heads, 3, channels]: what the gates weigh."""
    q, k = np.asarray(q), np.asarray(k)
    positions = np.arange(len(k) - len(q), len(k))[:, None]

    def attend(keys: Any, values: Any, sees: Callable[[Any], Any]) -> NDArray[np.float64]:
        seen = sees(np.arange(len(keys)))
        keys, values = np.asarray(keys)[None], np.asarray(values)[None]
        return np.asarray(
            masked(q[None], keys, values, lambda _, __, rows: seen[rows], scale=scale).out[0]
        )

    compressed = attend(
        k_compressed, v_compressed, lambda j: config.stride * j + config.kernel - 1 <= positions
    )
    selected = topk.attention(q, k, v, config, compressed=(k_compressed, [0]), scale=scale).out
    recent = attend(
        k if k_window is None else k_window,
        v if v_window is None else v_window,
        lambda key: (key <= positions) & (key > positions - window),
    )
    return np.stack([compressed, selected, recent], axis=2)
