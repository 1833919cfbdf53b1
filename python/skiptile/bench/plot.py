"""The benchmark's speed-ups as a chart."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._tools.errors import UsageError

_SUFFIXES = (".png", ".svg", ".pdf")
_FASTER, _SLOWER = "#2a78b8", "#c8553d"
_RIVALS_IN_A_LABEL = 2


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


def _closest_rivals(ratios: Mapping[str, float]) -> list[tuple[str, float]]:
    """The fastest baselines first, each library in its best form alone."""
    best: dict[str, tuple[str, float]] = {}
    for name, ratio in sorted(ratios.items(), key=lambda pair: pair[1]):
        best.setdefault(name.split()[0], (name, ratio))
    return list(best.values())[:_RIVALS_IN_A_LABEL]


def draw(document: Mapping[str, Any], path: Path) -> None:
    """`document` is what `--json` writes."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    rows = {name: _closest_rivals(ratios) for name, ratios in speed_ups(document).items()}
    if not rows:
        raise UsageError(f"cannot draw {path}: no case was timed beside a baseline")
    figure = Figure(figsize=(4, 0.27 * len(rows) + 0.4))
    axes = figure.add_axes((0, 0, 1, 1))
    for row, [(_, ratio), *_] in enumerate(rows.values()):
        axes.barh(row, ratio - 1, left=1, height=0.7, color=_FASTER if ratio >= 1 else _SLOWER)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(2))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    labels = [
        "; ".join(f"{ratio:.2f}x {name}" for name, ratio in rivals) for rivals in rows.values()
    ]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(rows)), labels, size=9)
    right.tick_params(right=False)
    right.spines[:].set_visible(False)
    axes.set_xlabel("Speed-up over the fastest baseline")
    axes.set_title(f"skiptile on {document['device_name']}, PyTorch {document['pytorch']}")
    # Text is drawn a little wider than it was measured.
    figure.savefig(path, dpi=110, bbox_inches="tight", pad_inches=0.3)
