"""enable_adaptive_attention: which calls are sparse, the report, and switching on and off."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from helpers import on_each_device
from transformers_helpers import (
    EVERY_BLOCK,
    assert_close_on,
    assert_same_generation,
    assert_same_in_fp32,
    generate,
    mask_without,
    placed,
    random_tokens,
    relative_error,
    tiny_model,
    with_adaptive,
    with_topk,
)
from transformers_models import LEFT, MODELS, NO_PADDING, build, generated, inputs_for, real_outputs

from skiptile.integrations.transformers import (
    disable,
    enable_adaptive_attention,
    enable_topk,
    report,
)

LONG = 2200
OPERATION = "^transformers.enable_adaptive_attention: "


def implementations(model):
    configs = [vars(module).get("config") for module in model.modules()]
    return [config._attn_implementation for config in configs if config]


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.mark.parametrize("name", MODELS)
def test_every_model_keeps_its_results_with_a_budget_that_covers_it(name):
    stock, inputs = build(name, "eager"), inputs_for(name, NO_PADDING, LEFT)
    model = with_adaptive(stock, density=1, keys=64)
    assert_same_in_fp32(real_outputs(model, inputs), real_outputs(stock, inputs))
    assert len(report(model)) >= 1
    if stock.can_generate():
        options = {"max_cache_len": 100, "cache_implementation": "static"}
        if stock.config.is_encoder_decoder or name == "Llama4Text":
            options = {}  # transformers 5.17 fails on Llama 4's static cache
        assert_same_generation(generated(model, inputs, **options), generated(stock, inputs))


@on_each_device
@pytest.mark.parametrize("name", ["Llama", "Qwen3"])
def test_a_long_padded_prompt_is_stock_at_density_one_and_sparse_below(device, name):
    stock = placed(tiny_model(name, num_hidden_layers=1), device)
    tokens, mask = random_tokens(2, LONG).to(device), mask_without(LONG, NO_PADDING, LEFT)
    full, sparse = (with_adaptive(stock, density=density) for density in (1, 0.3))
    expected, exact, approximate = (
        model(tokens, mask.to(device)).logits.cpu()[mask.bool()] for model in (stock, full, sparse)
    )
    assert_close_on(device, exact, expected)
    assert 0.1 < relative_error(approximate, expected) < 1
    assert_close_on(device, approximate[:128], expected[:128])  # it takes all of its blocks
    ((layer, calls, density, error, exact, decode_steps),) = report(sparse)
    assert (layer, calls, exact, decode_steps) == ("model.layers.0.self_attn", 1, {}, 0)
    assert density == pytest.approx(0.3, abs=0.03)
    assert error > 0.05


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_late_chunks_of_a_prompt_are_sparse(device, cache):
    stock = placed(tiny_model(num_hidden_layers=1), device)
    tokens = random_tokens(1, 2 * LONG).to(device)
    options = {"prefill_chunk_size": 1100, "cache_implementation": cache, "disable_compile": True}
    expected = generate(stock, tokens, new_tokens=1).logits[0]
    full, sparse = (with_adaptive(stock, density=density) for density in (1, 0.3))
    assert_close_on(device, generate(full, tokens, new_tokens=1, **options).logits[0], expected)
    logits = generate(sparse, tokens, new_tokens=1, **options).logits[0]
    assert relative_error(logits, expected) > 0.1
    (row,) = report(sparse)
    assert row.calls == 4
    assert row.exact.get("short context", 0) <= 1
    assert row.density < 0.5


def test_the_default_tolerance_leaves_short_prompts_exact_and_holds_on_long_ones():
    model = with_adaptive(tiny_model(num_hidden_layers=1, head_dim=16, initializer_range=0.3))
    model(random_tokens(1, LONG), logits_to_keep=1)
    assert report(model)[0][1:] == (1, 1, 0, {"short context": 1}, 0)
    model(random_tokens(1, 8192), logits_to_keep=1)
    (row,) = report(model)
    assert (row.calls, row.exact) == (2, {"short context": 1})
    assert row.error < 0.075


@on_each_device
def test_a_vision_tower_is_sparse_on_a_large_image(device):
    vision = MODELS["Gemma3"]["vision_config"] | {"image_size": 96}
    stock = placed(build("Gemma3", "sdpa", vision_config=vision), device)
    image = torch.randn(1, 3, 96, 96).to(device, stock.dtype)
    full, sparse = (with_adaptive(stock, density=density) for density in (1, 0.25))
    expected, exact, approximate = (m.model.vision_tower(image)[0] for m in (stock, full, sparse))
    assert_close_on(device, exact, expected)
    assert not torch.equal(approximate, exact)
    (row,) = report(sparse)
    assert "vision_tower" in row.layer
    assert row.density == pytest.approx(0.25, abs=0.03)


@on_each_device
@pytest.mark.parametrize("knows_the_window", [False, True])
def test_only_the_full_layers_of_a_mixed_model_are_sparse(device, knows_the_window):
    model = with_adaptive(placed(build("Gemma3Text"), device), density=0.3, keys=256)
    cache = transformers.DynamicCache(config=model.config if knows_the_window else None)
    generate(model, random_tokens(1, LONG).to(device), new_tokens=3, past_key_values=cache)
    sliding, full = report(model)
    assert sliding[1:] == (3, 1, 0, {"sliding window": 3}, 0)
    assert (full.calls, full.exact, full.decode_steps) == (3, {}, 2)
    assert repr(report(model)).splitlines()[:2] == [
        "layer                     calls  density   error  decode steps  exact calls",
        "model.layers.0.self_attn      3    1.000  0.0000             0  sliding window: 3",
    ]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Gemma2", {}, "soft cap"),
        ("GptOss", {}, "sinks"),
        ("Llama", {"attention_mask": torch.ones(1, 1, 40, 40).tril().bool()}, "mask or bias"),
        ("Llama", {"position_ids": torch.arange(40)[None] % 20}, "packed sequences"),
        ("Llama", {}, "short context"),
    ],
)
def test_the_report_says_why_a_call_was_exact(name, options, reason):
    model = with_adaptive(build(name), density=0.3)
    model(random_tokens(1, 40), use_cache=False, **options)
    assert report(model)[1].exact == {reason: 1}


@pytest.mark.parametrize(
    ("queries", "reason"), [(100, "few queries"), (LONG - 1, "cross-attention")]
)
def test_long_calls_that_are_not_self_attention_are_exact(queries, reason):
    model = with_adaptive(build("Bert"), density=0.3)
    attend = transformers.AttentionInterface()[model.config._attn_implementation]
    q, k = torch.randn(1, 1, queries, 16), torch.randn(1, 1, LONG, 16)
    out, _ = attend(model.encoder.layer[0].attention.self, q, k, k, None)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k)
    assert_same_in_fp32(out, expected.transpose(1, 2))
    assert report(model)[0].exact == {reason: 1}


@on_each_device
@pytest.mark.parametrize("adapter_first", [False, True])
def test_peft_adapters(device, adapter_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval().requires_grad_(False)

    stock, tokens = placed(tiny_model(), device), random_tokens(1, 100).to(device)
    if adapter_first:
        model = with_adaptive(adapted(copy.deepcopy(stock)), keys=128)
    else:
        model = adapted(with_adaptive(stock, keys=128))
    cache = transformers.StaticCache(stock.config, 200)
    model(tokens[:, :-1], past_key_values=cache)
    actual = model(tokens[:, -1:], past_key_values=cache).logits
    assert_close_on(device, actual, adapted(stock)(tokens).logits[:, -1:])
    assert [row.decode_steps for row in report(model)] == [1, 1]


@on_each_device
def test_a_pipeline(device):
    model = placed(tiny_model(), device)
    tokenizer = transformers.ByT5Tokenizer()
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    enable_adaptive_attention(pipe, keys=200)
    pipe("1, 2, " * 50, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert [row.decode_steps for row in report(pipe)] == [2, 2]
    disable(pipe)
    assert set(implementations(model)) == {"sdpa"}


def test_disable_restores_each_tower_and_no_other_model_changes():
    model = build("Gemma3", {"": "sdpa", "text_config": "eager", "vision_config": "skiptile"})
    twin = type(model)(model.config)
    before, hooks_before = implementations(model), hooks(model)
    assert len(set(before)) == 3
    for _ in range(2):
        enable_adaptive_attention(model)
    assert set(implementations(model)) == {"skiptile_adaptive"}
    assert implementations(twin) == before
    disable(model)
    assert (implementations(model), hooks(model)) == (before, hooks_before)
    with pytest.raises(ValueError, match="call enable_adaptive_attention on the model first"):
        report(model)


def test_it_replaces_topk_and_is_replaced_by_it():
    stock, tokens = tiny_model(), random_tokens(1, 200)
    model = with_adaptive(with_topk(stock))
    assert_same_in_fp32(model(tokens).logits, stock(tokens).logits)
    enable_topk(model, EVERY_BLOCK)
    with pytest.raises(ValueError, match="first"):
        report(model)
    disable(model)
    assert set(implementations(model)) == {"sdpa"}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_enabled_on_its_own(clone):
    model = with_adaptive(tiny_model(), keys=16)
    twin = clone(model)
    generate(twin, random_tokens(1, 40), new_tokens=2)
    assert ([row.decode_steps for row in report(twin)], report(model)) == ([1, 1], ())
    disable(twin)
    assert set(implementations(twin)) == {"sdpa"}
    assert set(implementations(model)) == {"skiptile_adaptive"}


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"tolerance": 0.1, "density": 0.5}, ValueError, "both"),
        ({"density": 0}, ValueError, "density is 0"),
        ({"tolerance": "low"}, TypeError, "tolerance is 'low'"),
        ({"keys": 0}, ValueError, "keys is 0"),
        ({"keys": 0.5}, TypeError, "keys is 0.5"),
    ],
)
def test_bad_settings_leave_the_model_as_it_was(settings, kind, message):
    model = with_topk(tiny_model())
    before = implementations(model), hooks(model)
    with pytest.raises(kind, match=OPERATION + message):
        enable_adaptive_attention(model, **settings)
    assert (implementations(model), hooks(model)) == before


def test_what_it_cannot_serve_is_refused_in_its_own_name():
    bloom = transformers.BloomModel(transformers.BloomConfig(vocab_size=8, n_layer=1))
    for model, kind in (bloom, ValueError), (torch.nn.Linear(1, 1), ValueError), ("x", TypeError):
        with pytest.raises(kind, match=f"{OPERATION}model is a {type(model).__name__}"):
            enable_adaptive_attention(model)
    model, tokens = with_adaptive(tiny_model()), random_tokens(1, 8)
    for options in {"novelty": 1}, {"attention_mask": torch.ones(1, 8, 8)}:
        with pytest.raises(ValueError, match=OPERATION):
            model(tokens, **options)
    with pytest.raises(ValueError, match=f"{OPERATION}.* was not given to it"):
        type(model)(model.config).eval()(tokens)


@pytest.mark.parametrize("options", [{}, {"novelty": 1}], ids=["success", "error"])
def test_the_model_does_not_keep_the_cache_alive(options):
    model, cache = with_adaptive(tiny_model(), keys=16), transformers.DynamicCache()
    model(random_tokens(1, 40), past_key_values=cache)
    try:
        model(random_tokens(1, 1), past_key_values=cache, **options)
    except ValueError:
        assert options
    pages = weakref.ref(cache.layers[0].k)
    del cache
    gc.collect()
    assert pages() is None
