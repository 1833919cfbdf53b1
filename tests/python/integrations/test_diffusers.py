"""Sparse attention in the transformers of diffusers, against the stock models."""

import copy

import pytest
import torch
from diffusers_helpers import (
    CONFIGS,
    FRAMES,
    ONE_OF_EACH,
    Recorder,
    assert_matches,
    diffusers,
    inputs,
    layout_of,
    relative_error,
    stock_result,
    transformer,
)
from helpers import on, on_each_device, raises

from skiptile import reference, rope
from skiptile.integrations.diffusers import disable, enable_sparse_attention

ENABLE = "diffusers.enable_sparse_attention"
ALWAYS_SPARSE = {"density": 0.25, "dense_steps": 0, "dense_layers": 0}

pytestmark = pytest.mark.filterwarnings(f"ignore:{ENABLE}")  # these videos are tiny
every_model = pytest.mark.parametrize("name", CONFIGS)
one_of_each = pytest.mark.parametrize("name", ONE_OF_EACH)


def enabled(stock, **settings):
    model = copy.deepcopy(stock)
    enable_sparse_attention(model, **settings)
    return model


def assert_matches_masked_stock(model, stock, arguments, name, pattern="ss"):
    with Recorder() as recorder:
        actual = model(**arguments).sample
    assert recorder.pattern == pattern
    assert_matches(actual, stock_result(stock, arguments, name, 0.25, recorder.calls))
    return actual


def pattern_of(model, name, timesteps):
    with Recorder() as recorder:
        for timestep in timesteps:
            model(**inputs(name, timestep=float(timestep)))
    return recorder.pattern


@on_each_device
@every_model
def test_density_one_is_the_stock_model(device, name):
    stock, arguments = transformer(name, device), inputs(name, device)
    with Recorder() as recorder:
        actual = enabled(stock, density=1, dense_steps=0, dense_layers=0)(**arguments).sample
    assert recorder.pattern == "dd"
    assert_matches(actual, stock_result(stock, arguments, name))


@on_each_device
@every_model
def test_a_quarter_is_the_stock_model_under_the_same_mask(device, name):
    stock, arguments = transformer(name, device), inputs(name, device)
    actual = assert_matches_masked_stock(enabled(stock, **ALWAYS_SPARSE), stock, arguments, name)
    assert relative_error(actual, stock_result(stock, arguments, name)) > 0.02  # the mask matters


@on_each_device
@one_of_each
def test_bfloat16(device, name):
    stock = transformer(name, device, torch.bfloat16)
    model = enabled(stock, **{**ALWAYS_SPARSE, "dense_layers": 1})
    assert_matches_masked_stock(model, stock, inputs(name, device, torch.bfloat16), name, "ds")


@pytest.mark.parametrize("name", ["HunyuanVideo", "CogVideoX-1.5"])
def test_autocast_over_fp32_weights(name):
    stock, arguments = transformer(name), inputs(name)
    with torch.autocast("cpu", torch.bfloat16):
        actual = enabled(stock)(**arguments).sample
    assert_matches(actual, stock_result(stock, arguments, name))


@on_each_device
@pytest.mark.parametrize("name", ["Wan", "CogVideoX-1.5"])
def test_fused_projections_are_used(device, name):
    stock = transformer(name, device)
    stock.fuse_qkv_projections()
    for key, parameter in stock.named_parameters():
        if ".attn1.to_q." in key:
            parameter.fill_(torch.nan)
    stock.requires_grad_(False)
    assert_matches_masked_stock(enabled(stock, **ALWAYS_SPARSE), stock, inputs(name, device), name)


@pytest.mark.parametrize(("name", "launches"), [("HunyuanVideo", 4), ("Wan", 2)])
def test_rms_norms_use_the_fused_kernel(name, launches, monkeypatch):
    calls = []
    monkeypatch.setattr(rope, "norm_apply_", lambda *args, **options: calls.append(args))
    enabled(transformer(name))(**inputs(name))
    assert len(calls) == launches


@pytest.mark.parametrize("qk_norm", ["layer_norm", None])
def test_other_norms(qk_norm):
    name = "HunyuanVideo"
    stock = transformer(name, qk_norm=qk_norm)
    assert_matches_masked_stock(enabled(stock, **ALWAYS_SPARSE), stock, inputs(name), name)


@one_of_each
def test_offloaded_weights(name):
    accelerate = pytest.importorskip("accelerate")
    stock = transformer(name)
    model = enabled(stock, **ALWAYS_SPARSE)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_matches_masked_stock(model, stock, inputs(name), name)


@one_of_each
def test_the_grid_is_read_from_each_call(name):
    stock = transformer(name)
    model = enabled(stock, **ALWAYS_SPARSE)
    for frames in (FRAMES, 4):
        assert_matches_masked_stock(model, stock, inputs(name, frames=frames), name)


