"""Settings with which sparse attention would silently do less than was asked."""

import pickle
import warnings

import pytest
from diffusers_helpers import inputs, layout_of, transformer
from diffusers_pipelines import generate, wan

from skiptile import reference
from skiptile.integrations.diffusers import enable_sparse_attention


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [text for each in caught if "enable_sparse_attention" in (text := str(each.message))]


def warnings_of_wan(timesteps, **settings):
    def run():
        model = transformer("Wan")
        enable_sparse_attention(model, **settings)
        for timestep in timesteps:
            model(**inputs("Wan", timestep=float(timestep)))

    return warnings_of(run)


@pytest.mark.parametrize(("dense_steps", "count"), [(None, 1), (4, 1), (3, 0)])
def test_a_pipeline_with_too_few_steps(dense_steps, count):
    pipe, prompts = wan("cpu")
    enable_sparse_attention(pipe, density=0.5, dense_steps=dense_steps)
    texts = warnings_of(lambda: [generate(pipe, prompts) for _ in range(2)])
    assert ["has 4 steps, so it runs at a density of 1" in text for text in texts] == [True] * count
    assert pickle.loads(pickle.dumps(pipe.transformer)).config == pipe.transformer.config


@pytest.mark.parametrize(
    ("timesteps", "dense_steps", "cause"),
    [
        ([1000, 937, 833, 625], 10, "at its pace"),
        ([1000, 750, 500, 250] * 3, 4, "the last video had 4 steps"),
        ([1000, 750, 500, 250] * 2, 3, None),
    ],
)
def test_a_transformer_with_too_few_steps(timesteps, dense_steps, cause):
    texts = warnings_of_wan(timesteps, density=0.5, dense_steps=dense_steps)
    assert [cause in text for text in texts] == [True] * bool(cause)


@pytest.mark.parametrize("dense_layers", [2, 99])
def test_no_sparse_layer(dense_layers):
    (text,) = warnings_of_wan([900, 100, 900], dense_layers=dense_layers)
    assert f"dense_layers is {dense_layers}, but the model has 2 layers" in text
    assert "density of 1" in text


@pytest.mark.parametrize("density", [0.02, 0.1, 0.34])
def test_a_density_that_the_sink_and_the_narrowest_band_exceed(density):
    layout = layout_of("Wan")
    mask = reference.video.mask(layout, temporal=False, half_width=128, sink=layout.frame_tokens)
    (text,) = warnings_of_wan([900, 800], density=density, dense_steps=0)
    assert f"density is {density}" in text
    assert f"density of {mask.mean():.2f}" in text


def test_dense_attention_that_was_asked_for():
    assert not warnings_of_wan([900, 100, 900], density=1, dense_layers=99)
