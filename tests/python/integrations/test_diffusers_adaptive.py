"""Adaptive attention under the processors of diffusers' models, and beside its other features."""

import copy
import pickle
from unittest import mock

import accelerate
import diffusers_ranks
import pytest
import torch
from diffusers_helpers import assert_matches, cast, diffusers, relative_error
from diffusers_long_models import NAMES, exact_calls, long_inputs, long_model, result, sparse_layers
from distributed_ranks import torchrun
from helpers import on

from skiptile import adaptive
from skiptile.integrations.diffusers import (
    disable,
    enable_adaptive_attention,
    enable_sparse_attention,
    report,
)

pytestmark = pytest.mark.filterwarnings("error:diffusers.enable_adaptive")
EVERYWHERE = {"dense_steps": 0, "dense_layers": 0}
SPARSE = {"density": 0.25, **EVERYWHERE}


def enabled(name="Wan", **settings):
    model = long_model(name)
    enable_adaptive_attention(model, **{**SPARSE, **settings})
    return model


@pytest.mark.parametrize("name", NAMES)
def test_a_model_is_the_stock_one_at_density_1_and_sparse_below(name):
    model = long_model(name)
    stock, processors = result(model, name), [m.processor for m in layers_of(model)]
    enable_adaptive_attention(model, density=1, **EVERYWHERE)
    assert_matches(result(model, name), stock)
    assert [(row.density, row.error) for row in sparse_layers(model)] == [(1, 0)] * 2

    enable_adaptive_attention(model, **SPARSE)
    assert 1e-5 < relative_error(result(model, name), stock) < 0.1
    rows = sparse_layers(model)
    assert [row.density for row in rows] == pytest.approx([0.25] * 2, abs=0.03)
    assert all(0 < row.error < 1 for row in rows)
    assert all(row.calls == 1 for row in report(model))
    assert [m.processor for m in layers_of(model)] == processors


@on("cuda")
@pytest.mark.parametrize("name", NAMES)
def test_a_model_on_a_gpu(device, name):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(
            device, torch.bfloat16 if value.ndim > 2 and value.is_floating_point() else None
        )

    model = cast(long_model(name), device, torch.bfloat16)
    arguments = {key: move(value) for key, value in long_inputs(name).items()}
    with torch.autocast(device, torch.bfloat16):
        stock = model(**arguments, return_dict=False)[0].float().cpu()
        enable_adaptive_attention(model, density=1, **EVERYWHERE)
        assert_matches(model(**arguments, return_dict=False)[0].bfloat16(), stock)
        enable_adaptive_attention(model, **SPARSE)
        assert 0 < relative_error(model(**arguments, return_dict=False)[0], stock) < 0.1
    assert [row.density for row in sparse_layers(model)] == pytest.approx([0.25] * 2, abs=0.03)


def layers_of(model):
    return [module for module in model.modules() if hasattr(module, "processor")]


def test_the_report_holds_the_means_of_what_each_layer_measured():
    model, real, measured = enabled(dense_steps=1, dense_layers=1), adaptive.attention, []

    def spy(*args, **options):
        out, figures = real(*args, **options)
        if options["density"] < 1:
            measured.append(torch.stack(figures))
        return out, figures

    with mock.patch.object(adaptive, "attention", spy):
        for time in (0.9, 0.6, 0.3):
            result(model, "Wan", time)
    density, error = torch.cat(measured, dim=1).mean(dim=1).tolist()
    assert list(report(model)) == [
        ("blocks.0.attn1", 3, 1, 0, {"dense_layers": 3}),
        ("blocks.0.attn2", 3, 1, 0, {"cross-attention": 3}),
        ("blocks.1.attn1", 3, pytest.approx(density), pytest.approx(error), {"dense_steps": 1}),
        ("blocks.1.attn2", 3, 1, 0, {"cross-attention": 3}),
    ]
    lines = [line.split() for line in str(report(model)).splitlines()]
    assert lines[0][:4] == ["layer", "calls", "density", "error"]
    assert lines[3] == f"blocks.1.attn1 3 {density:.3f} {error:.4f} dense_steps: 1".split()


