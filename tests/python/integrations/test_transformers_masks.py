"""What `attn_implementation="skiptile"` makes of each kind of mask and argument."""

import pytest
import torch
import transformers
from helpers import on, on_each_device, raises
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils
from transformers_helpers import (
    assert_as_accurate,
    assert_same_in_fp32,
    mask_without,
    narrow_,
    random_tokens,
)
from transformers_models import (
    COLUMNS,
    INSIDE,
    LEFT,
    NO_PADDING,
    RIGHT,
    WINDOW,
    build,
    generated,
    inputs_for,
    real_outputs,
)

from skiptile import attention

OPERATION = 'attn_implementation="skiptile"'
LENGTHS = [13, 1, 26]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
PACKING = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
attend = transformers.AttentionInterface()["skiptile"]


class Watch(TorchDispatchMode):
    """Notes the operations that run, and whether one of them makes a matrix of tokens by tokens."""

    def __init__(self):
        super().__init__()
        self.names, self.saw_square = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__.partition(".")[0])
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.ndim > 1:
                self.saw_square |= x.shape[-2] == COLUMNS and COLUMNS <= x.shape[-1] < 48
        return result


def builds_a_square(run, *arguments, **options):
    with Watch() as watch:
        run(*arguments, **options)
    return watch.saw_square


@pytest.mark.parametrize("name", ["Llama", "Gemma2", "Llama4Text", "Bert", "ModernBert", "Whisper"])
def test_padding_windows_and_chunks_build_no_square(name):
    inputs = inputs_for(name, NO_PADDING, LEFT, RIGHT)
    assert builds_a_square(real_outputs, build(name, "eager"), inputs)
    assert not builds_a_square(real_outputs, build(name), inputs)


@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
def test_a_static_cache_builds_no_square(name):
    inputs, options = inputs_for(name, NO_PADDING, LEFT), {"cache_implementation": "static"}
    assert builds_a_square(generated, build(name, "eager"), inputs, **options)
    assert not builds_a_square(generated, build(name), inputs, **options)


def test_only_an_image_makes_gemma3_build_a_square():
    model, inputs = build("Gemma3"), inputs_for("Gemma3", NO_PADDING, LEFT)
    assert builds_a_square(real_outputs, model, inputs)
    text = inputs_for("Gemma3Text", NO_PADDING, LEFT)
    text["token_type_ids"] = torch.zeros_like(text["input_ids"])
    assert not builds_a_square(real_outputs, model, text)
    assert_same_in_fp32(real_outputs(model, text), real_outputs(build("Gemma3", "eager"), text))


@pytest.mark.compile
def test_a_compiled_prompt_builds_no_square(monkeypatch):
    torch.compiler.reset()
    monkeypatch.delattr(masking_utils, "sdpa_mask")
    model, inputs = build("Mistral", num_hidden_layers=1), inputs_for("Mistral", LEFT)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same_in_fp32(real_outputs(compiled, inputs), real_outputs(model, inputs))


def test_layers_and_decode_steps_read_nothing_back():
    def reads(layers, columns):
        model = build("Mistral", num_hidden_layers=layers, sliding_window=None)
        ids, mask = inputs_for("Mistral", NO_PADDING, LEFT).values()
        cache = transformers.StaticCache(model.config, COLUMNS)
        model(ids[:, :-columns], mask[:, :-columns], past_key_values=cache)
        with Watch() as watch:
            model(ids[:, -columns:], mask, past_key_values=cache)
        assert watch.names.count("attention_dense") == layers
        return sum(name in ("_local_scalar_dense", "nonzero", "equal") for name in watch.names)

    assert reads(layers=2, columns=1) == 0
    assert reads(layers=2, columns=5) == reads(layers=1, columns=5)


def each_alone(model, ids):
    pieces = ids.to(model.device).split(LENGTHS, dim=1)
    return torch.cat([model(piece).logits for piece in pieces], dim=1)


@pytest.mark.parametrize("name", ["Llama", "Gemma2", "GptOss", "Llama4Text"])
def test_positions_that_restart_pack_a_row(name):
    positions = torch.cat([POSITIONS, torch.arange(COLUMNS)[None]])
    inputs = {"input_ids": random_tokens(2, COLUMNS), "position_ids": positions}
    model, eager = build(name), build(name, "eager")
    actual = real_outputs(model, inputs, use_cache=False)
    assert_same_in_fp32(actual, real_outputs(eager, inputs, use_cache=False))
    assert not builds_a_square(real_outputs, model, inputs, use_cache=False)


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        PACKING,
        PACKING | {"use_cache": False, "max_length_q": 26, "max_length_k": 26},
        PACKING | {"attention_mask": torch.ones(1, COLUMNS, dtype=torch.int64)},
    ],
    ids=["positions", "offsets", "both", "offsets and a mask"],
)
def test_packed_sequences_give_what_each_gives_alone(options, device):
    model, eager, ids = build("Gemma2"), build("Gemma2", "eager"), random_tokens(1, COLUMNS)
    exact = each_alone(eager, ids)
    for each in model, eager:
        narrow_(each, device, torch.float16)
    options = {"input_ids": ids, "position_ids": POSITIONS, **options}
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    assert_as_accurate(model(**options).logits, each_alone(eager, ids), exact)
    assert not builds_a_square(model, **options)


