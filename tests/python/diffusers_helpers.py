"""Small transformers of diffusers with real head sizes, their inputs, and an oracle for them."""

import copy
import functools
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from skiptile import attention, reference, video

diffusers = pytest.importorskip("diffusers")

BATCH, HEADS, CHANNELS, TEXT_DIM = 2, 2, 4, 32
FRAMES, ROWS, COLUMNS, TEXT_TOKENS = 6, 9, 11, 13
PROMPT_LENGTHS = [4, 11]
IMAGE_TOKENS, WAN_TEXT_TOKENS = 5, 512  # Wan tells image from text by the text's fixed length

_COMMON = {"num_attention_heads": HEADS, "in_channels": CHANNELS, "out_channels": CHANNELS}
_HUNYUAN = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_refiner_layers": 1,
    "mlp_ratio": 1.0,
    "text_embed_dim": TEXT_DIM,
    "pooled_projection_dim": TEXT_DIM,
}
_WAN = {"num_layers": 2, "text_dim": TEXT_DIM, "ffn_dim": 64}
_COGVIDEOX = {"num_layers": 2, "text_embed_dim": TEXT_DIM, "max_text_seq_length": TEXT_TOKENS}
_ROTARY_COGVIDEOX = {**_COGVIDEOX, "use_rotary_positional_embeddings": True}
CONFIGS = {
    "HunyuanVideo": _HUNYUAN,
    "HunyuanVideo-I2V": {**_HUNYUAN, "image_condition_type": "token_replace"},
    "Wan": _WAN,
    "Wan-I2V": {**_WAN, "image_dim": TEXT_DIM, "added_kv_proj_dim": HEADS * 128},
    "Wan-TI2V": _WAN,
    "CogVideoX-1.5": {**_ROTARY_COGVIDEOX, "patch_size_t": 2},
    "CogVideoX-5B": _ROTARY_COGVIDEOX,
    "CogVideoX-2B": {**_COGVIDEOX, "sample_height": 2 * ROWS, "sample_width": 2 * COLUMNS},
}
ONE_OF_EACH = ["HunyuanVideo", "Wan", "CogVideoX-1.5"]


def family(name):
    return name.partition("-")[0]


def dtype_on(device):
    return torch.float32 if device == "cpu" else torch.float16


def cast(model, device, dtype):
    return torch.nn.Module.to(model, device, dtype)  # the model's own `to` logs a warning


def transformer(name, device="cpu", dtype=None, **changes):
    """Norm weights and gates are drawn wide, so that the result depends on every one of them."""
    torch.manual_seed(0)
    kind = getattr(diffusers, f"{family(name)}Transformer3DModel")
    model = kind(**{**_COMMON, **CONFIGS[name], **changes}).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        if any(norm in key for norm in (".norm_q.", ".norm_k.", ".norm_added_")):
            parameter.uniform_(0.5, 2.5)
        elif ("norm" in key and key.endswith("linear.bias")) or key.endswith("scale_shift_table"):
            parameter.normal_()
    return cast(model, device, dtype or dtype_on(device))


def inputs(name, device="cpu", dtype=None, *, timestep=500.0, frames=FRAMES):
    generator = torch.Generator().manual_seed(1)
    dtype = dtype or dtype_on(device)

    def random(*shape):
        return torch.randn(BATCH, *shape, generator=generator).to(device, dtype)

    arguments = {
        "hidden_states": random(CHANNELS, frames, 2 * ROWS, 2 * COLUMNS),
        "encoder_hidden_states": random(TEXT_TOKENS, TEXT_DIM),
        "timestep": torch.full((BATCH,), timestep, device=device),
    }
    if family(name) == "HunyuanVideo":
        real = torch.arange(TEXT_TOKENS) < torch.tensor(PROMPT_LENGTHS)[:, None]
        arguments["encoder_attention_mask"] = real.to(device, dtype)
        arguments["pooled_projections"] = random(TEXT_DIM)
        arguments["guidance"] = torch.full((BATCH,), 6000.0, device=device)
    if name == "Wan-I2V":
        arguments["encoder_hidden_states"] = random(WAN_TEXT_TOKENS, TEXT_DIM)
        arguments["encoder_hidden_states_image"] = random(IMAGE_TOKENS, TEXT_DIM)
    if name == "Wan-TI2V":
        noisy = torch.arange(frames * ROWS * COLUMNS, device=device) >= ROWS * COLUMNS
        arguments["timestep"] = arguments["timestep"][:, None] * noisy
    if family(name) == "CogVideoX":
        latent_frames = frames * CONFIGS[name].get("patch_size_t", 1)
        arguments["hidden_states"] = random(latent_frames, CHANNELS, 2 * ROWS, 2 * COLUMNS)
        if CONFIGS[name].get("use_rotary_positional_embeddings"):
            arguments["image_rotary_emb"] = diffusers.models.embeddings.get_3d_rotary_pos_embed(
                64, ((0, 0), (ROWS, COLUMNS)), (ROWS, COLUMNS), frames, device=device
            )
    return arguments


