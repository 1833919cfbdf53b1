"""Measure what sparse attention costs a trained video transformer on your clip, and what it gains.

    python examples/video_quality.py clip.mp4
    python examples/video_quality.py clip.mp4 --frames 16 --layers 4 --densities 0.1
    python examples/video_quality.py clip.mp4 --precision int8 --densities 0.1 1

It runs the encoder of V-JEPA 2 (a download of 1.3 GB) with the band of `skiptile.video` and with
`skiptile.adaptive`, and plots two errors against the speed-up over `attention.dense`:

- A layer's error is that of its attention's output, given the exact model's q, k and v.
- The features' error is that of the encoder's output when every layer is sparse.

Both are |sparse - exact| / |exact|. Times are of attention alone, with its choosing and its report.
The defaults make 32,768 tokens, and each method takes one more pass through the model.
It needs `pip install "skiptile[examples]"`.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, TypeVar

import av
import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor

from skiptile import adaptive, attention, video

MODEL = "facebook/vjepa2-vitl-fpc64-256"
PIXEL_MEAN, PIXEL_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BAND, BY_DENSITY, BY_TOLERANCE = "band, density", "adaptive, density", "adaptive, tolerance"
COLOURS = {BAND: "#c8553d", BY_DENSITY: "#2a78b8", BY_TOLERANCE: "#3a9454"}
ATTENTION_NAME = "video_quality"

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Attended = tuple[Tensor, float, float | None]  # the output, its density and any reported error
Precision = Literal["int8"] | None
T = TypeVar("T")


@dataclass(frozen=True)
class Method:
    family: str
    setting: float
    attend: Callable[[Tensor, Tensor, Tensor], Attended]


@dataclass(frozen=True)
class Layer:
    error: float
    density: float
    reported_error: float | None
    seconds: float
    dense_seconds: float


@dataclass(frozen=True)
class Result:
    family: str
    setting: float
    layers: list[Layer]
    feature_error: float

    @property
    def name(self) -> str:
        return f"{self.family} {self.setting:g}"

    @property
    def errors(self) -> list[float]:
        return [layer.error for layer in self.layers]

    @property
    def speed_up(self) -> float:
        dense_seconds = sum(layer.dense_seconds for layer in self.layers)
        return dense_seconds / sum(layer.seconds for layer in self.layers)


def read_clip(path: Path, frames: int, stride: int, size: int) -> Tensor:
    """[1, frames, 3, size, size], normalised as the model's training data was."""
    pictures = []
    with path.open("rb") as file, av.open(file, "r") as container:
        if not container.streams.video:
            raise ValueError(f"{path} has no video")
        for frame in itertools.islice(container.decode(video=0), 0, frames * stride, stride):
            picture = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1) / 255
            pictures.append(
                torch.nn.functional.interpolate(
                    picture[None], (size, size), mode="bilinear", antialias=True
                )
            )
    if len(pictures) < frames:
        raise ValueError(
            f"{path} has {len(pictures)} frames at --stride {stride}, but --frames is {frames}"
        )
    mean, deviation = torch.tensor([PIXEL_MEAN, PIXEL_DEVIATION])[..., None, None]
    clip: Tensor = (torch.cat(pictures) - mean) / deviation
    return clip[None]


def load_encoder(name: str, size: int, layers: int | None) -> Any:
    # The model takes the width of a frame, for its positions, from crop_size.
    config = transformers.AutoConfig.from_pretrained(name, crop_size=size)
    if config.model_type != "vjepa2":
        raise ValueError(f"{name} is a {config.model_type} model, but must be V-JEPA 2")
    if layers and layers > config.num_hidden_layers:
        raise ValueError(f"--layers is {layers}, but {name} has {config.num_hidden_layers}")
    encoder = transformers.AutoModel.from_pretrained(name, config=config).encoder
    encoder.layer = encoder.layer[:layers]
    return encoder


