"""rope.apply_ against the rotary code of six models in transformers."""

import importlib
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import normal, to_torch

from skiptile import rope

THETA = 10_000.0
MAX_POSITION = 200


class Model(NamedTuple):
    package: str
    config_class: str
    rotary_class: str
    heads: tuple[int, int]
    head_dim: int
    layout: str
    sections: tuple[int, int, int]
    pairing: str


# fmt: off
MODELS = [
    Model("qwen2_5_vl", "Qwen2_5_VLText", "Qwen2_5_VL",
          (28, 4), 128, "chunked", (16, 24, 24), "half"),
    Model("qwen3_vl", "Qwen3VLText", "Qwen3VLText",
          (32, 8), 128, "interleaved", (24, 20, 20), "half"),
    Model("qwen3_5", "Qwen3_5Text", "Qwen3_5Text",
          (16, 4), 256, "interleaved", (11, 11, 10), "half"),
    Model("glm4v", "Glm4vText", "Glm4vText",
          (32, 2), 128, "chunked", (8, 12, 12), "adjacent"),
    Model("glm4v_moe", "Glm4vMoeText", "Glm4vMoeText",
          (96, 8), 128, "chunked", (8, 12, 12), "half"),
    Model("ernie4_5_vl_moe", "Ernie4_5_VLMoeText", "Ernie4_5_VLMoeText",
          (20, 4), 128, "ernie", (22, 22, 20), "adjacent"),
]
# fmt: on


def rotate_with_transformers(model, q, k, positions):
    package = f"transformers.models.{model.package}"
    configuration = importlib.import_module(f"{package}.configuration_{model.package}")
    modeling = importlib.import_module(f"{package}.modeling_{model.package}")
    config = getattr(configuration, f"{model.config_class}Config")(
        hidden_size=model.heads[0] * model.head_dim,
        num_attention_heads=model.heads[0],
        num_key_value_heads=model.heads[1],
        head_dim=model.head_dim,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": THETA,
            "mrope_section": list(model.sections),
            "partial_rotary_factor": 2 * sum(model.sections) / model.head_dim,
        },
    )
    cos, sin = getattr(modeling, f"{model.rotary_class}RotaryEmbedding")(config)(q, positions)
    rotated = modeling.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return [x.transpose(1, 2) for x in rotated]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.package)
def test_matches_transformers(device, model):
    q, k = (to_torch(normal((2, 11, heads, model.head_dim), "float32")) for heads in model.heads)
    # No two axes of a token agree, so a frequency on the wrong axis shows.
    positions = to_torch(np.random.permutation(MAX_POSITION)[:66].reshape(3, 2, 11))
    expected = rotate_with_transformers(model, q, k, positions)

    frequencies = sum(model.sections)
    angles = np.outer(np.arange(MAX_POSITION), THETA ** -(np.arange(frequencies) / frequencies))
    cos_sin = to_torch(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32), device)
    q, k = q.to(device), k.to(device)
    axes = rope.axis_map(model.layout, model.sections)
    rope.apply_(q, k, cos_sin, positions.to(device), axes=axes, pairing=model.pairing)

    # transformers rounds its angles, of up to 200 radians, to fp32.
    torch.testing.assert_close([q.cpu(), k.cpu()], expected, rtol=0, atol=2e-4)