def test_offsets_combine_with_padding():
    ids, mask = random_tokens(1, COLUMNS), mask_without(COLUMNS, slice(20, 23))
    actual = build("Llama")(ids, mask, POSITIONS, **PACKING).logits
    expected = build("Llama", "eager")(ids[:, 14:], mask[:, 14:]).logits
    assert_same_in_fp32(actual[:, 14:], expected)


def test_offsets_pack_an_encoder():
    ids = random_tokens(1, COLUMNS)
    actual = build("Bert")(ids, position_ids=POSITIONS, **PACKING)[0]
    eager = build("Bert", "eager")
    assert_same_in_fp32(actual, torch.cat([eager(x)[0] for x in ids.split(LENGTHS, 1)], dim=1))


@pytest.mark.parametrize("name", ["Mistral", "Llama4Text", "ModernBert"])
def test_padding_between_tokens(name):
    inputs = inputs_for(name, INSIDE, LEFT)
    expected = real_outputs(build(name, "eager"), inputs)
    assert_same_in_fp32(real_outputs(build(name), inputs), expected)


def test_a_decoder_that_is_told_to_look_both_ways():
    inputs = inputs_for("Mistral", NO_PADDING, LEFT)
    expected = real_outputs(build("Mistral", "eager"), inputs, is_causal=False)
    assert_same_in_fp32(real_outputs(build("Mistral"), inputs, is_causal=False), expected)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.float64], ids=str)
def test_a_mask_of_the_user_replaces_causality_and_the_window(dtype, heads):
    model, eager, ids = build("Mistral"), build("Mistral", "eager"), random_tokens(2, COLUMNS)
    seen = torch.rand(2, heads, COLUMNS, COLUMNS) < 0.5
    bias = torch.zeros(seen.shape) if dtype == torch.bool else torch.randn(seen.shape)
    bias.masked_fill_(~seen, torch.finfo(torch.float32).min)
    mask = seen if dtype == torch.bool else bias.to(dtype)
    assert_same_in_fp32(model(ids, mask).logits, eager(ids, bias).logits)


def both_masks(make, padding=None, **options):
    """Ours and eager's."""
    embeddings = torch.empty(2, COLUMNS, 0)
    configs = (
        transformers.MistralConfig(
            sliding_window=WINDOW, attention_chunk_size=WINDOW, attn_implementation=kind
        )
        for kind in ("skiptile", "eager")
    )
    return [make(config, embeddings, padding, None, **options) for config in configs]


INTERLEAVED = (torch.arange(COLUMNS) // 3 % 2).expand(2, -1)


@pytest.mark.parametrize(
    "options",
    [
        {"or_mask_function": lambda batch, head, query, key: key < 5},
        {"and_mask_function": lambda batch, head, query, key: (query - key) % 3 == 0},
        {"and_mask_function": masking_utils.packed_sequence_mask_function(INTERLEAVED)},
        {"and_mask_function": masking_utils.sliding_window_bidirectional_overlay(3)},
        {"block_sequence_ids": INTERLEAVED - 1},
        {"position_ids": POSITIONS},
    ],
    ids=["prefix", "stride", "interleaved", "two windows", "blocks", "packed"],
)
def test_overlays(options):
    mask, expected = both_masks(masking_utils.create_sliding_window_causal_mask, **options)
    q, k, v = torch.randn(3, 2, 2, COLUMNS, 8)
    bias = torch.randn(1, 2, COLUMNS, COLUMNS)
    for extra, total in ({}, expected), ({"position_bias": bias}, expected + bias):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, total)
        assert_same_in_fp32(attend(None, q, k, v, mask, **extra)[0], out.transpose(1, 2))
    assert torch.equal(mask, expected)


