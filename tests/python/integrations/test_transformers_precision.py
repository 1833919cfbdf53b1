"""8 bits in the models of transformers: which calls round, and what the report says."""

import copy

import pytest
import torch
import transformers
from engine_calls import record_engine_calls
from helpers import on_each_device, raises
from transformers_helpers import (
    generate,
    mask_without,
    placed,
    random_tokens,
    relative_error,
    tiny_model,
    with_adaptive,
)
from transformers_models import LEFT, build

from skiptile.integrations.transformers import disable, enable_adaptive_attention, report

LONG = 2100
INT8 = "skiptile_int8"


@pytest.fixture
def calls(monkeypatch):
    return record_engine_calls(monkeypatch)


def one_layer(implementation="sdpa"):
    model = tiny_model(num_hidden_layers=1, head_dim=32)
    model.set_attn_implementation(implementation)
    return model


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_8_bits_alone_read_a_padded_prompt_and_leave_decode_steps(device, cache, calls):
    exact, model = (placed(one_layer(name), device) for name in ("skiptile", INT8))
    tokens, mask = random_tokens(1, LONG).to(device), mask_without(LONG, LEFT).to(device)
    options = {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    expected = generate(exact, tokens, new_tokens=1, **options).logits[0]
    actual = generate(model, tokens, new_tokens=3, **options).logits[0]
    assert [call for call in calls if "int8" in call] == ["dense int8"]
    assert 1e-4 < relative_error(actual, expected) < 0.1


@pytest.mark.parametrize(
    ("queries", "keys", "call"),
    [(2048, 2048, "dense int8"), (2047, 2048, "dense"), (2048, 2047, "dense"), (1, LONG, "dense")],
)
def test_it_takes_many_queries_and_many_keys(calls, queries, keys, call):
    q, k = torch.randn(1, 1, queries, 16), torch.randn(1, 1, keys, 16)
    transformers.AttentionInterface()[INT8](torch.nn.Identity(), q, k, k, None)
    assert calls == [call]


@pytest.mark.parametrize(("window", "call"), [(2047, "dense"), (2048, "dense int8")])
def test_a_window_counts_as_its_keys(calls, window, call):
    build("Mistral", INT8, sliding_window=window, num_hidden_layers=1)(random_tokens(1, LONG))
    assert calls == [call]


@pytest.mark.parametrize(("longest", "call"), [(700, "varlen"), (2048, "varlen int8")])
@pytest.mark.parametrize("by_offsets", [False, True])
def test_a_packed_row_counts_as_its_longest_sequence(calls, longest, call, by_offsets):
    options = {"position_ids": torch.arange(LONG)[None] % longest}
    if by_offsets:
        offsets = torch.tensor([*range(0, LONG, longest), LONG])
        options = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets)
        options |= dict.fromkeys(["max_length_q", "max_length_k"], longest)
    one_layer(INT8)(random_tokens(1, LONG), use_cache=False, **options)
    assert calls == [call]


@on_each_device
def test_a_density_rounds_long_prompts_and_the_report_measures_it(device, calls):
    model = with_adaptive(placed(one_layer(), device), density=1, keys=256, precision="int8")
    generate(model, random_tokens(1, LONG).to(device), new_tokens=3)
    (row,) = report(model)
    assert (calls, row.density, row.exact, row.decode_steps) == (["adaptive int8"], 1, {}, 2)
    assert 1e-3 < row.error < 0.06


def test_a_short_chunk_on_a_long_cache_is_sparse_but_not_rounded(calls):
    model = with_adaptive(one_layer(), density=0.3, precision="int8")
    generate(model, random_tokens(1, 2048 + 200), new_tokens=1, prefill_chunk_size=2048)
    assert calls == ["adaptive int8", "adaptive"]


@pytest.mark.parametrize(
    ("budget", "call", "reason"),
    [({"density": 0.3}, "dense int8", "soft cap (int8)"), ({}, "dense", "soft cap")],
)
def test_calls_that_cannot_be_sparse_round_unless_there_is_a_tolerance(calls, budget, call, reason):
    model = with_adaptive(build("Gemma2"), precision="int8", **budget)
    model(random_tokens(1, LONG), logits_to_keep=1)
    assert calls == ["dense", call]
    assert [row.exact for row in report(model)] == [{"sliding window": 1}, {reason: 1}]


def test_a_tolerance_decides_for_itself_and_leaves_shorter_prompts_exact(calls):
    stock = tiny_model(num_hidden_layers=1, head_dim=16, num_attention_heads=2)
    model = with_adaptive(stock, tolerance=0.1, precision="int8")
    for tokens in LONG, 8192:
        model(random_tokens(1, tokens), logits_to_keep=1)
    (row,) = report(model)
    assert (calls, row.exact) == (["adaptive int8"], {"short context": 1})
    assert row.error < 0.12


@on_each_device
@pytest.mark.compile
def test_8_bits_alone_compile(device):
    model, tokens = placed(one_layer(INT8), device), random_tokens(1, LONG).to(device)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    options = {"attention_mask": mask_without(LONG, LEFT).to(device), "logits_to_keep": 50}
    actual, expected = (each(tokens, **options).logits for each in (compiled, model))
    assert relative_error(actual, expected) < 1e-4


def test_refusals_name_the_setting_and_leave_the_model_as_it_was():
    model = one_layer(INT8)
    with raises(ValueError, "transformers.enable_adaptive_attention", "precision", "fp4"):
        enable_adaptive_attention(model, precision="fp4")
    with raises(ValueError, f'attn_implementation="{INT8}"', "novelty"):
        model(random_tokens(1, 8), novelty=1)
    enable_adaptive_attention(model)
    disable(model)
    assert model.config._attn_implementation == INT8