@one_of_each
def test_positional_arguments(name):
    model, arguments = enabled(transformer(name), dense_steps=1, dense_layers=0), inputs(name)
    order = ["hidden_states", "timestep", "encoder_hidden_states"]
    if name.startswith("CogVideoX"):
        order = ["hidden_states", "encoder_hidden_states", "timestep"]
    model(**inputs(name, timestep=900.0))
    leading = [arguments.pop(key) for key in order]
    with Recorder() as recorder:
        actual = model(*leading, **arguments).sample
    assert recorder.pattern == "ss"
    assert torch.equal(actual, model(**inputs(name)).sample)


@pytest.mark.parametrize(
    ("name", "density", "sink_frames", "dense_steps", "sparse_step"),
    [
        ("HunyuanVideo", 0.249, 0, 5, "ss"),
        ("Wan", 0.34, 1, 10, "sss"),
        ("CogVideoX-1.5", 0.25, 0, 10, "dds"),
    ],
)
def test_defaults(name, density, sink_frames, dense_steps, sparse_step):
    changes = {} if name == "HunyuanVideo" else {"num_layers": 3}
    model = enabled(transformer(name, **changes))
    assert set(pattern_of(model, name, range(900, 900 - dense_steps, -1))) == {"d"}
    with Recorder() as recorder:
        model(**inputs(name, frames=16))
    assert recorder.pattern == sparse_step
    layout, call = layout_of(name, 16), recorder.calls[-1]
    assert (call.layout, call.sink) == (layout, sink_frames * layout.frame_tokens)
    assert call.half_width == reference.video.half_width(layout, density, sink=call.sink)


@pytest.mark.parametrize("name", ["Wan", "Wan-TI2V"])
def test_a_step_may_take_two_calls_and_a_new_video_starts_again(name):
    model = enabled(transformer(name, num_layers=1), dense_steps=2)
    assert pattern_of(model, name, [999, 999, 700, 700, 400, 400, 50, 50]) == "ddddssss"
    assert pattern_of(model, name, [600, 300, 100]) == "dds"


def test_it_may_be_enabled_in_inference_mode_and_used_outside():
    model = transformer("Wan", num_layers=1)
    with torch.inference_mode():
        enable_sparse_attention(model, dense_steps=1)
        assert pattern_of(model, "Wan", [900]) == "d"
    assert pattern_of(model, "Wan", [800]) == "s"


