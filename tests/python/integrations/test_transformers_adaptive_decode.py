"""enable_adaptive_attention on new tokens: the cache, the ways to search, and compiled steps."""

import copy

import pytest
import torch
import transformers
from helpers import on_each_device
from torch._dynamo.utils import counters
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
from transformers_models import build

import skiptile
from skiptile import adaptive
from skiptile.integrations.transformers import disable, report

NONE, LEFT = slice(0), slice(37)
each_cache = pytest.mark.parametrize("kind", ["dynamic", "static"])


def new_cache(kind, model, capacity=700):
    if kind == "static":
        return transformers.StaticCache(model.config, capacity)
    return transformers.DynamicCache()


def last_logits(model, tokens, cache, *chunks, mask=None):
    """Gives the model the tokens that follow the cache's, in chunks of those sizes."""
    for size in chunks:
        start = int(cache.get_seq_length())
        seen = None if mask is None else mask[:, : start + size].to(model.device)
        out = model(tokens[:, start : start + size].to(model.device), seen, past_key_values=cache)
    return out.logits


@pytest.fixture
def every_key(monkeypatch):
    """The cache is sketched from `keys` tokens on, but decode takes all, as stock does."""
    decode = adaptive._decode
    monkeypatch.setattr(adaptive, "_decode", lambda *given: decode(*given[:-4], 4096, *given[-3:]))


@on_each_device
@each_cache
@pytest.mark.usefixtures("every_key")
def test_steps_chunks_and_growth_keep_every_key_in_its_column(device, kind):
    stock = placed(tiny_model(), device)
    model = with_adaptive(stock, keys=32)
    tokens, mask = random_tokens(2, 600), mask_without(600, slice(50, 120, 3), LEFT)
    cache, expected = new_cache(kind, model), stock(tokens.to(device), mask.to(device)).logits
    last_logits(model, tokens, cache, 60, mask=mask)
    for size in (1, 64, 470, 4, 1):
        actual, end = last_logits(model, tokens, cache, size, mask=mask), cache.get_seq_length()
        real = mask[:, end - size : end].bool()
        assert_close_on(device, actual.cpu()[real], expected[:, end - size : end].cpu()[real])
    assert [row.decode_steps for row in report(model)] == [4, 4]


@on_each_device
@each_cache
def test_few_keys_change_the_logits(device, kind):
    stock = placed(tiny_model(), device)
    model, mask = with_adaptive(stock, keys=160), mask_without(600, NONE, LEFT)
    tokens = random_tokens(2, 600)
    sparse, dense = (
        last_logits(each, tokens, new_cache(kind, stock), 599, 1, mask=mask)
        for each in (model, stock)
    )
    assert 0.1 < relative_error(sparse, dense) < 1.3
    assert report(model)[0][1:] == (2, 1, 0, {"short context": 1}, 1)


@each_cache
@pytest.mark.usefixtures("every_key")
@pytest.mark.parametrize("name", ["Llama", "Gemma3Text", "DeepseekV3", "Qwen3_5Text", "Phi3"])
def test_beam_search_on_a_padded_batch(name, kind):
    stock, tokens = build(name, "eager"), random_tokens(2, 62)
    options = {"attention_mask": mask_without(62, NONE, LEFT), "num_beams": 3, "new_tokens": 5}
    model = with_adaptive(stock, keys=32)
    actual = generate(model, tokens, cache_implementation=kind, **options)
    assert_same_generation(actual, generate(stock, tokens, **options))
    row = report(model)[-1]
    if name == "Phi3":  # its heads have 12 channels
        assert row.exact["no sketch"] == 4
    elif name != "DeepseekV3":  # some releases cache its latents, and others its keys
        assert row.decode_steps == 4


@on_each_device
@each_cache
def test_reordered_rows_go_on_as_if_they_had_begun_there(device, kind):
    model = with_adaptive(placed(tiny_model(), device), keys=160)
    tokens, order = random_tokens(2, 500), [1, 0]
    moved, direct = (new_cache(kind, model) for _ in range(2))
    last_logits(model, tokens, moved, 498, 1)
    moved.reorder_cache(torch.tensor(order, device=device))
    expected = last_logits(model, tokens, direct, 498, 1, 1)[order]
    assert_close_on(device, last_logits(model, tokens[order], moved, 1), expected)


@on_each_device
@each_cache
def test_a_roll_back_across_the_edge_of_a_run_leaves_no_trace(device, kind):
    model = with_adaptive(placed(tiny_model(), device), keys=160)
    tokens = random_tokens(1, 520)
    guesses = torch.cat([tokens[:, :505], random_tokens(1, 15)], dim=1)
    rolled, direct = (new_cache(kind, model) for _ in range(2))
    last_logits(model, guesses, rolled, 504, 1, 15)
    rolled.crop(-15)
    expected = last_logits(model, tokens, direct, 504, 1, 10, 1)
    assert torch.equal(last_logits(model, tokens, rolled, 10, 1), expected)


@pytest.mark.usefixtures("every_key")
def test_prompt_lookup():
    stock, tokens = tiny_model(), random_tokens(1, 20).repeat(1, 3)
    model = with_adaptive(stock, keys=32)
    actual = generate(model, tokens, new_tokens=20, prompt_lookup_num_tokens=9)
    assert_same_generation(actual, generate(stock, tokens, new_tokens=20))
    assert report(model)[0].decode_steps > 1


