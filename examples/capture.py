"""Save one layer's q, k, v and a weight from a Hugging Face model, for `skiptile demo --tensors`.

    python examples/capture.py smollm2.safetensors --text-file README.md
    skiptile demo --tensors smollm2.safetensors

q, k and v are what attention receives, after RoPE: [tokens, heads, head_dim]. `weight` is the first
linear layer of the same attention block, usually its query projection. All four are bf16.
Needs PyTorch and transformers.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from skiptile.cli import destination
from skiptile.cli.errors import UsageError
from skiptile.cli.text_file import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEXT = """\
The ferry left the north pier at ten past six, with forty passengers, two bicycles and a crate of
hens. Marta, who had made the crossing every weekday for nine years, took the seat behind the funnel
because it was warm. Halfway over, the fog came down and the engine slowed to a mutter. The captain
sounded the horn every two minutes and counted the seconds until the cliffs sent it back: sound
covers about 340 metres in a second, so an echo after six meant a kilometre of open water. A boy
asked why the radar was not enough. "It is," said the captain, "but my mother did it this way, and I
like to know that they agree." They tied up at five to seven. Marta was late, the hens were early,
and by noon the sky was so clear that nobody in the office believed her.
"""


class _LayerReached(Exception):
    """Ends the forward pass early: later layers cannot change what was captured."""


def load(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    try:
        # fp32, because most CPUs multiply bf16 matrices many times more slowly.
        model = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True
        )
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the model {name}: {reason}") from None


def choose_layer(model: Any, layer: int | None) -> int:
    layers: int = model.config.get_text_config().num_hidden_layers
    if layer is None:
        return layers // 2
    if not 0 <= layer < layers:
        raise UsageError(f"--layer is {layer}, but the model has layers 0 to {layers - 1}")
    return layer


def capture(model: Any, token_ids: Sequence[int], layer: int) -> dict[str, torch.Tensor]:
    """Run `model` as far as the attention of `layer`, and return that call's inputs."""
    tensors: dict[str, torch.Tensor] = {}

    def record(module: Any, q: Any, k: Any, v: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(module, "layer_idx", None) != layer:
            return sdpa_attention_forward(module, q, k, v, *arguments, **keywords)
        linears = [child for child in module.modules() if isinstance(child, torch.nn.Linear)]
        if not linears:
            raise UsageError(f"the attention of layer {layer} has no torch.nn.Linear to save")
        tensors.update(q=q[0].transpose(0, 1), k=k[0].transpose(0, 1), v=v[0].transpose(0, 1))
        tensors["weight"] = linears[0].weight.detach()
        raise _LayerReached

    transformers.AttentionInterface.register("capture", record)
    transformers.AttentionMaskInterface.register("capture", sdpa_mask)
    original = model.config._attn_implementation
    model.set_attn_implementation("capture")
    try:
        with torch.no_grad():
            model(input_ids=torch.tensor([token_ids]), use_cache=False)
    except _LayerReached:
        return {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}
    finally:
        model.set_attn_implementation(original)
    raise UsageError(f"layer {layer} does not go through transformers' attention interface")


def save(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write beside `path` and rename, so that an interrupted run leaves no partial file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def run(options: argparse.Namespace) -> None:
    if options.tokens < 1:
        raise UsageError(f"--tokens is {options.tokens}, but must be at least 1")
    model_files = Path(options.model).iterdir() if os.path.isdir(options.model) else ()
    destination.check(options.output, [options.text_file, *model_files], replaced=True)
    text = read_text(options.text_file) if options.text_file else options.text
    if not text.strip():
        raise UsageError(f"{options.text_file or 'the text'} is empty")
    model, tokenizer = load(options.model)
    layer = choose_layer(model, options.layer)
    token_ids = tokenizer(text, truncation=True, max_length=options.tokens)["input_ids"]
    tensors = capture(model, token_ids, layer)
    save(tensors, options.output, {"model": options.model, "layer": str(layer)})
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    print(f"Wrote layer {layer} of {options.model} to {options.output}: {shapes}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder (%(default)s)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", default=DEFAULT_TEXT, help="the input (a built-in paragraph)")
    source.add_argument("--text-file", type=Path, metavar="FILE", help="UTF-8 or UTF-16")
    parser.add_argument("--layer", type=int, help="counted from 0 (the middle one)")
    parser.add_argument("--tokens", type=int, default=4096, help="at most this many (%(default)s)")
    try:
        run(parser.parse_args(arguments))
    except UsageError as error:
        print(f"capture: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