@pytest.mark.compile
@on_each_device
@one_of_each
def test_one_graph_serves_every_step(device, name):
    torch.compiler.reset()
    stock = transformer(name, device)
    model = enabled(stock, density=0.25, dense_steps=1, dense_layers=0)
    model.compile(fullgraph=True, backend="aot_eager")
    model(**inputs(name, device, timestep=900.0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for timestep, pattern in ((900.0, "dd"), (500.0, "ss"), (100.0, "ss"), (900.0, "dd")):
            arguments = inputs(name, device, timestep=timestep)
            assert_matches_masked_stock(model, stock, arguments, name, pattern)


@pytest.mark.compile
@pytest.mark.parametrize("part", ["model", "blocks"])
def test_a_compiled_model_takes_new_grids_and_settings(part):
    torch.compiler.reset()
    stock, options = transformer("Wan"), {"fullgraph": True, "backend": "aot_eager"}
    model = copy.deepcopy(stock)
    if part == "model":
        model = torch.compile(model, **options)
    else:
        model.compile_repeated_blocks(**options)
    enable_sparse_attention(model, **ALWAYS_SPARSE)
    for frames in (FRAMES, 4):
        assert_matches_masked_stock(model, stock, inputs("Wan", frames=frames), "Wan")
    enable_sparse_attention(model, density=0.25, dense_steps=1)
    assert pattern_of(model, "Wan", [900, 800]) == "ddss"
    disable(model)
    assert pattern_of(model, "Wan", [700]) == ""


@pytest.mark.compile
@one_of_each
def test_blocks_compiled_as_dynamic_serve_every_size_of_video(name):
    torch.compiler.reset()
    stock = transformer(name)
    model = copy.deepcopy(enabled(stock, **ALWAYS_SPARSE))
    for blocks in ("blocks", "transformer_blocks", "single_transformer_blocks"):
        for block in getattr(model, blocks, ()):
            block.compile(dynamic=True, fullgraph=True, backend="aot_eager")
    # The compiler takes sizes that are equal in the first call to be equal in every call.
    processor = next(each for each in model.attn_processors.values() if hasattr(each, "schedule"))
    model(**inputs(name, frames=len(processor.schedule._state)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for frames in (5, 7):
            assert_matches_masked_stock(model, stock, inputs(name, frames=frames), name)


@pytest.mark.compile
@on("cpu")  # what it adds, the order of writes in place, is planned alike for every device
def test_inductor(device):
    torch.compiler.reset()
    stock = transformer("HunyuanVideo", device, num_layers=0, num_refiner_layers=0)
    model = enabled(stock, density=0.25, dense_steps=1)
    model.compile(fullgraph=True, options={"compile_threads": 1})
    for timestep, pattern in ((900.0, "d"), (500.0, "s")):
        arguments = inputs("HunyuanVideo", device, timestep=timestep)
        assert_matches_masked_stock(model, stock, arguments, "HunyuanVideo", pattern)


@one_of_each
def test_disable_restores_the_model(name):
    model = transformer(name)
    processors, attributes = model.attn_processors, set(vars(model))
    expected = model(**inputs(name)).sample
    for density in (0.5, 0.25):
        enable_sparse_attention(model, density=density, dense_steps=0)
        assert len(model._forward_pre_hooks) == 1
    for _ in range(2):
        disable(model)
    assert (model.attn_processors, set(vars(model))) == (processors, attributes)
    assert not model._forward_pre_hooks
    assert torch.equal(model(**inputs(name)).sample, expected)


def test_a_copy_counts_its_own_steps():
    model = enabled(transformer("Wan", num_layers=1), dense_steps=1)
    twin = copy.deepcopy(model)
    assert pattern_of(model, "Wan", [900, 800]) == "ds"
    assert pattern_of(twin, "Wan", [700, 600]) == "ds"
    disable(twin)
    assert pattern_of(twin, "Wan", [500]) == ""
    assert pattern_of(model, "Wan", [500]) == "s"


def assert_refused(model, kind, *mentions, **settings):
    processors = model.attn_processors
    with raises(kind, ENABLE, *mentions):
        enable_sparse_attention(model, **settings)
    assert model.attn_processors == processors
    assert not model._forward_pre_hooks


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (ValueError, "density", 0.0),
        (ValueError, "density", 1.5),
        (ValueError, "density", float("nan")),
        (TypeError, "density", "half"),
        (ValueError, "dense_steps", -1),
        (TypeError, "dense_steps", 0.1),
        (ValueError, "dense_layers", -1),
    ],
)
def test_bad_settings(kind, setting, value):
    assert_refused(transformer("Wan"), kind, setting, value, **{setting: value})


def test_unsupported_models():
    other = diffusers.LTXVideoTransformer3DModel(num_attention_heads=1, num_layers=1)
    assert_refused(other, TypeError, "LTXVideoTransformer3DModel", "WanTransformer3DModel")
    with raises(TypeError, "diffusers.disable", "str"):
        disable("Wan")
    assert_refused(transformer("Wan", attention_head_dim=12), ValueError, "attention_head_dim", 12)

    class Adapter:
        pass

    adapted, split = transformer("Wan"), transformer("Wan")
    adapted.blocks[1].attn1.set_processor(Adapter())
    assert_refused(adapted, ValueError, "layer 1", "Adapter")
    split._parallel_config = diffusers.ContextParallelConfig(ulysses_degree=2)
    assert_refused(split, ValueError, "enable_parallelism")


@torch.no_grad()
def test_replaced_processors_are_reported():
    name = "CogVideoX-5B"
    model = enabled(transformer(name), **ALWAYS_SPARSE)
    for replace in (model.fuse_qkv_projections, model.unfuse_qkv_projections):
        replace()
        with raises(RuntimeError, ENABLE, "replaced"):
            model(**inputs(name))
        enable_sparse_attention(model, **ALWAYS_SPARSE)
        assert pattern_of(model, name, [500]) == "ss"
    model.fuse_qkv_projections()
    disable(model)
    model.unfuse_qkv_projections()
    with raises(RuntimeError, ENABLE, "replaced"):
        model(**inputs(name))


def test_calls_that_cannot_be_served():
    name = "CogVideoX-2B"
    model, arguments = enabled(transformer(name)), inputs(name)
    with raises(RuntimeError, ENABLE, "forward"):
        model.forward(**arguments)
    with raises(ValueError, ENABLE, "attention_mask"):
        model(**arguments, attention_kwargs={"attention_mask": torch.ones(2, 607)})
    with raises(ValueError, ENABLE, "torch.no_grad"):
        model.requires_grad_()(**arguments)


@on("cuda")
def test_a_gpu_refuses_fp32(device):
    model = enabled(transformer("Wan", device, torch.float32))
    with raises(TypeError, ENABLE, "torch.float32", "torch.bfloat16"):
        model(**inputs("Wan", device, torch.float32))
