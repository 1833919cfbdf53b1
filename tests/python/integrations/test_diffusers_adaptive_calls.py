"""Which calls and steps stay exact under adaptive attention, and its warnings and errors."""

import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from diffusers_helpers import assert_matches, diffusers
from diffusers_long_models import COLUMNS, FRAMES, ROWS, exact_calls, long_model, result
from diffusers_pipelines import wan
from helpers import raises
from torch.nn.functional import scaled_dot_product_attention

from skiptile.integrations.diffusers import enable_adaptive_attention, report

OPERATION = "diffusers.enable_adaptive_attention"
pytestmark = pytest.mark.filterwarnings(f"error:{OPERATION}")
TOKENS = 2048
REAL = torch.arange(TOKENS) < TOKENS - 100
BAND = (torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)).abs() < 300


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.processor = scaled_dot_product_attention

    def forward(self, *qkv, **options):
        return self.processor(*qkv, **options)


class Model(torch.nn.Module):
    """A model that no list knows."""

    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def forward(self, qkv, timestep=0.0, **options):
        return self.layer(*qkv, **options)


def heads(queries=TOKENS, keys=TOKENS, size=8, kv_heads=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 2, queries, size), *[(1, kv_heads, keys, size)] * 2
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def enabled(**settings):
    model = Model()
    defaults = {"density": 0.25, "dense_steps": 0, "dense_layers": 0}
    enable_adaptive_attention(model, **{**defaults, **settings})
    return model


def warns(*words):
    return pytest.warns(UserWarning, match=f"^{OPERATION}: .*" + ".*".join(words))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"keys": TOKENS + 77}, {"scale": 0.1}),
        ({"kv_heads": 1}, {"enable_gqa": True}),
        ({}, {"attn_mask": REAL[None]}),
        ({}, {"attn_mask": REAL.repeat(1, 2, 1, 1)}),
        ({}, {"attn_mask": REAL[:, None] & REAL}),
        ({}, {"attn_mask": ~REAL[None] * -10000.0}),
    ],
)
def test_calls_that_are_adaptive(sizes, options):
    model, qkv = enabled(density=1), heads(**sizes)
    assert_matches(model(qkv, **options), scaled_dot_product_attention(*qkv, **options))
    assert report(model) == (("layer", 1, 1, 0, {}),)


@pytest.mark.parametrize(
    ("reason", "sizes", "options"),
    [
        ("cross-attention", {"queries": TOKENS + 1}, {}),
        ("short sequence", {"queries": TOKENS - 1}, {}),
        ("head size", {"size": 12}, {}),
        ("float64", {"dtype": torch.float64}, {}),
        ("causal", {}, {"is_causal": True}),
        ("dropout", {}, {"dropout_p": 1e-30}),
        ("mask", {}, {"attn_mask": BAND}),
        ("mask", {}, {"attn_mask": torch.stack([REAL, ~REAL])[:, None]}),
        ("mask", {}, {"attn_mask": ~REAL[None] * -2.0}),
    ],
)
def test_calls_that_stay_exact_are_reported_and_warned_of(reason, sizes, options):
    model, qkv = enabled(), heads(**sizes)
    with warns("no layer", reason):
        actual = model(qkv, **options)
    assert_matches(actual.float(), scaled_dot_product_attention(*qkv, **options).float())
    assert exact_calls(model, "layer") == {reason: 1}


def test_a_layer_that_says_it_is_cross_attention_stays_exact():
    model = enabled(density=1)
    model.layer.is_cross_attention = True
    model(heads())
    assert exact_calls(model, "layer") == {"cross-attention": 1}


def pattern(model, timesteps):
    """A letter for each call: d for dense and s for sparse."""
    letters, qkv = "", heads()
    for timestep in timesteps:
        before = exact_calls(model, "layer")
        model(qkv, torch.tensor(timestep))
        letters += "s" if exact_calls(model, "layer") == before else "d"
    return letters


@pytest.mark.parametrize(
    ("dense_steps", "timesteps", "expected"),
    [
        (2, [900, 900, 800, 800, 700, 900, 800, 700], "ddddsdds"),
        (0.2, [1000, 900, 800, 700, 1000], "ddssd"),
        (0.2, [0.5, 1.0, 0.9, 0.8], "ddds"),
        (2, [[0.0, 0.9], [0.0, 0.8], [0.0, 0.7]], "dds"),
        (2, [[0.0, 1.0], [0.1, 1.0], [0.2, 1.0], [0.0, 1.0], [0.1, 1.0], [0.2, 1.0]], "ddsdds"),
        (0.25, [0.0, 0.125, 0.25, 0.0], "ddsd"),
    ],
)
def test_steps_of_a_bare_model(dense_steps, timesteps, expected):
    assert pattern(enabled(dense_steps=dense_steps), timesteps) == expected


