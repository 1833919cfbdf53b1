"""Whole pipelines of diffusers with sparse attention, and the benchmark's transformer."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from diffusers_helpers import Recorder, relative_error, transformer
from diffusers_pipelines import (
    cogvideox,
    generate,
    hunyuan_video,
    wan,
    wan_with_a_timestep_for_each_token,
    wan_with_two_transformers,
)
from helpers import on_each_device, raises

from skiptile import bench, video
from skiptile._tools import models
from skiptile.integrations.diffusers import disable, enable_sparse_attention

pytestmark = pytest.mark.filterwarnings("ignore:diffusers.enable_sparse")  # these videos are tiny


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
    assert [len(list(bench.video_model.cases(device))) for device in ("cpu", "cuda")] == [0, 2]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not list(bench.video_model.cases("cuda"))
    assert "skiptile[diffusers]" in capsys.readouterr().err
