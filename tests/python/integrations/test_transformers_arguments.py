"""What enable_topk refuses, and that it changes one model until `disable`."""

from dataclasses import replace

import pytest
import torch
import transformers
from helpers import on, raises
from topk_helpers import SMALL
from transformers_helpers import (
    EVERY_BLOCK,
    assert_same_in_fp32,
    mask_without,
    random_tokens,
    tiny_config,
    tiny_model,
    with_topk,
)

from skiptile.integrations.transformers import disable, enable_fused_rope, enable_topk


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
REFUSED_MODELS = {
    "gpt2": (gpt2, SMALL, ["GPT2LMHeadModel", "Llama", "Qwen2", "Qwen3-VL"]),
    "qwen3_5": (lambda: tiny_model("Qwen3_5Text"), SMALL, ["Qwen3_5TextModel", "Llama"]),
    "one_sliding_layer": (lambda: tiny_model("Qwen2", **SLIDING), SMALL, ["layer 1", "window", 8]),
    "all_sliding": (lambda: tiny_model("Mistral", sliding_window=8), SMALL, ["layer 0", "window"]),
    "wide_heads": (lambda: tiny_model(head_dim=264), SMALL, ["head_dim", 264, 256]),
    "odd_heads": (lambda: tiny_model(head_dim=20), SMALL, ["head_dim", 20, 8]),
    "large_blocks": (tiny_model, replace(SMALL, block=1056), ["block", 1056, 1024]),
    "many_blocks": (tiny_model, replace(SMALL, topk=513), ["topk", 513, 512]),
}


@pytest.mark.parametrize(("make", "config", "words"), REFUSED_MODELS.values(), ids=REFUSED_MODELS)
def test_a_refused_model_stays_unchanged(make, config, words):
    model, tokens = make(), random_tokens(1, 150)
    expected, own_config = model(tokens, use_cache=False)[0], model.config
    with raises(ValueError, "enable_topk", *words):
        enable_topk(model, config)
    assert model.config is own_config
    assert torch.equal(model(tokens, use_cache=False)[0], expected)


def test_arguments_of_the_wrong_type_are_named():
    with raises(TypeError, "enable_topk", "config", "dict", "Config"):
        enable_topk(tiny_model(), {"topk": 4})
    with raises(TypeError, "enable_topk", "model", "str"):
        enable_topk("llama", SMALL)
    for function in (enable_fused_rope, disable):
        with raises(TypeError, function.__name__, "model", "str"):
            function("llama")


REFUSED_CALLS = {
    "square_mask": ({"attention_mask": torch.ones(1, 1, 8, 8).bool()}, ["attention_mask"]),
    "other_batch": ({"attention_mask": torch.ones(3, 8)}, ["attention_mask", "[3, 8]"]),
    "long_mask": ({"attention_mask": torch.ones(1, 9), "use_cache": False}, [9, 8]),
    "packed_positions": (
        {"position_ids": torch.arange(8)[None] % 4, "use_cache": False},
        ["position_ids"],
    ),
    "packed_offsets": ({"cu_seq_lens_q": torch.tensor([0, 4, 8])}, ["cu_seq_lens_q"]),
    "bidirectional": ({"is_causal": False}, ["causal"]),
    "weights": ({"output_attentions": True}, ["output_attentions"]),
}


@pytest.mark.parametrize(("options", "words"), REFUSED_CALLS.values(), ids=REFUSED_CALLS)
def test_calls_that_need_another_attention_are_refused(options, words):
    with raises(ValueError, "enable_topk", *words):
        with_topk(tiny_model())(random_tokens(1, 8), **options)


def test_training_is_refused_before_the_cache_is_written():
    model, cache = with_topk(tiny_model(attention_dropout=0.1)), transformers.DynamicCache()
    with raises(ValueError, "enable_topk", "dropout", "eval"):
        model.train()(random_tokens(1, 8), past_key_values=cache)
    with raises(ValueError, "enable_topk", "torch.no_grad"):
        model.eval().requires_grad_()(random_tokens(1, 8), past_key_values=cache)
    assert cache.get_seq_length() == 0


@on("cuda")
def test_fp32_on_a_gpu_is_refused(device):
    with raises(TypeError, "enable_topk", "float32", "bf16"):
        with_topk(tiny_model()).to(device)(random_tokens(1, 8).to(device))