def token_layout(config: Any, frames: int) -> video.Layout:
    for flag, value, unit in (
        ("--frames", frames, config.tubelet_size),
        ("--size", config.crop_size, config.patch_size),
    ):
        if value % unit:
            raise ValueError(f"{flag} is {value}, but must be a multiple of {unit}")
    return video.Layout(frames // config.tubelet_size, (config.crop_size // config.patch_size) ** 2)


def band_method(layout: video.Layout, density: float, precision: Precision = None) -> Method:
    half_width = video.half_width(layout, density)
    outside = max(layout.tokens - half_width, 0)
    covered = 1 - outside * (outside + 1) / layout.tokens**2  # all but two corners of the square

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Attended:
        out = video.attention(q, k, v, layout, half_width=half_width, precision=precision)
        return out, covered, None

    return Method(BAND, density, attend)


def adaptive_method(family: str, setting: float, precision: Precision = None) -> Method:
    density, tolerance = (setting, None) if family == BY_DENSITY else (None, setting)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Attended:
        out, report = adaptive.attention(
            q, k, v, density=density, tolerance=tolerance, precision=precision, return_report=True
        )
        return out, float(report.density), float(report.error)

    return Method(family, setting, attend)


def encode(encoder: Any, clip: Tensor, dtype: torch.dtype, attend: Attend) -> Tensor:
    """The final features, with `attend` as every layer's attention."""

    def layer_attention(module: Any, *heads_first: Tensor, **options: Any) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2).to(dtype).contiguous() for x in heads_first[:3])
        return attend(q, k, v), None

    transformers.AttentionInterface.register(ATTENTION_NAME, layer_attention)
    encoder.config._attn_implementation = ATTENTION_NAME
    with (
        torch.no_grad(),
        torch.autocast(clip.device.type, enabled=dtype != torch.float32, dtype=dtype),
    ):
        features: Tensor = encoder(clip).last_hidden_state
    return features


def relative_error(result: Tensor, exact: Tensor) -> float:
    # A sum in fp32 over millions of elements would lose digits.
    return float((result.double() - exact.double()).norm() / exact.double().norm())


def timed(
    attend: Callable[[Tensor, Tensor, Tensor], T], q: Tensor, k: Tensor, v: Tensor
) -> tuple[T, float]:
    wait = torch.get_device_module(q.device).synchronize
    wait(q.device)
    start = time.perf_counter()
    result = attend(q, k, v)
    wait(q.device)
    return result, time.perf_counter() - start


