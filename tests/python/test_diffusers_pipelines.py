"""Whole pipelines of diffusers with sparse attention, and the benchmark's transformer."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from diffusers_helpers import (
    COLUMNS,
    FRAMES,
    ROWS,
    Recorder,
    diffusers,
    inputs,
    relative_error,
    transformer,
)
from helpers import on_each_device, raises

from skiptile import video
from skiptile.cli import bench, models
from skiptile.integrations.diffusers import disable, enable_sparse_attention

STEPS = 4
NO_ENCODERS = {"tokenizer": None, "text_encoder": None, "vae": None}


def hunyuan_video(device):
    pipe = diffusers.HunyuanVideoPipeline(
        transformer=transformer("HunyuanVideo", device),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        tokenizer_2=None,
        text_encoder_2=None,
        **NO_ENCODERS,
    )
    arguments = inputs("HunyuanVideo", device)
    return pipe, {
        "prompt_embeds": arguments["encoder_hidden_states"],
        "pooled_prompt_embeds": arguments["pooled_projections"],
        "prompt_attention_mask": arguments["encoder_attention_mask"],
    }


def guided_prompts(name, device):
    prompt, negative = inputs(name, device)["encoder_hidden_states"].split(1)
    return {"prompt_embeds": prompt, "negative_prompt_embeds": negative}


def wan(device, **components):
    components.setdefault("transformer", transformer("Wan", device))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(scheduler=scheduler, **NO_ENCODERS, **components)
    return pipe, guided_prompts("Wan", device)


def wan_with_two_transformers(device):
    """The second takes over at the second step, which is still dense."""
    return wan(device, transformer_2=transformer("Wan", device), boundary_ratio=0.9)


def wan_with_a_timestep_for_each_token(device):
    return wan(device, expand_timesteps=True)


def cogvideox(device):
    pipe = diffusers.CogVideoXPipeline(
        transformer=transformer("CogVideoX-5B", device),
        scheduler=diffusers.CogVideoXDDIMScheduler(),
        **NO_ENCODERS,
    )
    return pipe, guided_prompts("CogVideoX-5B", device)


def generate(pipe, prompts):
    pipe.set_progress_bar_config(disable=True)
    with Recorder() as recorder:
        latents = pipe(
            **prompts,
            num_frames=4 * FRAMES - 3,
            height=16 * ROWS,
            width=16 * COLUMNS,
            num_inference_steps=STEPS,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).frames
    return latents.float().cpu(), recorder.pattern


@on_each_device
@pytest.mark.parametrize(
    ("build", "calls_a_step"),
    [
        (hunyuan_video, 1),
        (wan, 2),
        (wan_with_two_transformers, 2),
        (wan_with_a_timestep_for_each_token, 2),
        (cogvideox, 1),
    ],
)
def test_a_pipeline_runs_twice_in_a_row(device, build, calls_a_step):
    pipe, prompts = build(device)
    enable_sparse_attention(pipe, density=0.25, dense_steps=2, dense_layers=1)
    (first, first_pattern), (second, second_pattern) = (generate(pipe, prompts) for _ in range(2))
    assert first_pattern == second_pattern == "dd" * 2 * calls_a_step + "ds" * 2 * calls_a_step
    assert relative_error(second, first) < 1e-3
    disable(pipe)
    stock, pattern = generate(pipe, prompts)
    assert pattern == ""
    assert 0 < relative_error(first, stock) < 0.5


def test_a_pipeline_with_one_unsupported_transformer_stays_unchanged():
    pipe, _ = wan("cpu", transformer_2=transformer("Wan", attention_head_dim=12))
    processors = pipe.transformer.attn_processors
    with raises(ValueError, "diffusers.enable_sparse_attention", "attention_head_dim"):
        enable_sparse_attention(pipe)
    assert pipe.transformer.attn_processors == processors


def test_a_pipeline_with_no_transformer_is_refused():
    pipe, _ = wan("cpu", transformer=None)
    with raises(TypeError, "diffusers.enable_sparse_attention", "WanPipeline"):
        enable_sparse_attention(pipe)


@on_each_device
@pytest.mark.parametrize(("density", "pattern"), [(1, "dd"), (0.25, "ss")])
def test_the_benchmarks_baselines_are_the_dense_model(device, density, pattern):
    torch.manual_seed(0)
    small = replace(models.HUNYUAN_VIDEO, heads=2, layout=video.Layout(4, 180, 16), density=density)
    workload = bench.video_model.two_blocks(device, small)
    with Recorder() as recorder:
        own = workload.run()
        unmasked, masked = (baseline().float().cpu() for baseline in workload.baselines.values())
    assert recorder.pattern == pattern
    assert relative_error(unmasked, masked) < 0.02
    assert relative_error(own, masked) < (0.02 if density == 1 else 0.2)


def test_the_benchmark_says_what_it_leaves_out(monkeypatch, capsys):
    assert [len(list(bench.video_model.cases(device))) for device in ("cpu", "cuda")] == [0, 1]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not list(bench.video_model.cases("cuda"))
    assert "skiptile[diffusers]" in capsys.readouterr().err
