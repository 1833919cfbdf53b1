"""Cropping and reusing a cache with enable_topk, against what the stock model does."""

import pytest
import torch
import transformers
from helpers import on_each_device
from transformers_helpers import (
    EVERY_BLOCK,
    assert_same_generation,
    assert_same_in_fp32,
    generate,
    random_tokens,
    tiny_model,
    with_topk,
)

needs_static_crop = pytest.mark.skipif(
    not hasattr(transformers.StaticLayer, "crop"), reason="this transformers crops no static cache"
)


def outcome_of_crop(model, tokens, cache, count):
    """None if it is refused, or else the new length and the logits of three more tokens."""
    model(tokens[:, :-3], past_key_values=cache)
    try:
        cache.crop(count)
    except (ValueError, RuntimeError):
        return None
    return int(cache.get_seq_length()), model(tokens[:, -3:], past_key_values=cache).logits


@pytest.mark.parametrize("count", [0, -5, -70, -71, -1000, 30, 1000])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_crop_does_what_the_stock_dynamic_cache_does(kind, count):
    stock, tokens = tiny_model(), random_tokens(2, 73)
    expected = outcome_of_crop(stock, tokens, transformers.DynamicCache(), count)
    static = kind == "static"
    cache = transformers.StaticCache(stock.config, 80) if static else transformers.DynamicCache()
    actual = outcome_of_crop(with_topk(stock, EVERY_BLOCK), tokens, cache, count)
    assert expected is not None or count > 0
    assert_same_in_fp32(actual, expected)


@needs_static_crop
def test_prompt_lookup_on_a_static_cache():
    stock, tokens = tiny_model(), random_tokens(1, 20).repeat(1, 4)
    model, cache = with_topk(stock, EVERY_BLOCK), transformers.StaticCache(stock.config, 128)
    options = {"new_tokens": 30, "prompt_lookup_num_tokens": 9, "past_key_values": cache}
    assert_same_generation(
        generate(model, tokens, **options), generate(stock, tokens, new_tokens=30)
    )


@pytest.mark.parametrize("lengths", [(70, 40), (40, 70)])
def test_two_prompts_in_turn_on_a_static_cache(lengths):
    stock = tiny_model()
    model = with_topk(stock, EVERY_BLOCK)
    for tokens in (random_tokens(1, length) for length in lengths):
        actual = generate(model, tokens, cache_implementation="static")
        assert_same_generation(actual, generate(stock, tokens))


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2_with_every_block_generates_the_stock_tokens(device, cache, smollm2):
    dtype = torch.float16 if device == "cuda" else torch.float32
    stock = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    model = with_topk(stock, EVERY_BLOCK)
    for days in (8, 4):
        text = " ".join(f"On day {day} the tide turned at {day + 2}." for day in range(1, days))
        inputs = tokenizer(text, return_tensors="pt").to(device)
        options = {"cache_implementation": cache, "disable_compile": True, **inputs}
        actual, expected = (generate(each, **options).sequences for each in (model, stock))
        assert actual.tolist() == expected.tolist()