def test_a_tolerance_bounds_the_reported_error():
    model = enabled(density=None, tolerance=0.2, dense_layers=1)
    result(model, "Wan", batch=1, frames=31)
    (row,) = sparse_layers(model)
    assert row.density < 1
    assert 0 < row.error < 0.3


def test_a_refiner_of_the_prompt_is_not_among_the_dense_layers():
    model = enabled("MiniMax-H3", dense_layers=1)
    result(model, "MiniMax-H3")
    assert [row.exact for row in report(model)] == [{"short sequence": 1}, {"dense_layers": 1}, {}]


def test_a_sparse_layer_hides_the_padding_of_each_prompt():
    model, arguments = enabled("Qwen-Image"), long_inputs("Qwen-Image")
    spied = mock.patch.object(adaptive, "attention", wraps=adaptive.attention)
    with spied as spy, torch.inference_mode():
        model(**arguments)
    hidden = (~spy.call_args.kwargs["mask"]).sum(dim=(1, 2, 3))
    assert hidden.tolist() == (~arguments["encoder_hidden_states_mask"]).sum(dim=1).tolist()


def test_only_that_instance_changes_until_disable():
    model, other = long_model("Wan"), long_model("Wan")
    stock = result(model, "Wan")
    before = [(type(module), set(vars(module))) for module in model.modules()]
    for _ in range(2):
        enable_adaptive_attention(model, **SPARSE)
    assert not torch.equal(result(model, "Wan"), stock)
    assert torch.equal(result(other, "Wan"), stock)
    assert model.state_dict().keys() == other.state_dict().keys()
    disable(model)
    assert torch.equal(result(model, "Wan"), stock)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert not model._forward_pre_hooks and not model._forward_hooks


def test_an_interrupted_call_leaves_other_models_alone():
    model = enabled()
    interrupt = mock.patch.object(adaptive, "attention", side_effect=KeyboardInterrupt)
    with interrupt as spy:
        with pytest.raises(KeyboardInterrupt):
            result(model, "Wan")
        result(long_model("Wan"), "Wan")
    assert spy.call_count == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_enabled_and_has_its_own_report(clone):
    model = enabled()
    twin = clone(model)
    assert torch.equal(result(twin, "Wan"), result(model, "Wan"))
    disable(twin)
    assert {row.calls for row in report(model)} == {1}
    assert torch.equal(result(twin, "Wan"), result(long_model("Wan"), "Wan"))


def test_adaptive_and_sparse_attention_replace_each_other():
    model = long_model("Wan")
    enable_sparse_attention(model, density=1)
    enable_adaptive_attention(model, **SPARSE)
    assert torch.equal(result(model, "Wan"), result(enabled(), "Wan"))
    enable_sparse_attention(model, density=1)
    assert_matches(result(model, "Wan"), result(long_model("Wan"), "Wan"))


def test_processors_may_be_replaced_afterwards():
    model = enabled("CogVideoX")
    model.fuse_qkv_projections()
    with torch.no_grad():
        result(model, "CogVideoX")
    assert len(sparse_layers(model)) == 2


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(autocast):
    model, arguments = enabled(density=1), long_inputs("Wan", batch=1)
    expected = model(**arguments).sample
    if not autocast:
        cast(model, "cpu", torch.bfloat16)
        arguments = {name: tensor.bfloat16() for name, tensor in arguments.items()}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_matches(model(**arguments).sample.bfloat16(), expected)


def test_lora():
    peft = pytest.importorskip("peft")

    def with_adapter(model):
        torch.manual_seed(1)
        model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
        return model.requires_grad_(False)

    expected = result(with_adapter(long_model("Wan")), "Wan")
    model = with_adapter(enabled(density=1))
    assert_matches(result(model, "Wan"), expected)
    assert len(sparse_layers(model)) == 2
    assert relative_error(result(long_model("Wan"), "Wan"), expected) > 1e-3