def measure(encode_with: Callable[[Attend], Tensor], methods: Sequence[Method]) -> list[Result]:
    layers: list[list[Layer]] = [[] for _ in methods]

    def compare(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        print(f"exact model, layer {len(layers[0])}", file=sys.stderr)
        if not layers[0]:  # first calls pay for loading kernels and starting threads
            attention.dense(q, k, v)
            for method in methods:
                method.attend(q, k, v)
        exact: Tensor
        exact, dense_seconds = timed(attention.dense, q, k, v)
        for method, measured in zip(methods, layers, strict=True):
            (out, density, reported), seconds = timed(method.attend, q, k, v)
            error = relative_error(out, exact)
            measured.append(Layer(error, density, reported, seconds, dense_seconds))
        return exact

    exact_features = encode_with(compare)

    def feature_error(method: Method) -> float:
        print(f"sparse model: {method.family} {method.setting:g}", file=sys.stderr)
        return relative_error(encode_with(lambda *qkv: method.attend(*qkv)[0]), exact_features)

    return [
        Result(method.family, method.setting, measured, feature_error(method))
        for method, measured in zip(methods, layers, strict=True)
    ]


def print_table(results: Sequence[Result]) -> None:
    print(f"{'Method':<26}Density  Speed-up  Mean layer  Worst layer  Features")
    for result in results:
        density = fmean(layer.density for layer in result.layers)
        print(
            f"{result.name:<26}{density:7.3f}{result.speed_up:9.2f}x{fmean(result.errors):12.3f}"
            f"{max(result.errors):13.3f}{result.feature_error:10.3f}"
        )


def plot(results: Sequence[Result], title: str) -> Figure:
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    figure.suptitle(title)
    mean, features, each_layer = (figure.add_subplot(1, 3, at) for at in (1, 2, 3))
    for family, members in itertools.groupby(results, lambda result: result.family):
        group, colour = list(members), COLOURS[family]
        speed_ups = [result.speed_up for result in group]
        for axes, errors in (
            (mean, [fmean(result.errors) for result in group]),
            (features, [result.feature_error for result in group]),
        ):
            axes.plot(speed_ups, errors, "o-", color=colour, label=family)
            for result, point in zip(group, zip(speed_ups, errors, strict=True), strict=True):
                axes.annotate(f"{result.setting:g}", point, (-14, 7), textcoords="offset points")
        for result, dashes in zip(group, itertools.cycle(("-", "--", ":", "-.")), strict=False):
            each_layer.plot(result.errors, f".{dashes}", color=colour, label=result.name)
    speed = "Speed-up of attention over attention.dense"
    mean.set(title="Attention's output, mean over layers", xlabel=speed, ylabel="Relative error")
    features.set(title="Final features", xlabel=speed)
    each_layer.set(title="Attention's output in each layer", xlabel="Layer")
    each_layer.locator_params("x", integer=True)
    for axes in (mean, features, each_layer):
        axes.margins(0.1)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    mean.legend()
    each_layer.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return value


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} must lie in (0, 1]")
    return value


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("clip", type=Path, help="a video file")
    add("--model", default=MODEL, help="a V-JEPA 2 model's name or folder (%(default)s)")
    add("--frames", type=count, default=64, help="how many, from the start (%(default)s)")
    add("--stride", type=count, default=2, help="take one frame in this many (%(default)s)")
    add("--size", type=count, default=512, help="a frame's width and height (%(default)s)")
    add("--layers", type=count, help="stop after this many; by default, all")
    add("--densities", type=share, nargs="+", default=[0.05, 0.1, 0.25], help="%(default)s")
    add("--tolerances", type=share, nargs="*", default=[0.05, 0.1], help="%(default)s")
    add("--precision", choices=["int8"], help="for every method; density 1 then only rounds")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="%(default)s")
    best_device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=["cpu", "cuda"], default=best_device, help="%(default)s")
    add("--output", type=Path, default="video_quality", help="a folder (%(default)s)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    try:
        if options.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("--device is cuda, but PyTorch sees no GPU")
        clip = read_clip(options.clip, options.frames, options.stride, options.size)
        encoder = load_encoder(options.model, options.size, options.layers)
        layout = token_layout(encoder.config, options.frames)
        options.output.mkdir(parents=True, exist_ok=True)
        densities, tolerances = sorted(options.densities), sorted(options.tolerances)
        methods = [
            *(band_method(layout, density, options.precision) for density in densities),
            *(adaptive_method(BY_DENSITY, density, options.precision) for density in densities),
            *(
                adaptive_method(BY_TOLERANCE, tolerance, options.precision)
                for tolerance in tolerances
            ),
        ]
        on_device = encoder.to(options.device), clip.to(options.device)
        results = measure(partial(encode, *on_device, getattr(torch, options.dtype)), methods)
    except (OSError, ValueError, av.FFmpegError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    title = (
        f"{options.model} on {options.clip.name}: {layout.tokens:,} tokens, "
        f"{len(encoder.layer)} layers, {options.dtype}, {options.device}"
    )
    print(title)
    print_table(results)
    document = {"title": title, "methods": [asdict(result) for result in results]}
    (options.output / "results.json").write_text(json.dumps(document, indent=1))
    plot(results, title).savefig(options.output / "error_against_speed.png", dpi=110)
    print(f"The plot and each layer's figures are in {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
