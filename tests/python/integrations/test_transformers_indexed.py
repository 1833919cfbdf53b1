"""MiniMax-M3 and Qwen4 under attn_implementation="skiptile", against their own code."""

import copy

import pytest
import torch
import transformers
from helpers import on
from torch.utils._python_dispatch import TorchDispatchMode
from transformers_helpers import (
    VOCABULARY,
    assert_most_tokens_agree,
    assert_same_generation,
    assert_same_in_fp32,
    generate,
    mask_without,
    random_tokens,
)

from skiptile.integrations.transformers import _indexed_attention

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.Cache, "update_compressed_states"),
    reason="this release of transformers has indexers of an older kind",
)

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
# A padding token's embedding is zeros, so its queries would tie on every key.
SIZES |= {
    "initializer_range": 0.2,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
ROTARY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.0625}
QWEN = {
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "head_dim": 256,
    "rope_parameters": ROTARY | {"mrope_section": [3, 3, 2]},
    # With fewer heads many runs score 0, and the model's own code breaks ties in no set order.
    "indexer_n_heads": 16,
    "indexer_head_dim": 20,
    "indexer_kv_heads": 1,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "hc_lowrank": 4,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 1),
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERTS |= {"shared_expert_intermediate_size": 8}
MODELS = {
    "MiniMaxM3VL": {
        "layer_types": ["indexed_attention", "full_attention", "indexed_attention"],
        "mlp_layer_types": ["dense"] * 3,
        "dense_intermediate_size": 16,
        "head_dim": 128,
        "rope_parameters": ROTARY,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 16,
        "index_topk_blocks": 3,
    },
    "Qwen4": QWEN,
    "Qwen4Moe": QWEN | EXPERTS,
    "Qwen4Exp": QWEN | EXPERTS,
}
each_rule = pytest.mark.parametrize("name", ["MiniMaxM3VL", "Qwen4"])
NONE, LEFT, RIGHT, HOLES = slice(0), slice(37), slice(-21, None), slice(30, 90, 3)


def models(name, **changes):
    """With the model's own attention, and with skiptile's."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}TextConfig")(**SIZES | MODELS[name] | changes)
    stock = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("skiptile")
    return stock, ours


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_logits_in_a_padded_batch(name, use_cache, monkeypatch):
    monkeypatch.setattr(_indexed_attention, "_CHUNK", 50)
    tokens, mask = random_tokens(4, 130), mask_without(130, NONE, LEFT, RIGHT, HOLES)
    dense, _ = models(name, **{"indexer_budget" if "Qwen" in name else "index_topk_blocks": 256})
    expected, actual, unlimited = (
        model(tokens, mask, use_cache=use_cache).logits[mask.bool()]
        for model in (*models(name), dense)
    )
    assert_same_in_fp32(actual, expected)
    assert (actual - unlimited).abs().max() > 0.1


@each_rule
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 45},
        {"num_beams": 2},
    ],
    ids=["dynamic", "static", "chunks", "beams"],
)
def test_greedy_tokens_in_a_padded_batch(name, options):
    tokens, mask = random_tokens(3, 107), mask_without(107, NONE, LEFT, HOLES)
    expected, actual = (
        generate(model, tokens, attention_mask=mask, new_tokens=7, **options)
        for model in models(name)
    )
    assert_same_generation(actual, expected)


@on("cuda")
@each_rule
def test_a_prompt_and_decode_steps_on_a_gpu(device, name):
    tokens, mask = random_tokens(3, 130).to(device), mask_without(130, NONE, LEFT, HOLES).to(device)

    def logits(model):
        model, cache = (
            model.to(device, torch.float16),
            transformers.DynamicCache(config=model.config),
        )
        steps = [slice(100), *(slice(end - 1, end) for end in range(101, 131))]
        parts = [model(tokens[:, at], mask[:, : at.stop], cache=cache).logits for at in steps]
        return torch.cat(parts, dim=1)

    expected, actual = map(logits, models(name))
    assert_most_tokens_agree(actual[mask.bool()], expected[mask.bool()])
    assert_most_tokens_agree(actual[:, 100:], expected[:, 100:])


@each_rule
def test_a_decode_step_compiles_into_one_graph(name):
    _, model = models(name)
    tokens, mask = random_tokens(2, 101), mask_without(101, NONE, LEFT)
    cache = transformers.StaticCache(model.config, 128)
    model(tokens[:, :-1], mask[:, :-1], cache=cache)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    expected, actual = (
        each(tokens[:, -1:], mask, cache=copy.deepcopy(cache)).logits for each in (model, compiled)
    )
    assert_same_in_fp32(actual, expected)


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@each_rule
def test_no_tensor_grows_as_tokens_squared(name):
    def growth(model):
        sizes = []
        for tokens in (512, 1024):
            with LargestResult() as largest:
                model(random_tokens(1, tokens))
            sizes.append(largest.elements)
        return sizes[1] / sizes[0]

    narrow = {
        "head_dim": 16,
        "rope_parameters": QWEN["rope_parameters"] | {"partial_rotary_factor": 1},
    }
    one_layer = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
    if name == "MiniMaxM3VL":
        one_layer["mlp_layer_types"] = ["dense"]
    stock, ours = models(name, **narrow, **one_layer)
    assert growth(stock) > 3.9
    assert growth(ours) < 2.1


def test_a_budget_beyond_the_kernels_keeps_the_models_indexer():
    stock, ours = models("Qwen4", indexer_budget=4096)
    tokens = random_tokens(1, 20)
    assert_same_in_fp32(ours(tokens).logits, stock(tokens).logits)
