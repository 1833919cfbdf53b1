"""enable_fused_rope against the stock models, alone and with enable_topk."""

import copy
import sys

import pytest
import torch
import transformers
from helpers import on_each_device, raises
from topk_helpers import SMALL
from transformers_helpers import (
    EVERY_BLOCK,
    MULTI_AXIS,
    assert_as_accurate,
    assert_same_generation,
    assert_same_in_fp32,
    generate,
    mask_without,
    narrow_,
    random_tokens,
    tiny_model,
    tiny_vision_language_model,
    unequal_axes,
    with_reference,
    with_topk,
)

from skiptile.integrations.transformers import disable, enable_fused_rope, enable_topk


def fused(model):
    model = copy.deepcopy(model)
    enable_fused_rope(model)
    return model


def hidden_states(model, tokens, positions, **options):
    """Prefill, then one step from the cache."""
    cache = transformers.DynamicCache(config=model.config)
    tokens, positions = tokens.to(model.device), positions.to(model.device)
    parts = [
        model(tokens[:, part], position_ids=positions[..., part], past_key_values=cache, **options)
        for part in (slice(-1), slice(-1, None))
    ]
    return torch.cat([part.last_hidden_state for part in parts], dim=1)


def forbid_stock_steps(model, monkeypatch):
    monkeypatch.delattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb")
    for name, module in model.named_modules():
        if name.endswith(("q_norm", "k_norm")):
            module.register_forward_hook(lambda *_: pytest.fail("the stock norm ran"))


@on_each_device
@pytest.mark.parametrize("name", MULTI_AXIS)
def test_matches_stock(device, name, monkeypatch):
    stock, tokens = tiny_model(name, attn_implementation="eager"), random_tokens(2, 19)
    own_rows, shared_row = unequal_axes(2, 19), unequal_axes(1, 19)
    expected = [hidden_states(stock, tokens, positions) for positions in (own_rows, shared_row)]
    model = fused(stock).to(device)
    forbid_stock_steps(model, monkeypatch)
    actual = [hidden_states(model, tokens, positions) for positions in (own_rows, shared_row)]
    assert_same_in_fp32(actual, expected)


@on_each_device
@pytest.mark.parametrize("name", ["Qwen3VLText", "Ernie4_5_VLMoeText"])
def test_with_topk_is_as_accurate_as_stock_in_bf16(device, name):
    stock = tiny_model(name, attn_implementation="eager")
    inputs = random_tokens(2, 70), unequal_axes(2, 70)
    exact = hidden_states(stock, *inputs)
    narrow_(stock, device, torch.bfloat16)
    actual = hidden_states(with_topk(fused(stock), EVERY_BLOCK), *inputs)
    assert_as_accurate(actual, hidden_states(stock, *inputs), exact)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen3_5Text", {"layer_types": ["linear_attention", "full_attention"]}),
        ("Qwen3VLText", {"rms_norm_eps": 0.5}),
        ("Qwen3_5Text", {"rms_norm_eps": 0.5}),
        (
            "Qwen2_5_VLText",
            {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        ),
        (
            "Qwen3VLText",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e2}},
        ),
    ],
    ids=["linear_layer", "eps", "eps_of_qwen3_5", "sliding_window", "yarn"],
)
def test_keeps_the_models_other_settings(name, changes):
    stock, mask = tiny_model(name, **changes), mask_without(19, slice(0), slice(4))
    inputs = {"attention_mask": mask, "position_ids": unequal_axes(2, 19)}
    tokens = random_tokens(2, 19)
    actual, expected = (model(tokens, **inputs)[0][mask.bool()] for model in (fused(stock), stock))
    assert_same_in_fp32(actual, expected)


