"""Narrow models of diffusers with two blocks, on sequences long enough for adaptive attention."""

import torch
from diffusers_helpers import CHANNELS, TEXT_DIM, diffusers

from skiptile.integrations.diffusers import report

FRAMES, ROWS, COLUMNS = 8, 16, 17
TOKENS, TEXT_TOKENS, AUDIO_TOKENS = FRAMES * ROWS * COLUMNS, 12, 6
HEADS, HEAD_DIM = 2, 16
WIDTH = HEADS * HEAD_DIM

_COMMON = {
    "num_attention_heads": HEADS,
    "attention_head_dim": HEAD_DIM,
    "num_layers": 2,
    "in_channels": CHANNELS,
}
_ROPE_AXES = 4, 6, 6
_MODELS = {
    "Wan": (
        "WanTransformer3DModel",
        {"out_channels": CHANNELS, "text_dim": TEXT_DIM, "ffn_dim": 32},
    ),
    "HunyuanVideo-1.5": (
        "HunyuanVideo15Transformer3DModel",
        {
            "num_refiner_layers": 1,
            "rope_axes_dim": _ROPE_AXES,
            **dict.fromkeys(("text_embed_dim", "text_embed_2_dim", "image_embed_dim"), TEXT_DIM),
        },
    ),
    "LTX-2": (
        "LTX2VideoTransformer3DModel",
        {
            "audio_in_channels": CHANNELS,
            "audio_num_attention_heads": HEADS,
            "audio_attention_head_dim": HEAD_DIM,
            "caption_channels": TEXT_DIM,
            **dict.fromkeys(("cross_attention_dim", "audio_cross_attention_dim"), WIDTH),
        },
    ),
    "MiniMax-H3": (
        "MiniMaxH3Transformer3DModel",
        {
            "num_refiner_layers": 1,
            "audio_in_channels": CHANNELS,
            "patch_size": (1, 1, 1),
            "text_dim": TEXT_DIM,
            "rope_freq_dim": 2,
            **dict.fromkeys(("hidden_size", "ffn_dim"), WIDTH),
            **dict.fromkeys(("time_embed_hidden_dim", "time_embed_dim"), WIDTH),
        },
    ),
    "Cosmos": (
        "CosmosTransformer3DModel",
        {"text_embed_dim": TEXT_DIM, "adaln_lora_dim": 8, "concat_padding_mask": False},
    ),
    "CogVideoX": (
        "CogVideoXTransformer3DModel",
        {"text_embed_dim": TEXT_DIM, "max_text_seq_length": TEXT_TOKENS, "time_embed_dim": 8},
    ),
    "Flux": (
        "FluxTransformer2DModel",
        {
            "num_layers": 1,
            "num_single_layers": 1,
            "axes_dims_rope": _ROPE_AXES,
            **dict.fromkeys(("joint_attention_dim", "pooled_projection_dim"), TEXT_DIM),
        },
    ),
    "Qwen-Image": (
        "QwenImageTransformer2DModel",
        {"joint_attention_dim": TEXT_DIM, "axes_dims_rope": _ROPE_AXES},
    ),
}
NAMES = list(_MODELS)


def long_model(name, **changes):
    torch.manual_seed(0)
    kind, config = _MODELS[name]
    model = getattr(diffusers, kind)(**{**_COMMON, **config, **changes})
    return model.eval().requires_grad_(False)


def long_inputs(name, time=0.5, *, batch=2, frames=FRAMES):
    """`time` is the timestep as a share of its range. Prompts are padded where a model allows."""
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(batch, *shape, generator=generator)

    tokens = frames * ROWS * COLUMNS
    grid = torch.cartesian_prod(*map(torch.arange, (frames, ROWS, COLUMNS))).float()
    real = torch.arange(TEXT_TOKENS) < torch.tensor([5, 9])[:batch, None]
    video = {
        "hidden_states": random(CHANNELS, frames, 2 * ROWS, 2 * COLUMNS),
        "encoder_hidden_states": random(TEXT_TOKENS, TEXT_DIM),
        "timestep": torch.full((batch,), 1000.0 * time),
    }
    packed = {**video, "hidden_states": random(tokens, CHANNELS)}
    image = {**packed, "timestep": torch.full((batch,), time)}
    audio = {"audio_hidden_states": random(AUDIO_TOKENS, CHANNELS)}
    counts = torch.tensor([TEXT_TOKENS, AUDIO_TOKENS, tokens])
    indices = torch.arange(int(counts.sum())).split(counts.tolist())
    return {
        "Wan": video,
        "Cosmos": video,
        "CogVideoX": {**video, "hidden_states": video["hidden_states"].transpose(1, 2)},
        "HunyuanVideo-1.5": {
            **video,
            "hidden_states": random(CHANNELS, frames, ROWS, COLUMNS),
            "encoder_hidden_states_2": random(TEXT_TOKENS, TEXT_DIM),
            "image_embeds": random(3, TEXT_DIM),
            **dict.fromkeys(("encoder_attention_mask", "encoder_attention_mask_2"), real),
        },
        "LTX-2": {
            **packed,
            **audio,
            "audio_encoder_hidden_states": random(TEXT_TOKENS, TEXT_DIM),
            "encoder_attention_mask": real,
            "num_frames": frames,
            "height": ROWS,
            "width": COLUMNS,
            "audio_num_frames": AUDIO_TOKENS,
        },
        "MiniMax-H3": {
            **packed,
            **audio,
            "timestep": torch.tensor([time, 1.0]),  # the audio is given, and so is clean
            "timestep_indices": torch.tensor([0, 1, 0]).repeat_interleave(counts),
            "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(counts),
            "position_ids": torch.cat([torch.zeros(TEXT_TOKENS + AUDIO_TOKENS, 3), grid]),
            **dict(zip(("text_indices", "audio_indices", "video_indices"), indices, strict=True)),
        },
        "Flux": {
            **image,
            "pooled_projections": random(TEXT_DIM),
            "img_ids": grid,
            "txt_ids": torch.zeros(TEXT_TOKENS, 3),
        },
        "Qwen-Image": {
            **image,
            "encoder_hidden_states_mask": real,
            "img_shapes": [(frames, ROWS, COLUMNS)] * batch,
        },
    }[name]


def result(model, name, time=0.5, **sizes):
    return model(**long_inputs(name, time, **sizes), return_dict=False)[0]


def sparse_layers(model):
    """The rows of the layers that ran adaptively."""
    return [row for row in report(model) if row.calls > sum(row.exact.values())]


def exact_calls(model, layer):
    return next(row.exact for row in report(model) if row.layer == layer)
