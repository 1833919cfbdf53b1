"""The benchmark's speed-ups as a chart."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UsageError

_SUFFIXES = (".png", ".svg", ".pdf")
_FASTER, _SLOWER = "#2a78b8", "#c8553d"


def check_possible(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"cannot draw {path}: its name must end in one of {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib; install it with `pip install matplotlib`")


def speed_ups(document: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """Each row's ratio to each baseline. A group's geometric means stand in for its cases."""
    means = {group["group"]: group["vs_baselines"] for group in document["geometric_means"]}
    rows = {
        case["group"] or case["name"]: means.get(case["group"], case["vs_baselines"])
        for case in document["cases"]
    }
    return {name: ratios for name, ratios in rows.items() if ratios}


def draw(document: Mapping[str, Any], path: Path) -> None:
    """`document` is what `--json` writes."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    rows = speed_ups(document)
    if not rows:
        raise UsageError(f"cannot draw {path}: no case was timed beside a baseline")
    figure = Figure(figsize=(6, 0.3 * len(rows) + 0.4))
    axes = figure.add_axes((0, 0, 1, 1))
    for row, ratios in enumerate(rows.values()):
        ranked = sorted(ratios.items(), key=lambda pair: pair[1])
        least, most = ranked[0][1], ranked[-1][1]
        colour = _FASTER if least >= 1 else _SLOWER
        axes.barh(row, max(most, 1) - 1, left=1, height=0.7, color=_FASTER, alpha=0.3)
        axes.barh(row, least - 1, left=1, height=0.7, color=colour)
        ends = {f"{ratio:.2f}x": name for name, ratio in (ranked[0], ranked[-1])}
        label = "; ".join(f"{ratio} {name}" for ratio, name in ends.items())
        axes.annotate(
            label, (max(most, 1), row), (5, 0), textcoords="offset points", va="center", size=9
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(2))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("Speed-up over the fastest baseline (solid) and the slowest (pale)")
    axes.set_title(f"skiptile on {document['device_name']}, PyTorch {document['pytorch']}")
    figure.savefig(path, dpi=110, bbox_inches="tight")