@pytest.mark.parametrize(
    "compute",
    [
        lambda mask: torch.ones(COLUMNS) + mask,
        lambda mask: 1.0 - mask / 2,
        lambda mask: mask[:, 0, :, :9] == 0,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: mask.to(torch.float64).bool(),
        lambda mask: torch.tensor([*mask.shape, mask.size(2), mask.dim()]),
    ],
)
def test_a_model_that_computes_with_its_mask_gets_that_of_eager(compute):
    padding = mask_without(COLUMNS, LEFT, RIGHT)
    mask, expected = both_masks(masking_utils.create_sliding_window_causal_mask, padding)
    assert torch.equal(compute(mask), compute(expected))


def test_a_model_may_write_into_its_mask():
    mask, _ = both_masks(masking_utils.create_causal_mask)
    mask[..., -1] = 100.0
    q, k, v = torch.randn(3, 2, 2, COLUMNS, 8)
    assert_same_in_fp32(attend(None, q, k, v, mask)[0], v[:, None, :, -1].expand(2, COLUMNS, 2, 8))


def test_a_model_that_adds_a_bias_to_its_mask():
    model, eager, inputs = build("Doge"), build("Doge", "eager"), inputs_for("Doge", LEFT, RIGHT)
    assert_same_in_fp32(real_outputs(model, inputs), real_outputs(eager, inputs))


def test_with_no_mask_the_arguments_decide():
    q, k, v = torch.randn(3, 1, 2, COLUMNS, 8)
    layer = torch.nn.Module()
    layer.is_causal = True
    distance = torch.arange(COLUMNS)[:, None] - torch.arange(COLUMNS)
    chosen = torch.tensor([3, -1, 17]).expand(1, COLUMNS, 3)
    for options, seen in [
        ({}, distance >= 0),
        ({"sliding_window": 4}, (distance >= 0) & (distance < 4)),
        ({"sliding_window": 4, "is_causal": False}, distance.abs() < 4),
        ({"indices": chosen, "is_causal": False}, torch.isin(-distance[:1], chosen)),
    ]:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
        assert_same_in_fp32(attend(layer, q, k, v, None, **options)[0], out.transpose(1, 2))
    with raises(ValueError, OPERATION, "is_causal", 5, COLUMNS):
        attend(layer, q[:, :, :5], k, v, None)


def test_set_attn_implementation_reaches_every_tower(monkeypatch):
    model, inputs = build("Qwen2_5_VL", "eager"), inputs_for("Qwen2_5_VL", LEFT)
    expected, dense, head_sizes = real_outputs(model, inputs), attention._dense, set()
    monkeypatch.setattr(
        attention, "_dense", lambda q, *a, **k: head_sizes.add(q.shape[3]) or dense(q, *a, **k)
    )
    model.set_attn_implementation("skiptile")
    assert_same_in_fp32(real_outputs(model, inputs), expected)
    assert head_sizes == {16, 24}  # the vision tower's 20 channels, padded


@on_each_device
def test_autocast(device):
    model, eager, inputs = build("Llama"), build("Llama", "eager"), inputs_for("Llama", LEFT)
    exact = real_outputs(eager, inputs)
    with torch.autocast(device, torch.bfloat16):
        results = [real_outputs(each.to(device), inputs) for each in (model, eager)]
    assert_as_accurate(*results, exact)


@on("cuda")
def test_fp32_on_a_gpu_is_refused(device):
    with raises(TypeError, OPERATION, "torch.float32", "bf16"):
        real_outputs(build("Llama").to(device), inputs_for("Llama", LEFT))


@pytest.mark.parametrize(
    ("options", "kind", "mention"),
    [
        ({"output_attentions": True}, ValueError, "output_attentions"),
        ({"alibi_slopes": torch.ones(4)}, ValueError, "alibi_slopes"),
        ({"cu_seq_lens_q": OFFSETS}, ValueError, "cu_seq_lens_k"),
        (PACKING | {"cu_seq_lens_q": OFFSETS[:-1]}, ValueError, "cu_seq_lens_q"),
        ({"attention_mask": torch.ones(1, COLUMNS, COLUMNS)}, ValueError, "attention_mask"),
        ({"attention_mask": torch.ones(1, 1, 1, COLUMNS).long()}, TypeError, "attention_mask"),
    ],
)
def test_arguments_are_refused_by_name(options, kind, mention):
    with raises(kind, OPERATION, mention):
        build("Llama")(random_tokens(1, COLUMNS), **options)


def test_dropout_and_gradients_are_refused():
    model, ids = build("Llama", attention_dropout=0.1), random_tokens(1, 5)
    with raises(ValueError, OPERATION, "dropout", "model.eval()"):
        model.train()(ids)
    with pytest.raises(ValueError, match="no backward pass"):
        model.eval().requires_grad_()(ids)


def test_a_model_that_would_never_call_it_is_refused():
    with raises(ValueError, OPERATION, "Bloom", "AttentionInterface"):
        build("Bloom")(random_tokens(1, 5))