@on_each_device
@each_cache
def test_a_copied_prompt_cache_serves_several_questions(device, kind):
    model = with_adaptive(placed(tiny_model(), device), keys=160)
    prompt, prefix = random_tokens(1, 400), new_cache(kind, model)
    with torch.inference_mode():
        last_logits(model, prompt, prefix, 399, 1)
    for _ in range(2):
        tokens = torch.cat([prompt, random_tokens(1, 6)], dim=1)
        expected = last_logits(model, tokens, new_cache(kind, model), 399, 1, 5, 1)
        assert torch.equal(last_logits(model, tokens, copy.deepcopy(prefix), 5, 1), expected)
    assert prefix.get_seq_length() == 400


@each_cache
@pytest.mark.parametrize("after", ["disable", "enable_topk"])
def test_other_attention_goes_on_from_the_cache(kind, after):
    # With one layer, the cache does not depend on how earlier tokens attended.
    stock = tiny_model(num_hidden_layers=1)
    tokens, mask = random_tokens(2, 200), mask_without(200, NONE, LEFT)
    model, cache = with_adaptive(stock, keys=32), new_cache(kind, stock)
    last_logits(model, tokens, cache, 197, 1, mask=mask)
    assert report(model)[0].decode_steps == 1
    disable(model)
    model = with_topk(model, EVERY_BLOCK) if after == "enable_topk" else model
    actual = last_logits(model, tokens, cache, 1, 1, mask=mask)
    assert_same_in_fp32(actual, stock(tokens, mask).logits[:, -1:])


def test_a_cache_of_topk_attention_is_refused():
    stock, tokens, cache = tiny_model(), random_tokens(1, 50), transformers.DynamicCache()
    last_logits(with_topk(stock), tokens, cache, 49)
    with pytest.raises(ValueError, match="this cache was filled by top-k attention"):
        last_logits(with_adaptive(stock, keys=32), tokens, cache, 1)


def test_a_dynamic_cache_that_is_reset_serves_another_batch():
    model, cache = with_adaptive(tiny_model(), keys=32), transformers.DynamicCache()
    last_logits(model, random_tokens(1, 50), cache, 49, 1)
    cache.reset()
    tokens = random_tokens(2, 20)
    assert_same_in_fp32(last_logits(model, tokens, cache, 20), model(tokens).logits)


@on_each_device
def test_a_full_static_cache_is_a_bad_value(device):
    model = with_adaptive(placed(tiny_model(num_hidden_layers=1), device), keys=32)
    tokens, cache = random_tokens(1, 51), new_cache("static", model, 50)
    last_logits(model, tokens, cache, 49, 1)
    skiptile.check()

    def overflow():
        last_logits(model, tokens, cache, 1)
        skiptile.check()

    with pytest.raises(ValueError, match="adaptive"):
        overflow()


def test_keys_that_a_model_changes_after_caching_them_run_exactly():
    class Doubling(transformers.DynamicCache):
        def update(self, *arguments, **keywords):
            keys, values = super().update(*arguments, **keywords)
            return keys, 2 * values

    stock, tokens = tiny_model(), random_tokens(1, 300)
    model = with_adaptive(stock, keys=32)
    actual, expected = (last_logits(m, tokens, Doubling(), 299, 1) for m in (model, stock))
    assert_same_in_fp32(actual, expected)
    assert report(model)[0].exact["no sketch"] == 1


@pytest.mark.compile
@on_each_device
def test_generate_compiles_its_steps_into_one_graph(device):
    """On a GPU these are generate()'s own settings, which record a CUDA graph."""
    torch.compiler.reset()
    counters.clear()
    model = with_adaptive(placed(tiny_model(), device), keys=160)
    settings = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        settings = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        settings._compile_all_devices = True
    for length in (400, 390):
        tokens, mask = random_tokens(2, length), mask_without(length, NONE, LEFT)
        options = {"attention_mask": mask.to(device), "cache_implementation": "static"}
        with torch._dynamo.config.patch(error_on_recompile=True):
            result = generate(model, tokens.to(device), compile_config=settings, **options)
        assert report(model)[0].decode_steps == 0, "a step ran eagerly"

        eager, cache = with_adaptive(model, keys=160), new_cache("dynamic", model)
        mask = torch.nn.functional.pad(mask, (0, 12), value=1).to(device)
        positions, expected = (mask.cumsum(1) - 1).clamp(min=0), []
        for start, end in zip(
            [0, *range(length, length + 11)], range(length, length + 12), strict=True
        ):
            step = result.sequences[:, start:end], mask[:, :end], positions[:, start:end]
            expected.append(eager(*step, past_key_values=cache).logits[:, -1])
        errors = sorted(map(relative_error, result.logits, expected))
        # In bf16, fused kernels round differently, which can change a step's choice of keys.
        assert errors[-1] < 1e-4 if device == "cpu" else errors[len(errors) // 2] < 0.1
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.compile
def test_a_long_prompt_compiles_into_one_graph():
    torch.compiler.reset()
    model = with_adaptive(tiny_model(num_hidden_layers=1), density=0.3)
    tokens = random_tokens(1, 2200)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual = compiled(tokens, torch.ones_like(tokens), use_cache=False).logits
    assert_same_in_fp32(actual, model(tokens).logits)
    assert report(model)[0].calls == 1