def generate(pipe, prompts, steps, **options):
    pipe.set_progress_bar_config(disable=True)
    size = {"num_frames": 4 * FRAMES - 3, "height": 16 * ROWS, "width": 16 * COLUMNS}
    pipe(**prompts, **size, num_inference_steps=steps, output_type="latent", **options)


def test_a_share_follows_each_video_of_a_pipeline_with_two_transformers():
    first, second = (long_model("Wan", num_layers=1) for _ in range(2))
    pipe, prompts = wan("cpu", transformer=first, transformer_2=second, boundary_ratio=0.9)
    enable_adaptive_attention(pipe, density=0.25, dense_steps=0.5, dense_layers=0)
    generate(pipe, prompts, 4)  # with guidance: two calls a step
    assert [(row.layer, row.calls, row.exact) for row in report(pipe)[::2]] == [
        ("transformer.blocks.0.attn1", 2, {"dense_steps": 2}),
        ("transformer_2.blocks.0.attn1", 6, {"dense_steps": 2}),
    ]
    generate(pipe, prompts, 2, guidance_scale=1)
    assert [(row.calls, row.exact) for row in report(pipe)[::2]] == [
        (3, {"dense_steps": 3}),
        (7, {"dense_steps": 2}),
    ]
    with warns("dense_steps is 0.5", "has 1 steps"):
        generate(pipe, prompts, 1, guidance_scale=1)


@pytest.mark.parametrize(
    ("settings", "timesteps", "words"),
    [
        ({"dense_layers": 1}, [900], ["no layer", "dense_layers"]),
        ({"dense_steps": 1.0}, [900], ["dense_steps is 1.0", "all of the steps"]),
        ({"dense_steps": 5}, [900, 600], ["dense_steps is 5", "pace"]),
        ({"dense_steps": 0.2}, [500] * 9, ["dense_steps is 0.2", "same timestep"]),
        ({"density": None}, [900], ["density of 1", "tolerance"]),
    ],
)
def test_it_warns_once_when_nothing_is_sparse(settings, timesteps, words):
    model = enabled(**settings)
    with warns(*words):
        pattern(model, timesteps)
    pattern(model, timesteps)


def test_it_warns_of_a_processor_that_it_cannot_see_into():
    model = enabled()
    model.layer.processor = lambda q, k, v: v
    with warns("none called scaled_dot_product_attention"):
        model(heads())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (ValueError, {"density": 0.1, "tolerance": 0.1}),
        (ValueError, {"density": 0}),
        (ValueError, {"tolerance": float("nan")}),
        (TypeError, {"tolerance": "0.1"}),
        (ValueError, {"dense_steps": 10.0}),
        (ValueError, {"dense_steps": -1}),
        (TypeError, {"dense_steps": None}),
        (TypeError, {"dense_layers": 0.5}),
    ],
)
def test_bad_settings_leave_the_model_as_it_was(kind, settings):
    model = Model()
    with raises(kind, OPERATION, *settings):
        enable_adaptive_attention(model, **settings)
    with raises(ValueError, "diffusers.report", "enable_adaptive_attention"):
        report(model)


def test_models_that_are_refused():
    for target in ("Wan", torch.nn.Linear(2, 2)):
        with raises(TypeError, OPERATION, type(target).__name__):
            enable_adaptive_attention(target)
    with raises(ValueError, OPERATION, "Layer", "timestep", "dense_steps=0"):
        enable_adaptive_attention(Layer())


def test_calls_that_are_refused():
    with raises(ValueError, OPERATION, "gradient"):
        enabled()([x.requires_grad_() for x in heads()])
    with raises(RuntimeError, OPERATION, "forward"):
        enabled(dense_steps=1).forward(heads())


def test_back_ends_that_it_cannot_see_into_are_refused():
    model = long_model("Wan")
    enable_adaptive_attention(model, density=0.25)
    with attention_backend("flex"), raises(ValueError, OPERATION, "flex"):
        result(model, "Wan")
    model.set_attention_backend("flex")
    with raises(ValueError, OPERATION, "flex"):
        enable_adaptive_attention(model)
    model.reset_attention_backend()
    ring = diffusers.ContextParallelConfig(ring_degree=2)
    model.blocks[0].attn1.processor._parallel_config = diffusers.ParallelConfig(ring)
    with raises(ValueError, OPERATION, "ring"):
        result(model, "Wan")
