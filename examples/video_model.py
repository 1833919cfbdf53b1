"""Generate the same video with a diffusers pipeline twice: as it comes, and with sparse attention.

    python examples/video_model.py
    python examples/video_model.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --output videos

With no --model it builds a tiny Wan pipeline with random weights, and downloads nothing.
Needs `pip install "skiptile[diffusers]"`, and transformers for a real model's text encoder.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from skiptile.integrations.diffusers import disable, enable_sparse_attention

FRAMES_A_SECOND = 16
TINY_TEXT_DIM = 32
TINY_VIDEO = {"num_frames": 17, "height": 128, "width": 128, "num_inference_steps": 4}


def tiny_pipeline(device: str, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """The pipeline and its arguments. Random embeddings stand in for a text encoder."""
    torch.manual_seed(0)
    components: dict[str, Any] = {
        "transformer": diffusers.WanTransformer3DModel(
            num_attention_heads=2, num_layers=2, text_dim=TINY_TEXT_DIM, ffn_dim=256
        ),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "tokenizer": None,
        "text_encoder": None,
    }
    pipe: Any = diffusers.WanPipeline(**components)
    pipe.transformer.type(dtype)
    prompt, negative = torch.randn(2, 1, 8, TINY_TEXT_DIM, device=device)
    embeddings = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipe.to(device), {**TINY_VIDEO, **embeddings}


def trained_pipeline(model: str, device: str, dtype: torch.dtype) -> Any:
    pipe: Any = diffusers.DiffusionPipeline.from_pretrained(model, dtype=dtype)
    pipe.vae.enable_tiling()  # a whole 720p video does not fit in one pass
    return pipe.to(device)


def generate(label: str, pipe: Any, arguments: dict[str, Any]) -> NDArray[np.float32]:
    """[frames, height, width, 3], from 0 to 1."""
    start = time.perf_counter()
    result = pipe(**arguments, generator=torch.Generator().manual_seed(0), output_type="np")
    frames = np.asarray(result.frames[0], np.float32)
    print(f"{label}: {len(frames)} frames in {time.perf_counter() - start:.1f} s")
    return frames


def save(frames: NDArray[np.float32], path: Path) -> None:
    first, *others = (Image.fromarray((255 * frame).round().astype(np.uint8)) for frame in frames)
    first.save(path, save_all=True, append_images=others, duration=1000 // FRAMES_A_SECOND, loop=0)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a HunyuanVideo, Wan or CogVideoX text-to-video pipeline")
    parser.add_argument("--prompt", default="A red fox trots through fresh snow at sunrise")
    parser.add_argument("--steps", type=int, help="denoising steps; by default, the pipeline's")
    parser.add_argument("--density", type=float, help="by default, the model's")
    parser.add_argument("--dense-steps", type=int, help="by default, the model's")
    parser.add_argument("--precision", choices=["int8"], help="for videos of 2,048 tokens or more")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a folder for sparse.gif and dense.gif")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    dense_steps = options.dense_steps
    try:
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
        if options.model:
            pipe = trained_pipeline(options.model, options.device, dtype)
            arguments = {"prompt": options.prompt}
        else:
            pipe, arguments = tiny_pipeline(options.device, dtype)
            dense_steps = 1 if dense_steps is None else dense_steps
        enable_sparse_attention(
            pipe, density=options.density, dense_steps=dense_steps, precision=options.precision
        )
    except (OSError, TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.steps:
        arguments["num_inference_steps"] = options.steps

    sparse = generate("sparse", pipe, arguments)
    disable(pipe)
    dense = generate("dense", pipe, arguments)
    difference = np.sqrt(np.mean(np.square(sparse - dense)))
    print(f"RMS difference between their pixels, which run from 0 to 1: {difference:.2g}")
    if options.output:
        save(sparse, options.output / "sparse.gif")
        save(dense, options.output / "dense.gif")
    return 0


if __name__ == "__main__":
    sys.exit(main())