@pytest.mark.parametrize(
    "mask",
    [None, mask_without(9, slice(5)), mask_without(10, slice(3), slice(3))[:, :9]],
    ids=["forgotten", "hides_a_token", "another_batch"],
)
def test_a_mask_that_disagrees_with_the_cache_is_refused(mask):
    model = with_topk(tiny_model())
    cache = model(random_tokens(1, 8), mask_without(8, slice(3))).past_key_values
    with raises(ValueError, "enable_topk", "attention_mask", "1 x 8"):
        model(random_tokens(1 if mask is None else len(mask), 1), mask, past_key_values=cache)


def test_a_full_static_cache_is_refused():
    model = with_topk(tiny_model())
    cache = transformers.StaticCache(model.config, 8)
    model(random_tokens(1, 8), past_key_values=cache)
    with raises(ValueError, "enable_topk", "cache", 8, 9):
        model(random_tokens(1, 1), past_key_values=cache)


def test_other_kinds_of_cache_are_refused():
    model = with_topk(tiny_model())
    sliding = transformers.DynamicCache(config=tiny_config("Mistral", sliding_window=8))
    with raises(ValueError, "enable_topk", "DynamicSlidingWindowLayer", "DynamicCache"):
        model(random_tokens(1, 4), past_key_values=sliding)
    offloaded = transformers.DynamicCache()
    offloaded.offloading = True  # the constructor's option needs a GPU
    with raises(ValueError, "enable_topk", "offloaded"):
        model(random_tokens(1, 4), past_key_values=offloaded)


def test_stock_attention_cannot_write_a_topk_cache():
    model = with_topk(tiny_model())
    cache = model(random_tokens(1, 8)).past_key_values
    disable(model)
    with raises(ValueError, "enable_topk", "cache", "top-k"):
        model(random_tokens(1, 1), past_key_values=cache)


def test_the_implementation_cannot_be_switched_by_name():
    model, tokens = with_topk(tiny_model()), random_tokens(1, 8)
    model.set_attn_implementation("eager")
    with raises(ValueError, "enable_topk", "eager", "disable"):
        model(tokens)
    disable(model)
    assert model.config._attn_implementation == "eager"
    model.set_attn_implementation("skiptile_topk")
    with raises(ValueError, "enable_topk", "not given"):
        model(tokens)


def test_only_that_model_changes_and_disable_restores_it():
    model, tokens = tiny_model(attn_implementation="eager"), random_tokens(1, 170)
    sibling = transformers.LlamaForCausalLM(model.config).eval().requires_grad_(False)
    sibling.load_state_dict(model.state_dict())
    expected = model(tokens).logits

    enable_topk(model, SMALL)
    assert (model(tokens).logits - expected).abs().max() > 0.1
    assert torch.equal(sibling(tokens).logits, expected)
    enable_topk(model, EVERY_BLOCK)
    assert_same_in_fp32(model(tokens).logits, expected)
    for _ in range(2):
        disable(model)
        assert torch.equal(model(tokens).logits, expected)


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    stock, tokens = tiny_model(), random_tokens(1, 170)
    with_topk(stock).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_in_fp32(loaded(tokens).logits, stock(tokens).logits)


each_feature = pytest.mark.parametrize(
    ("operation", "enable"),
    [
        ("enable_topk", lambda model: enable_topk(model, SMALL)),
        ("enable_fused_rope", enable_fused_rope),
    ],
    ids=["topk", "fused_rope"],
)


@each_feature
@pytest.mark.parametrize(
    "options", [{"softcap": 30.0}, {"memory": transformers.DynamicCache()}], ids=["new", "cache"]
)
def test_an_unknown_argument_is_refused_before_the_cache_is_written(operation, enable, options):
    model, cache = tiny_model("Qwen3VLText"), transformers.DynamicCache()
    enable(model)
    with raises(ValueError, operation, *options, transformers.__version__):
        model(random_tokens(1, 8), past_key_values=cache, **options)
    assert cache.get_seq_length() == 0


def with_new_argument(self, hidden_states, position_embeddings, cache, past_key_values, bias): ...
def with_hidden_cache(self, hidden_states, position_embeddings, **options): ...


@each_feature
@pytest.mark.parametrize(
    ("forward", "word"), [(with_new_argument, "bias"), (with_hidden_cache, "cache")]
)
def test_a_layer_with_another_calling_convention_is_refused(
    operation, enable, forward, word, monkeypatch
):
    model = tiny_model("Qwen3VLText")
    layer = model.layers[0].self_attn
    attributes = set(vars(layer))
    monkeypatch.setattr(type(layer), "forward", forward)
    with raises(ValueError, operation, "Qwen3VLTextAttention", word):
        enable(model)
    assert set(vars(layer)) == attributes