def test_eager_attention_still_gives_its_weights():
    stock, tokens = tiny_model("Glm4vText", attn_implementation="eager"), random_tokens(1, 9)
    actual, expected = (m(tokens, output_attentions=True).attentions for m in (fused(stock), stock))
    assert len(actual) == 2
    assert_same_in_fp32(actual, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_with_an_image_generates_the_same_with_both_features(cache):
    stock, inputs = tiny_vision_language_model()
    options = {"cache_implementation": cache, **inputs}
    model = fused(stock)
    assert_same_generation(generate(model, **options), generate(stock, **inputs))
    enable_topk(model, SMALL)
    assert_same_generation(generate(model, **options), generate(with_reference(stock), **inputs))


@pytest.mark.parametrize("name", [name.removesuffix("Text") for name in MULTI_AXIS])
def test_every_whole_model_passes_only_arguments_that_are_known(name):
    stock, inputs = tiny_vision_language_model(name)
    model = fused(stock)
    if name != "Qwen3_5":  # its heads are too wide
        enable_topk(model, EVERY_BLOCK)
    assert_same_generation(generate(model, **inputs), generate(stock, **inputs))
    labelled = {**inputs, "labels": inputs["input_ids"], "output_hidden_states": True}
    assert_same_in_fp32(model(**labelled).loss, stock(**labelled).loss)


def test_other_instances_and_a_disabled_one_run_the_stock_code():
    model, other = tiny_model("Qwen3VLText"), tiny_model("Qwen3VLText")
    tokens, before = random_tokens(1, 150), set(vars(model.layers[0].self_attn))
    expected = other(tokens)[0]
    for _ in range(2):
        enable_fused_rope(model)
        enable_topk(model, SMALL)
    assert not torch.equal(model(tokens)[0], expected)
    assert torch.equal(other(tokens)[0], expected)
    disable(model)
    assert torch.equal(model(tokens)[0], expected)
    assert set(vars(model.layers[0].self_attn)) == before


def test_runs_inside_the_wrapper_of_a_device_map(monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    model, tokens = tiny_model("Glm4vText"), random_tokens(1, 9)
    expected, layer = model(tokens)[0], model.layers[0].self_attn
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu"))
    wrapper = layer.forward
    enable_fused_rope(model)
    with monkeypatch.context() as patch:
        forbid_stock_steps(model, patch)
        assert_same_in_fp32(model(tokens)[0], expected)
    disable(model)
    assert layer.forward is wrapper
    assert torch.equal(model(tokens)[0], expected)


@pytest.mark.compile
@pytest.mark.parametrize("name", ["Qwen3_5Text", "Glm4vText"])
def test_compiles_into_one_graph(name):
    torch.compiler.reset()
    stock, tokens = tiny_model(name), random_tokens(2, 19)
    options = {"position_ids": unequal_axes(2, 19), "use_cache": False}
    compiled = torch.compile(fused(stock), fullgraph=True, backend="aot_eager")
    assert_same_in_fp32(compiled(tokens, **options)[0], stock(tokens, **options)[0])


def test_an_unsupported_model_gets_the_list_of_supported_ones():
    names = "Qwen2.5-VL", "Qwen3-VL", "Qwen3.5", "GLM-4.1V", "GLM-4.5V", "Ernie-4.5-VL"
    with raises(ValueError, "enable_fused_rope", "LlamaForCausalLM", *names):
        enable_fused_rope(tiny_model())


def test_a_replaced_forward_is_refused_and_no_layer_changes():
    model = tiny_model("Glm4vText")
    model.layers[1].self_attn.forward = print
    with raises(ValueError, "enable_fused_rope", "layer 1", "forward"):
        enable_fused_rope(model)
    assert "forward" not in vars(model.layers[0].self_attn)
    disable(model)
    assert model.layers[1].self_attn.forward is print


@pytest.mark.parametrize("name", MULTI_AXIS)
def test_a_model_that_has_come_to_rotate_in_another_way_is_refused(name, monkeypatch):
    model = tiny_model(name)
    module = sys.modules[type(model).__module__]
    stock = module.apply_rotary_pos_emb
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda q, k, c, s: stock(q, k, c, -s))
    with raises(ValueError, "enable_fused_rope", type(model.layers[0].self_attn).__name__):
        enable_fused_rope(model)


def test_enabling_leaves_the_random_numbers_alone():
    model = tiny_model("Qwen3VLText")
    before = torch.get_rng_state()
    enable_fused_rope(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_attention_function_gets_the_arguments_that_it_names():
    gains = []

    def attend(module, query, *others, gain, **options):
        gains.append(gain)
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("with_gain", attend)
    fused(tiny_model("Glm4vText", attn_implementation="with_gain"))(random_tokens(1, 4), gain=3)
    assert gains == [3, 3]


@pytest.mark.parametrize("implementation", ["skiptile", "skiptile_int8"])
def test_an_argument_of_skiptiles_attention_reaches_it(implementation):
    stock, tokens = tiny_model("Qwen3VLText"), random_tokens(1, 20)
    stock.set_attn_implementation(implementation)
    expected = stock(tokens, softcap=0.5).last_hidden_state
    assert not torch.allclose(expected, stock(tokens).last_hidden_state, atol=1e-4)
    assert_same_in_fp32(fused(stock)(tokens, softcap=0.5).last_hidden_state, expected)
