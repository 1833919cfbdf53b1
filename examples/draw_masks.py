"""Draw which keys each query of a spatial and of a temporal head sees, in the original token order.

    python examples/draw_masks.py docs/images/masks.png

Needs matplotlib: `pip install "skiptile[plot]"`.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from skiptile import reference, video

LAYOUT = video.Layout(frames=5, frame_tokens=24, text_tokens=10)
HALF_WIDTH = 20
SINK = 5
TEXT_LENGTH = 6
HIDDEN = "#f4f4f4"
COLORS = {"window": "#2b6cb0", "sink": "#dd8a1e", "text": "#8fbf9f"}


def draw_head(axes: Axes, temporal: bool) -> None:
    window, with_sink = (
        reference.video.mask(
            LAYOUT, temporal=temporal, half_width=HALF_WIDTH, sink=sink, text_length=TEXT_LENGTH
        )
        for sink in (0, SINK)
    )
    is_text = np.arange(LAYOUT.tokens) >= LAYOUT.frames * LAYOUT.frame_tokens
    text = window & (is_text[:, None] | is_text)
    reasons = np.select([text, window, with_sink], [3, 1, 2])
    palette = ListedColormap([HIDDEN, *COLORS.values()])
    axes.imshow(reasons, cmap=palette, vmin=0, vmax=3, interpolation="nearest")

    edges = np.array([*range(0, LAYOUT.tokens, LAYOUT.frame_tokens), LAYOUT.tokens]) - 0.5
    for edge in edges[1:-1]:
        axes.axhline(edge, color="black", linewidth=0.4)
        axes.axvline(edge, color="black", linewidth=0.4)
    middles = (edges[:-1] + edges[1:]) / 2
    labels = [*(f"frame {frame}" for frame in range(LAYOUT.frames)), "text"]
    axes.set_xticks(middles, labels)
    axes.set_yticks(middles, labels)
    axes.tick_params(length=0, labelsize=8)
    axes.set(title="Temporal head" if temporal else "Spatial head", xlabel="key")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, nargs="?", default=Path("docs/images/masks.png"))
    output = parser.parse_args().output
    if not output.parent.is_dir():
        parser.error(f"cannot write {output}: name a file in a folder that exists")

    figure = Figure(figsize=(8.6, 4.8), layout="constrained")
    spatial, temporal = figure.subplots(1, 2, sharey=True)
    draw_head(spatial, temporal=False)
    draw_head(temporal, temporal=True)
    spatial.set_ylabel("query")
    labels = (
        f"window (half_width={HALF_WIDTH})",
        f"sink (sink={SINK})",
        f"text ({TEXT_LENGTH} of {LAYOUT.text_tokens} slots used)",
    )
    patches = [Patch(color=color) for color in COLORS.values()]
    figure.legend(patches, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(output, dpi=110)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
