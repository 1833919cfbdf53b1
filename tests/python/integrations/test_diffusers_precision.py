"""precision="int8" in the models of diffusers: which calls round, and what the report says."""

import pytest
import torch
from diffusers_helpers import cast, dtype_on, inputs, relative_error, transformer
from diffusers_long_models import exact_calls, long_inputs, long_model, result
from engine_calls import record_engine_calls
from helpers import on_each_device, raises

from skiptile.integrations import _precision
from skiptile.integrations.diffusers import (
    enable_adaptive_attention,
    enable_sparse_attention,
    report,
)

pytestmark = pytest.mark.filterwarnings("ignore:diffusers.enable_sparse")  # these videos are tiny


@pytest.fixture
def calls(monkeypatch):
    return record_engine_calls(monkeypatch)


def wan_result(model, time=0.5, **sizes):
    arguments = long_inputs("Wan", time, batch=1, **sizes)
    for name in ("hidden_states", "encoder_hidden_states"):
        arguments[name] = arguments[name].to(model.dtype)
    return model(**{name: x.to(model.device) for name, x in arguments.items()}).sample.cpu().float()


@on_each_device
@pytest.mark.filterwarnings("error:diffusers.enable_adaptive")
def test_8_bits_alone_are_measured_once_in_each_layer(device, calls):
    model = cast(long_model("Wan"), device, dtype_on(device))
    stock = wan_result(model)
    enable_adaptive_attention(model, density=1, precision="int8")
    first, second = wan_result(model), wan_result(model)
    assert calls == ["adaptive int8"] * 2 + ["dense int8"] * 2
    assert torch.equal(first, second)
    assert 1e-6 < relative_error(first, stock) < 0.01
    own, cross = report(model)[:2]
    assert (own.calls, own.density, own.exact) == (2, 1, {"unmeasured (int8)": 1})
    assert 1e-4 < own.error < 0.06
    assert cross.exact == {"cross-attention": 2}
    assert str(report(model)).splitlines()[0].endswith("dense calls")


@pytest.mark.filterwarnings("ignore:diffusers.enable_adaptive")
@pytest.mark.parametrize(
    ("budget", "dense", "mark"),
    [
        ({"density": 0.25}, "dense int8", " (int8)"),
        ({"tolerance": 0.1}, "dense", ""),
        ({}, "dense", ""),
    ],
)
def test_dense_steps_and_layers_round_unless_there_is_a_tolerance(calls, budget, dense, mark):
    model = long_model("Wan")
    enable_adaptive_attention(model, dense_steps=1, precision="int8", **budget)
    wan_result(model, 0.9), wan_result(model, 0.5)
    assert calls == [dense] * 3 + ["adaptive int8"]
    assert exact_calls(model, "blocks.0.attn1") == {f"dense_layers{mark}": 2}
    assert exact_calls(model, "blocks.1.attn1") == {f"dense_steps{mark}": 1}


@pytest.mark.parametrize(
    ("budget", "call", "reason"),
    [({"density": 1}, "dense int8", "mask (int8)"), ({"tolerance": 0.1}, "dense", "mask")],
)
def test_a_bias_rounds_unless_there_is_a_tolerance(calls, budget, call, reason):
    model = long_model("Wan")
    layer, x, bias = model.blocks[0].attn1, torch.randn(1, 2048, 32), torch.randn(1, 1, 1, 2048)
    stock = layer(x, None, bias)
    enable_adaptive_attention(model, dense_steps=0, precision="int8", **budget)
    assert relative_error(layer(x, None, bias), stock) < 0.02
    assert (calls, exact_calls(model, "blocks.0.attn1")) == ([call], {reason: 1})


def test_dense_8_bit_calls_hide_padded_keys_and_queries():
    name = "HunyuanVideo-1.5"
    model = long_model(name)
    enable_adaptive_attention(model, density=1, precision="int8")
    measured, unmeasured = result(model, name, batch=1), result(model, name, batch=1)
    assert exact_calls(model, "transformer_blocks.0.attn") == {"unmeasured (int8)": 1}
    assert torch.equal(measured, unmeasured)


def test_it_warns_if_every_sequence_is_too_short(calls):
    model = long_model("Wan")
    enable_adaptive_attention(model, density=1, precision="int8")
    with pytest.warns(UserWarning, match=r"no layer can run in 8 bits \(short sequence: 2"):
        wan_result(model, frames=2)
    assert calls == []


@on_each_device
@pytest.mark.parametrize("name", ["HunyuanVideo", "Wan", "CogVideoX-1.5"])
def test_sparse_videogens_layers_round_on_long_videos(device, name, calls, monkeypatch):
    model, arguments = transformer(name, device), inputs(name, device)
    enable_sparse_attention(model, density=0.25, dense_steps=0, dense_layers=1, precision="int8")
    unrounded = model(**arguments).sample.cpu().float()
    monkeypatch.setattr(_precision, "FEWEST_QUERIES_AND_KEYS", 500)
    rounded = model(**arguments).sample
    assert calls == ["dense", "video", "dense int8", "video int8"]
    assert 1e-5 < relative_error(rounded, unrounded) < 0.1


@pytest.mark.parametrize("enable", [enable_adaptive_attention, enable_sparse_attention])
@pytest.mark.parametrize("precision", ["fp4", 8, torch.int8])
def test_a_bad_precision_leaves_the_model_as_it_was(enable, precision):
    model = long_model("Wan")
    enable_sparse_attention(model)
    processors = model.attn_processors
    with raises(ValueError, f"diffusers.{enable.__name__}", "precision"):
        enable(model, precision=precision)
    assert model.attn_processors == processors
