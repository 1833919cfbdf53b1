"""enable_topk on modelling code of MiniCPM4's kind, against that model's rule."""

from dataclasses import replace

import minicpm_model
import pytest
import torch
import transformers
from helpers import on, raises
from transformers_helpers import (
    assert_most_tokens_agree,
    assert_same_generation,
    assert_same_in_fp32,
    generate,
    mask_without,
    random_tokens,
    with_topk,
)

from skiptile import topk
from skiptile.integrations.transformers import disable, enable_topk

SPARSE = {"kernel_size": 16, "kernel_stride": 8, "block_size": 32, "init_blocks": 1}
SPARSE |= {"window_size": 32, "topk": 4, "dense_len": 300}
CONFIG = replace(
    topk.Config.minicpm4(), kernel=16, stride=8, block=32, topk=5, local_blocks=2, dense_len=300
)
NONE, LEFT, RIGHT = slice(0), slice(77), slice(-21, None)


@pytest.fixture
def stock():
    torch.manual_seed(0)
    config = minicpm_model.MiniCPMConfig(sparse_config=SPARSE, pad_token_id=0)
    return minicpm_model.MiniCPMForCausalLM(config).eval().requires_grad_(False)


@pytest.mark.parametrize("columns", [299, 340])
def test_logits_in_a_padded_batch_below_and_above_dense_len(stock, columns):
    tokens, mask = random_tokens(3, columns), mask_without(columns, NONE, LEFT, RIGHT)
    paper = replace(CONFIG, coarse=1, dense_len=0)
    expected, actual, other = (
        model(tokens, mask).logits[mask.bool()]
        for model in (stock, with_topk(stock, CONFIG), with_topk(stock, paper))
    )
    assert_same_in_fp32(actual, expected)
    assert (other - expected).abs().max() > 0.1


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_greedy_tokens_as_the_batch_grows_past_dense_len(stock, options):
    tokens, mask = random_tokens(2, 295), mask_without(295, NONE, LEFT)
    expected, actual = (
        generate(model, tokens, attention_mask=mask, **options)
        for model in (stock, with_topk(stock, CONFIG))
    )
    assert_same_generation(actual, expected)


@on("cuda")
def test_a_prompt_and_decode_steps_on_a_gpu(device, stock):
    tokens, mask = random_tokens(2, 340), mask_without(340, NONE, LEFT)
    expected = stock(tokens, mask).logits
    model, cache = with_topk(stock, CONFIG).to(device, torch.float16), transformers.DynamicCache()
    steps = [slice(320), *(slice(end - 1, end) for end in range(321, 341))]
    parts = [
        model(tokens[:, at].to(device), mask[:, : at.stop].to(device), cache).logits.cpu()
        for at in steps
    ]
    actual = torch.cat(parts, dim=1)
    assert_most_tokens_agree(actual[mask.bool()], expected[mask.bool()])
    assert_most_tokens_agree(actual[:, 320:], expected[:, 320:])


def test_the_models_own_kind_of_cache_is_taken(stock):
    tokens, mask = random_tokens(1, 320), mask_without(320, NONE)
    cache, model = transformers.DynamicCache(), with_topk(stock, CONFIG)
    own_layer = type("InfLLMv2CacheLayer", (transformers.DynamicLayer,), {})
    cache.layers = [own_layer(), own_layer()]
    model(tokens[:, :-1], mask[:, :-1], cache)
    last = model(tokens[:, -1:], mask, cache).logits
    assert_same_in_fp32(last, stock(tokens, mask).logits[:, -1:])


def test_disable_leaves_no_trace(stock):
    before = [set(vars(module)) for module in stock.modules()]
    enable_topk(stock, topk.Config())
    enable_topk(stock, CONFIG)
    disable(stock)
    assert [set(vars(module)) for module in stock.modules()] == before
    assert not stock.model._use_flash_attention_2


def test_what_it_cannot_serve_is_refused(stock):
    with raises(ValueError, "enable_topk", "output_attentions"):
        with_topk(stock, CONFIG)(random_tokens(1, 9), mask_without(9, NONE), output_attentions=True)
    with raises(ValueError, "enable_topk", "indexer"):
        enable_topk(stock, topk.Config.qwen4())
    last = stock.model.layers[1].self_attn
    last.use_nope = True
    with raises(ValueError, "enable_topk", "use_nope"):
        enable_topk(stock, CONFIG)
    del last.k_proj  # as in MiniCPM3, whose classes have the same names
    with raises(ValueError, "enable_topk", "MiniCPMAttention"):
        enable_topk(stock, CONFIG)
    assert "forward" not in vars(stock.model.layers[0].self_attn)