def offload_groups(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def offload_sequentially(model):
    accelerate.cpu_offload(model, torch.device("cpu"))


@pytest.mark.parametrize("offload", [offload_groups, offload_sequentially])
@pytest.mark.parametrize("first", ["offload", "enable"])
def test_offloading(offload, first):
    model = enabled() if first == "enable" else long_model("Wan")
    offload(model)
    if first == "offload":
        enable_adaptive_attention(model, **SPARSE)
    assert torch.equal(result(model, "Wan", batch=1), result(enabled(), "Wan", batch=1))
    disable(model)
    assert torch.equal(result(model, "Wan", batch=1), result(long_model("Wan"), "Wan", batch=1))


def test_a_cache_of_blocks_skips_calls_and_steps_still_count():
    model = enabled(dense_steps=2)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    for time in (0.9, 0.6, 0.3):
        with model.cache_context("cond"):
            result(model, "Wan", time, batch=1)
    assert [(row.calls, row.exact) for row in report(model)[::2]] == [
        (3, {"dense_steps": 2}),
        (1, {"dense_steps": 1}),
    ]


def test_a_cache_of_attention_comes_and_goes():
    model = long_model("CogVideoX")
    model.enable_cache(
        diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
        )
    )
    enable_adaptive_attention(model, **SPARSE)
    for _ in range(2):
        with model.cache_context("cond"):
            result(model, "CogVideoX", batch=1)
    assert [row.calls for row in sparse_layers(model)] == [1, 1]
    model.disable_cache()
    result(model, "CogVideoX", batch=1)
    assert [row.calls for row in sparse_layers(model)] == [2, 2]


@pytest.mark.compile
def test_one_graph_serves_every_step():
    torch.compiler.reset()
    settings = {"dense_steps": 0.2, "dense_layers": 1}
    eager, model = enabled(**settings), enabled(**settings)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    result(compiled, "Wan", 1.0, batch=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        for time in (1.0, 0.5, 1.0):
            assert_matches(
                result(compiled, "Wan", time, batch=1), result(eager, "Wan", time, batch=1)
            )
    assert exact_calls(compiled, "blocks.1.attn1") == {"dense_steps": 3}
    assert {row.calls for row in report(compiled)} == {4}


@pytest.mark.compile
def test_one_graph_serves_every_block_and_new_settings():
    torch.compiler.reset()
    name, graphs = "Qwen-Image", []
    model = long_model(name, num_layers=3)
    model.compile_repeated_blocks(
        fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward
    )
    stock = result(model, name, batch=1)
    for dense_layers in (1, 2):
        enable_adaptive_attention(model, density=0.25, dense_steps=0, dense_layers=dense_layers)
        result(model, name, batch=1)
        assert len(sparse_layers(model)) == 3 - dense_layers
    disable(model)
    assert torch.equal(result(model, name, batch=1), stock)
    assert len(graphs) == 2


def test_two_processes_with_ulysses_match_one(tmp_path):
    torchrun(2, diffusers_ranks.__file__, tmp_path)
    real = adaptive.attention

    def head_by_head(q, k, v, *, out, **options):
        """Each process has one head, and spends its own budget."""
        for *qkv, part in zip(*(x.split(1, dim=2) for x in (q, k, v, out)), strict=True):
            _, figures = real(*qkv, out=part, **options)
        return out, figures

    for name in diffusers_ranks.NAMES:
        stock = result(long_model(name), name)
        with mock.patch.object(adaptive, "attention", head_by_head):
            sparse = result(enabled(name), name)
        for rank in range(2):
            ranks = torch.load(tmp_path / f"{name}-{rank}.pt")
            assert_matches(ranks["exact"], stock)
            error = relative_error(sparse, stock)
            assert relative_error(ranks["sparse"], stock) == pytest.approx(error, rel=0.2)
            if name == "Wan":  # Qwen-Image's shards join in another order, and so regroup otherwise
                assert relative_error(ranks["sparse"], sparse) < 0.1 * error
            assert ranks["densities"] == pytest.approx([0.25] * 2, abs=0.03)
