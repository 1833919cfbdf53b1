"""The `skiptile` command. It exits with 0, 1 if an operation failed, or 2 if it could not start."""

import argparse
import importlib.util
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from .._arrays import HAS_TORCH
from . import demo, info
from .errors import UsageError, is_out_of_memory, summarize

__all__ = ["main"]

_INTERRUPTED = 130  # what a shell reports for Ctrl-C
_CLOSED_PIPE = 141  # and for a reader that has gone, such as `head`


def _info(options: argparse.Namespace) -> int:
    return info.run(as_json=options.json)


def _demo(options: argparse.Namespace) -> int:
    return demo.run(options.device, options.tensors)


def _bench(options: argparse.Namespace) -> int:
    if not HAS_TORCH:
        raise UsageError("needs PyTorch for its baselines; install it with `pip install torch`")
    from . import bench

    if options.list:
        return bench.list_cases(options.device, options.only, options.tensors)
    return bench.run(
        options.device,
        options.only,
        options.skip_baseline,
        options.json,
        options.tensors,
        options.plot,
    )


def _prune(options: argparse.Namespace) -> int:
    if not HAS_TORCH or importlib.util.find_spec("transformers") is None:
        raise UsageError(
            "needs PyTorch and transformers; install them with `pip install torch transformers`"
        )
    from . import prune

    return prune.run(
        options.model,
        options.output,
        method=options.method or ("wanda" if options.calibration else "magnitude"),
        calibration_file=options.calibration,
        eval_file=options.eval,
        window=options.window,
        skip=options.skip,
        requested_device=options.device,
        samples=options.samples,
        epochs=options.epochs,
    )


def _device(text: str) -> str:
    if not re.fullmatch("cpu|cuda(:[0-9]{1,4})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="skiptile",
        description="Kernels for sparse, long-context and multimodal transformer inference.",
    )
    parser.add_argument("--version", action="version", version=f"skiptile {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    on_device = argparse.ArgumentParser(add_help=False)
    on_device.add_argument(
        "--device", type=_device, help="cpu, cuda or cuda:N; default: the GPU if there is one"
    )

    command = commands.add_parser("info", help="show what this build can run on this machine")
    command.add_argument("--json", action="store_true", help="print it as JSON")
    command.set_defaults(run=_info)

    command = commands.add_parser(
        "demo", parents=[on_device], help="run every operation and check it against the reference"
    )
    command.add_argument(
        "--tensors",
        type=Path,
        metavar="FILE",
        help="a safetensors file of q, k, v and weight, as examples/capture.py writes; "
        "default: seeded random tensors",
    )
    command.set_defaults(run=_demo)

    command = commands.add_parser(
        "bench", parents=[on_device], help="time model shapes against a copy and against PyTorch"
    )
    command.add_argument(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="run the cases whose name contains a pattern, such as rope or 'place*wan'",
    )
    command.add_argument("--list", action="store_true", help="name the cases, and run none")
    command.add_argument(
        "--skip-baseline",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="leave out the baselines whose name contains a pattern, such as flex, "
        "which is slow to compile",
    )
    command.add_argument(
        "--tensors",
        type=Path,
        metavar="FILE",
        help="add topk.attention on a file that examples/capture.py wrote, beside random tensors "
        "of the same shapes; `--only captured` runs just those two",
    )
    command.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write every measurement to FILE, or to standard output in place of the table",
    )
    command.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf"
    )
    command.set_defaults(run=_bench)

    command = commands.add_parser(
        "prune", parents=[on_device], help="write a language model's weights as a 2:4 checkpoint"
    )
    command.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    command.add_argument(
        "output",
        metavar="OUT",
        help="a safetensors file, or a model's folder: an empty one, or a name that ends in /",
    )
    command.add_argument(
        "--method",
        choices=("sparsegpt", "magnitude", "wanda", "none"),
        help="sparsegpt keeps the most quality; none is for weights that are already 2:4; "
        "default: wanda with --calibration, and magnitude without",
    )
    command.add_argument(
        "--calibration",
        type=Path,
        metavar="TEXT_FILE",
        help="the text on which wanda or sparsegpt measures each layer's inputs",
    )
    command.add_argument(
        "--samples",
        type=int,
        metavar="TOKENS",
        help="for sparsegpt: how much more calibration text the model writes itself",
    )
    command.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help="for sparsegpt: the passes of each block's refit; 0 leaves it out",
    )
    command.add_argument(
        "--eval",
        type=Path,
        metavar="TEXT_FILE",
        help="print the perplexity on this text, before and after",
    )
    command.add_argument(
        "--window",
        type=int,
        metavar="TOKENS",
        help="how much of a text the model reads at once; default: 2048, or the model's limit; "
        "sparsegpt calibrates on 256",
    )
    command.add_argument(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="keep dense the layers whose name matches a pattern, such as '*.down_proj'",
    )
    # Abbreviations that --epochs and --samples would make ambiguous.
    command.add_argument("--e", dest="eval", type=Path, help=argparse.SUPPRESS)
    command.add_argument("--s", dest="skip", nargs="+", action="extend", help=argparse.SUPPRESS)
    command.set_defaults(run=_prune)
    return parser


def _run(arguments: Sequence[str] | None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
    except UsageError as error:
        print(f"skiptile {options.command}: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        print(f"skiptile {options.command}: out of memory ({summarize(error)})", file=sys.stderr)
        return 1
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error has
    try:
        try:
            return _run(arguments)
        finally:
            print(end="", flush=True)  # here, and not at exit, where nothing could catch an error
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # Python flushes both once more
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _CLOSED_PIPE
