"""The ComfyUI node, on a stand-in for the way that ComfyUI calls its patches."""

import logging
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from engine_calls import record_engine_calls
from helpers import on_each_device
from torch.nn.functional import scaled_dot_product_attention

from skiptile import adaptive
from skiptile.attention import dense as dense_attention
from skiptile.integrations.comfyui import AdaptiveAttention, _override

TOKENS, HEADS, HEAD_DIM = 2100, 2, 16
OVERRIDE = "optimized_attention_override"
STOCK = "left to ComfyUI"
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def stock_attention(*arguments, **keywords):
    return STOCK


def attention(*arguments, transformer_options, **keywords):
    """An override gets the stock function, and then the call as the model wrote it."""
    call = stock_attention
    if OVERRIDE in transformer_options:
        call = partial(transformer_options[OVERRIDE], stock_attention)
    return call(*arguments, transformer_options=transformer_options, **keywords)


class Model:
    """Runs `forward(attention)` at each noise level, inside the wrappers that nodes have added."""

    def __init__(self, forward, wrappers=()):
        self.forward, self.wrappers = forward, dict(wrappers)

    def clone(self):
        return Model(self.forward, self.wrappers)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = (*self.wrappers.get((kind, key), ()), wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def wrapped(self, wanted, call):
        for (kind, _), wrappers in self.wrappers.items():
            for wrapper in wrappers if kind == wanted else ():
                call = partial(wrapper, call)
        return call

    def sample(self, sigmas=(1.0,), **options):
        def apply_model(x, t, c_concat, c_crossattn, control, transformer_options, *, condition):
            return self.forward(partial(attention, transformer_options=transformer_options))

        def steps(noise):
            step = self.wrapped("apply_model", apply_model)
            levels = (torch.full((2,), sigma) for sigma in sigmas)
            return [step(noise, t, None, None, None, options, condition=1) for t in levels]

        with torch.inference_mode():
            return self.wrapped("outer_sample", steps)(torch.zeros(2))


def patch(model, **settings):
    inputs = {"mode": "density", "value": 0.25, "dense_steps": 0.0, "dense_layers": 0} | settings
    (patched,) = getattr(AdaptiveAttention(), AdaptiveAttention.FUNCTION)(model=model, **inputs)
    return patched


def run(forward, **settings):
    (result,) = patch(Model(forward), **settings).sample()
    return result


def tensors(batch=1, tokens=TOKENS, head_dim=HEAD_DIM):
    """q, k and v, each [batch, tokens, heads, head_dim]."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, batch, tokens, HEADS, head_dim, generator=generator)


def layers(count):
    """A model whose result has a letter for each self-attention layer: dense or sparse."""
    q, k, v = tensors().flatten(3)

    def forward(attend):
        assert attend(q[:, :77], k[:, :77], v[:, :77], HEADS) is STOCK  # the text's own layer
        letters = ""
        for _ in range(count):
            letters += "d" if attend(q, k, v, HEADS) is STOCK else "s"
            assert attend(q, k[:, :512], v[:, :512], heads=HEADS) is STOCK
        return letters

    return forward


def test_the_custom_node_runs_with_the_defaults_that_it_declares():
    entry = runpy.run_path(str(Path(__file__).parents[3] / "comfyui" / "__init__.py"))
    node = entry["NODE_CLASS_MAPPINGS"]["SkiptileAdaptiveAttention"]
    assert entry["NODE_DISPLAY_NAME_MAPPINGS"].keys() == entry["NODE_CLASS_MAPPINGS"].keys()
    inputs = node.INPUT_TYPES()["required"]
    assert inputs.pop("model") == node.RETURN_TYPES == ("MODEL",)
    defaults = {name: details["default"] for name, (_, details) in inputs.items()}
    assert defaults == {"mode": "tolerance", "value": 0.05, "dense_steps": 0.2, "dense_layers": 1}
    (model,) = getattr(node(), node.FUNCTION)(model=Model(layers(2)), **defaults)
    assert model.sample([5, 4], sample_sigmas=torch.arange(5.0, -1, -1)) == ["dd", "ds"]


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_each_layout_gets_adaptive_attention(skip_reshape, skip_output_reshape):
    q, k, v = tensors(batch=2)
    given = [x.transpose(1, 2).contiguous() if skip_reshape else x.flatten(2) for x in (q, k, v)]
    out = run(lambda attend: attend(*given, HEADS, None, None, skip_reshape, skip_output_reshape))
    expected = adaptive.attention(q, k, v, density=0.25)
    assert_close(out, expected.transpose(1, 2) if skip_output_reshape else expected.flatten(2))


def test_a_tolerance_reaches_the_call():
    q, k, v = tensors(tokens=8192)
    v += 1  # averages then stand in well for values
    given = [x.flatten(2) for x in (q, k, v)]
    out = run(lambda attend: attend(*given, HEADS), mode="tolerance", value=0.2)
    expected, report = adaptive.attention(q, k, v, tolerance=0.2, return_report=True)
    assert report.density < 1
    assert_close(out, expected.flatten(2))


def test_a_scale_and_grouped_heads():
    q, k, v = tensors()
    k, v = k[:, :, :1], v[:, :, :1]
    given, options = [x.flatten(2) for x in (q, k, v)], {"scale": 0.5, "enable_gqa": True}
    out = run(lambda attend: attend(*given, heads=HEADS, **options), value=1)
    exact = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    assert_close(out, exact.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("shape", [(2, 1, TOKENS), (2, 1, 1, TOKENS), (1, TOKENS)])
@pytest.mark.parametrize("additive", [False, True])
def test_padding_is_hidden(shape, additive):
    q, k, v = tensors(batch=2).transpose(2, 3)
    real = torch.arange(TOKENS) < torch.tensor([2060, 2090])[: shape[0], None]
    mask = torch.where(real, 0, torch.finfo(torch.float32).min) if additive else real
    options = {"mask": mask.view(shape), "skip_reshape": True, "skip_output_reshape": True}
    out = run(lambda attend: attend(q, k, v, HEADS, **options), value=1)
    assert_close(out, scaled_dot_product_attention(q, k, v, real[:, None, None]))


def test_a_mask_is_read_once_in_a_pass_and_a_bias_stays_exact(monkeypatch):
    read, padding_of = [], _override.padding_of
    monkeypatch.setattr(_override, "padding_of", lambda *x: read.append(x) or padding_of(*x))
    q, k, v = tensors().flatten(3)
    padding, bias = torch.zeros(1, 1, TOKENS), torch.rand(1, 1, TOKENS)
    masks = padding, padding, bias, bias, None
    results = run(lambda attend: [attend(q, k, v, HEADS, mask) for mask in masks])
    assert [result is STOCK for result in results] == [False, False, True, True, False]
    assert len(read) == 2


def test_dense_layers_start_again_in_every_pass():
    assert patch(Model(layers(3)), dense_layers=2).sample([1, 1, 0.5]) == ["dds"] * 3


@pytest.mark.parametrize(
    ("share", "expected"),
    [(0, "sssssss"), (0.05, "dddssss"), (0.25, "dddssss"), (0.5, "dddddss"), (1, "ddddddd")],
)
def test_dense_steps_go_by_the_noise_level(share, expected):
    schedule = torch.tensor([8.0, 4, 2, 1, 0.5])
    passes = [8, 8, 6, 4.00001, 3, 2, 0.5]  # guidance, midpoints, a rounding error, the very end
    model = patch(Model(layers(1)), dense_steps=share)
    for _ in range(2):
        assert "".join(model.sample(passes, sample_sigmas=schedule)) == expected


def test_dense_steps_need_a_schedule():
    with pytest.raises(ValueError, match=r"dense_steps is 0\.2, but must be 0 with this sampler"):
        run(layers(1), dense_steps=0.2)


def test_the_given_model_stays_as_it_is_and_a_second_node_replaces_the_first():
    model = Model(layers(3))
    first = patch(model, dense_layers=1)
    second = patch(first, dense_layers=2)
    assert [each.sample() for each in (model, first, second)] == [["ddd"], ["dss"], ["dds"]]


def test_another_nodes_override_gets_the_exact_calls():
    keys = []

    def other(stock, q, k, *arguments, **keywords):
        keys.append(k.shape[1])
        return stock(q, k, *arguments, **keywords)

    assert patch(Model(layers(2)), dense_layers=1).sample([1, 1], **{OVERRIDE: other}) == ["ds"] * 2
    assert keys == [77, TOKENS, 512, 512] * 2


def test_each_run_logs_its_own_density_and_error(caplog):
    caplog.set_level(logging.INFO)
    q, k, v = tensors(batch=2)
    model = patch(Model(lambda attend: attend(q.flatten(2), k.flatten(2), v.flatten(2), HEADS)))
    model.sample([1, 0.5])
    _, (density, error) = adaptive.attention(q, k, v, density=0.25, return_report=True)
    assert f"density {density.mean():.3f} and mean error {error.mean():.3f}" in caplog.text
    assert "changed nothing" not in caplog.text

    q, k, v = tensors(tokens=100)
    model.sample()
    assert caplog.records[-1].levelno == logging.WARNING
    assert "changed nothing" in caplog.records[-1].message


def test_precision_is_an_optional_input_whose_default_changes_nothing():
    ((name, (choices, details)),) = AdaptiveAttention.INPUT_TYPES()["optional"].items()
    assert (name, choices) == ("precision", [details["default"], "int8"])
    q, k, v = tensors()
    forward = self_attention(q, k, v)
    assert torch.equal(run(forward, precision=details["default"])[0], run(forward)[0])


def self_attention(q, k, v, layers=1, **options):
    """A model that returns each layer's result in q's shape, or STOCK."""

    def forward(attend):
        given = [x.flatten(2) for x in (q, k, v)]
        assert attend(given[0], *(x[:, :512] for x in given[1:]), HEADS) is STOCK
        results = [attend(*given, HEADS, **options) for _ in range(layers)]
        return [out if out is STOCK else out.view(q.shape) for out in results]

    return forward


def tensors_on(device, **sizes):
    return tensors(**sizes).to(device, torch.float32 if device == "cpu" else torch.bfloat16)


@on_each_device
def test_8_bits_alone_need_no_schedule_and_hide_padding(device, caplog):
    caplog.set_level(logging.INFO)
    q, k, v = tensors_on(device)
    real = (torch.arange(TOKENS, device=device) < 2060).view(1, 1, 1, -1)
    settings = {"value": 1, "dense_steps": 0.2, "dense_layers": 1, "precision": "int8"}
    expected = dense_attention(q, k, v, mask=real, scale=0.5, precision="int8")
    for out in run(self_attention(q, k, v, 2, mask=real, scale=0.5), **settings):
        assert torch.equal(out, expected)
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "dense self-attention ran in 8 bits"
    ]


@on_each_device
def test_under_a_density_dense_and_sparse_calls_are_in_8_bits(device):
    q, k, v = tensors_on(device)
    model = patch(
        Model(self_attention(q, k, v, 2)), dense_steps=0.5, dense_layers=1, precision="int8"
    )
    first, (dense_layer, sparse) = model.sample([2, 1], sample_sigmas=torch.tensor([2.0, 1, 0]))
    expected = dense_attention(q, k, v, precision="int8")
    assert all(torch.equal(out, expected) for out in (*first, dense_layer))
    assert torch.equal(sparse, adaptive.attention(q, k, v, density=0.25, precision="int8"))


def test_under_a_tolerance_only_adaptive_attention_may_round(monkeypatch):
    engine_calls = record_engine_calls(monkeypatch)
    settings = {"mode": "tolerance", "dense_steps": 0.5, "dense_layers": 1, "precision": "int8"}
    model = patch(Model(layers(2)), **settings)
    assert model.sample([2, 1], sample_sigmas=torch.tensor([2.0, 1, 0])) == ["dd", "ds"]
    assert engine_calls == ["adaptive int8"]


def test_the_log_tells_8_bits_from_sparsity(caplog):
    run(layers(1), dense_layers=1, precision="int8")
    assert "made nothing sparse" in caplog.messages[-1]
    assert run(self_attention(*tensors(tokens=100)), value=1, precision="int8") == [STOCK]
    assert "changed nothing" in caplog.messages[-1]


@pytest.mark.compile
def test_8_bit_layers_compile_as_one_graph():
    forward = self_attention(*tensors(), 2)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    settings = {"dense_layers": 1, "precision": "int8"}
    assert_close(run(compiled, **settings), run(forward, **settings))


@pytest.mark.compile
def test_a_pass_compiles_as_one_graph():
    q, k, v = tensors().flatten(3)

    def forward(attend):
        return [attend(q, k, v, HEADS) for _ in range(2)]

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    for dense, sparse in patch(Model(compiled), dense_layers=1).sample([1, 0.5]):
        assert dense == STOCK
        assert_close(sparse, run(forward)[0])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"mode": "speed"}, ValueError, "mode is 'speed'"),
        ({"value": 0}, ValueError, "density is 0"),
        ({"value": None}, TypeError, "density is None"),
        ({"mode": "tolerance", "value": 1.5}, ValueError, "tolerance is 1.5"),
        ({"dense_steps": 10}, ValueError, "dense_steps is 10"),
        ({"dense_steps": float("nan")}, ValueError, "dense_steps is nan"),
        ({"precision": "fp4"}, ValueError, "precision is 'fp4'"),
        ({"dense_layers": -1}, ValueError, "dense_layers is -1"),
        ({"dense_layers": 0.5}, TypeError, "dense_layers is 0.5"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        patch(Model(None), **settings)