def layout_of(name, frames=FRAMES):
    text_tokens = 0 if family(name) == "Wan" else TEXT_TOKENS
    return video.Layout(frames, ROWS * COLUMNS, text_tokens, family(name) == "CogVideoX")


@dataclass
class AttentionCall:
    """A dense call has no head kinds."""

    head_kinds: np.ndarray | None = None
    layout: video.Layout | None = None
    half_width: int = 0
    sink: int = 0


class Recorder:
    """Notes each call of skiptile's attention, and lets it run."""

    def __init__(self):
        self.calls = []

    def __enter__(self):
        real_dense, real_sparse = attention.dense, video.attention

        def dense(*args, **options):
            self.calls.append(AttentionCall())
            return real_dense(*args, **options)

        def sparse(q, k, v, layout, *, precision, **options):
            kinds = video.profile(q, k, v, layout, **options).cpu().numpy()
            self.calls.append(AttentionCall(kinds, layout, options["half_width"], options["sink"]))
            return real_sparse(q, k, v, layout, precision=precision, **options)

        self._patches = (
            mock.patch.object(attention, "dense", dense),
            mock.patch.object(video, "attention", sparse),
        )
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()

    @property
    def pattern(self):
        """A letter for each call: d for dense and s for sparse."""
        return "".join("d" if call.head_kinds is None else "s" for call in self.calls)


class WithMasks(TorchFunctionMode):
    """Adds the reference's masks to a stock model's self-attention, for the given head kinds."""

    def __init__(self, name, density, calls, frames=FRAMES):
        super().__init__()
        self._layout = layout = layout_of(name, frames)
        sink = layout.frame_tokens if family(name) == "Wan" else 0
        half_width = reference.video.half_width(layout, density, sink=sink)
        mask = functools.partial(reference.video.mask, layout, half_width=half_width, sink=sink)
        self._masks = np.stack([mask(temporal=False), mask(temporal=True)])
        self._calls = iter(calls)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.nn.functional.scaled_dot_product_attention:
            key = args[1] if args else kwargs["key"]
            is_self_attention = key.shape[2] == self._layout.tokens
            if is_self_attention and (kinds := next(self._calls).head_kinds) is not None:
                visible = torch.from_numpy(self._masks[kinds])
                own = kwargs["attn_mask"]
                kwargs["attn_mask"] = visible if own is None else visible & own
        return function(*args, **kwargs)


def _widened(value):
    return tuple(map(_widened, value)) if isinstance(value, tuple) else value.cpu().float()


def stock_result(stock, arguments, name, density=1.0, calls=None):
    """The stock model's result in fp32 on the CPU, under the masks of skiptile's `calls`."""
    exact = cast(copy.deepcopy(stock), "cpu", torch.float32)
    arguments = {key: _widened(value) for key, value in arguments.items()}
    if calls is None:
        return exact(**arguments).sample
    frames = next((call.layout.frames for call in calls if call.layout), FRAMES)
    with WithMasks(name, density, calls, frames):
        return exact(**arguments).sample


def relative_error(actual, expected):
    return float((actual.cpu().float() - expected).norm() / expected.norm())


def assert_matches(actual, expected):
    """Within a few roundings of the model's dtype. fp32 also shows the order of long sums."""
    limit = 1e-5 if actual.dtype == torch.float32 else 4 * torch.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < limit
