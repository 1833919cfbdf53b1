"""enable_topk: against the stock model with every block, and against the reference with few."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from attention_helpers import assert_attends, logit_bound, with_magnitudes
from helpers import on, on_each_device, to_numpy
from topk_helpers import SMALL
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers_helpers import (
    DECODERS,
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
    unequal_axes,
    with_reference,
    with_topk,
)

from skiptile import reference, topk
from skiptile.integrations.transformers import enable_topk

# Where a row's padding is.
NONE, LEFT, RIGHT = slice(0), slice(37), slice(-21, None)
HOLES, ALL = slice(50, 120, 3), slice(None)


def new_cache(kind, model, capacity):
    if kind == "static":
        return transformers.StaticCache(model.config, capacity)
    return transformers.DynamicCache()


def logits_in_chunks(model, tokens, mask, chunks, cache):
    logits, end = [], cache.get_seq_length()
    for size in chunks:
        start, end = int(end), int(end) + size
        ids, seen = tokens[:, start:end].to(model.device), mask[:, :end].to(model.device)
        logits.append(model(ids, seen, past_key_values=cache).logits.cpu())
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("name", [*DECODERS, *(x for x in MULTI_AXIS if x != "Qwen3_5Text")])
def test_each_family_matches_stock_with_every_block_and_the_reference_with_few(name):
    stock, mask = tiny_model(name), mask_without(200, NONE, LEFT)
    inputs = {"input_ids": random_tokens(2, 200), "attention_mask": mask}
    if name in MULTI_AXIS:
        inputs["position_ids"] = unequal_axes(2, 200)
    dense, full, sparse, exact = (
        model(**inputs)[0][mask.bool()]
        for model in (stock, with_topk(stock, EVERY_BLOCK), with_topk(stock), with_reference(stock))
    )
    assert_same_in_fp32(full, dense)
    assert_same_in_fp32(sparse, exact)
    assert (sparse - dense).abs().max() > 0.1


@on_each_device
@pytest.mark.parametrize(("name", "dtype"), [("Llama", torch.float16), ("Qwen3", torch.bfloat16)])
def test_halves_are_as_accurate_as_stock(device, name, dtype):
    model = tiny_model(name, attn_implementation="eager")
    tokens, mask = random_tokens(2, 150), mask_without(150, NONE, LEFT)
    exact = model(tokens, mask).logits[mask.bool()]
    narrow_(model, device, dtype)
    stock, actual = (
        logits_in_chunks(each, tokens, mask, [148, 1, 1], transformers.DynamicCache())[mask.bool()]
        for each in (model, with_topk(model, EVERY_BLOCK))
    )
    assert_as_accurate(actual, stock, exact)


@on_each_device
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_attention_is_the_reference_on_each_rows_real_tokens(device, kind, monkeypatch):
    attend, calls = ALL_ATTENTION_FUNCTIONS["skiptile_topk"], []

    def record(module, q, k, v, *arguments, **options):
        out, weights = attend(module, q, k, v, *arguments, **options)
        calls.append([*(x.transpose(1, 2) for x in (q, k, v)), out])
        return out, weights

    mapping = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(mapping, "skiptile_topk", record)
    model = with_topk(tiny_model(num_hidden_layers=1)).to(device, torch.float16)
    # Prefill, decode, a chunk that outgrows the pages, several new tokens, and padded steps.
    chunks = [20, 1, 1, 290, 7, 1, 1, 1, 12, 1, 1]
    mask = mask_without(sum(chunks), NONE, LEFT, slice(-14, -3), HOLES)
    cache = new_cache(kind, model, 350)
    logits_in_chunks(model, random_tokens(*mask.shape), mask, chunks, cache)

    whole = [torch.cat(parts, dim=1) for parts in zip(*calls, strict=True)]
    for row, real in enumerate(mask.bool().to(device)):
        tensors = [x[row][real] for x in whole]
        q, k, v, out = map(to_numpy, tensors)
        # A mean may round either way, so the reference goes on from the library's own.
        compressed = tuple(map(to_numpy, topk.compress_keys(tensors[1], SMALL)))
        scores = reference.topk.selection_scores(q, k, SMALL, compressed=compressed)
        largest_logit = logit_bound(q[None], k, None)
        sure = ~reference.topk.close_calls(scores, SMALL.topk, largest_logit).any(axis=0)
        blocks = reference.topk.choose(scores, SMALL.topk)
        exact = reference.topk.attend(q, k, with_magnitudes(v), blocks, SMALL)
        assert sure.mean() > 0.9
        assert_attends(out[sure], exact.out[sure], largest_logit)


@pytest.mark.parametrize("use_cache", [False, True])
def test_padding_anywhere_leaves_a_rows_logits_as_they_are_alone(use_cache):
    model = with_topk(tiny_model())
    tokens, mask = random_tokens(4, 200), mask_without(200, LEFT, RIGHT, HOLES, ALL)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(tokens, mask, positions, use_cache=use_cache).logits
    assert logits.isfinite().all()
    for row, real in enumerate(mask[:3].bool()):
        assert_same_in_fp32(logits[row, real], model(tokens[None, row, real]).logits[0])


@pytest.mark.parametrize("gap", [NONE, LEFT, RIGHT], ids=["unpadded", "left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("name", "beams"), [("Llama", 1), ("Qwen3", 3)])
def test_generates_as_the_reference_does(name, beams, cache, gap):
    model = tiny_model(name)
    tokens, mask = random_tokens(2, 187), mask_without(187, NONE, gap)
    options = {"attention_mask": mask, "num_beams": beams}
    actual = generate(with_topk(model), tokens, cache_implementation=cache, **options)
    assert_same_generation(actual, generate(with_reference(model), tokens, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"prefill_chunk_size": 70},
        {"prefill_chunk_size": 30, "cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=str,
)
def test_chunks_and_the_cache_do_not_change_what_is_generated(options):
    model = with_topk(tiny_model())
    inputs = {"inputs": random_tokens(2, 187), "attention_mask": mask_without(187, NONE, LEFT)}
    assert_same_generation(generate(model, **inputs, **options), generate(model, **inputs))


def test_rejected_guesses_are_rolled_back():
    model, tokens = with_topk(tiny_model()), random_tokens(1, 187)
    guessing = generate(model, tokens, new_tokens=30, prompt_lookup_num_tokens=9)
    assert_same_generation(guessing, generate(model, tokens, new_tokens=30))


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_reordered_rows_go_on_as_if_they_had_begun_there(device, cache):
    model = with_topk(tiny_model()).to(device, torch.float16)
    tokens, mask, order = random_tokens(2, 200), mask_without(200, NONE, LEFT), [1, 0]
    moved, direct = (new_cache(cache, model, 200) for _ in range(2))
    logits_in_chunks(model, tokens, mask, [198], moved)
    expected = logits_in_chunks(model, tokens, mask, [198, 1, 1], direct)[order, 198:]
    moved.reorder_cache(torch.tensor(order, device=device))
    actual = logits_in_chunks(model, tokens[order], mask[order], [1, 1], moved)
    # A row's place in a matrix product may change its last bits.
    assert (actual - expected).float().norm() < 2.0**-8 * expected.float().norm()


def test_a_decode_step_writes_only_its_own_keys_and_window():
    model, cache = with_topk(tiny_model()), transformers.DynamicCache()
    model(random_tokens(1, 199), past_key_values=cache)
    pages = cache.layers[1].pages
    for tensor in pages:
        tensor.fill_(7)
    model(random_tokens(1, 1), past_key_values=cache)
    assert all(new is old for new, old in zip(cache.layers[1].pages, pages, strict=True))
    written = [(x[0] != 7).flatten(1).any(1).nonzero()[:, 0].tolist() for x in pages]
    assert written == [[199], [199], [199 // SMALL.stride]]


def test_no_square_mask_is_built():
    class Largest(torch.overrides.TorchFunctionMode):
        elements = 0

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    model = with_topk(tiny_model())
    with Largest() as largest:
        model(random_tokens(1, 1000), mask_without(1000, LEFT))
    assert 1000 < largest.elements < 1000**2 // 2


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("first", [None, replace(EVERY_BLOCK, stride=16)], ids=["stock", "other"])
def test_goes_on_from_a_cache_of_stock_attention_or_of_another_config(kind, first):
    # With one layer, the cache does not depend on how earlier tokens attended.
    stock = tiny_model(num_hidden_layers=1)
    tokens, mask = random_tokens(2, 200), mask_without(200, HOLES, LEFT)
    cache = new_cache(kind, stock, 200)
    logits_in_chunks(with_topk(stock, first) if first else stock, tokens, mask, [198], cache)
    actual = logits_in_chunks(with_topk(stock), tokens, mask, [1, 1], cache)
    assert_same_in_fp32(actual, with_reference(stock)(tokens, mask).logits[:, 198:])


def test_the_cache_reads_as_transformers_own_with_zeros_for_padding():
    stock, tokens, mask = tiny_model(), random_tokens(2, 60), mask_without(60, RIGHT, LEFT)
    actual = with_topk(stock, EVERY_BLOCK)(tokens, mask).past_key_values
    for own, theirs in zip(actual, stock(tokens, mask).past_key_values, strict=True):
        assert_same_in_fp32(own[:2], [x * mask[:, None, :, None] for x in theirs[:2]])


def test_a_prefix_can_be_copied_repeated_and_cropped_outside_inference_mode():
    model, tokens = with_topk(tiny_model()), random_tokens(1, 200)
    expected = model(tokens).logits[:, 180:]
    with torch.inference_mode():
        prefix = model(torch.cat([tokens[:, :180], random_tokens(1, 15)], dim=1)).past_key_values
    prefix.crop(-15)
    pair = copy.deepcopy(prefix)
    pair.batch_repeat_interleave(2)
    assert_same_in_fp32(model(tokens[:, 180:], past_key_values=prefix).logits, expected)
    twice = model(tokens[[0, 0], 180:], past_key_values=pair).logits
    assert_same_in_fp32(twice, expected[[0, 0]])


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_cache_that_is_reset_serves_another_batch(kind):
    model = with_topk(tiny_model())
    cache = new_cache(kind, model, 200)
    for batch in (1, 1, 2):
        tokens = random_tokens(batch, 170)
        assert_same_in_fp32(model(tokens, past_key_values=cache).logits, model(tokens).logits)
        cache.reset()


def test_autocast_gives_the_kernels_one_dtype():
    stock, tokens = tiny_model(), random_tokens(1, 40)
    exact = stock(tokens).logits
    with torch.autocast("cpu", torch.bfloat16):
        actual = with_topk(stock, EVERY_BLOCK)(tokens).logits
        assert_as_accurate(actual, stock(tokens).logits, exact)


@on("cuda")
def test_layers_may_be_on_different_devices(device):
    accelerate = pytest.importorskip("accelerate")
    stock = tiny_model(attn_implementation="eager")
    tokens, mask = random_tokens(2, 60), mask_without(60, LEFT, HOLES)
    exact = stock(tokens, mask).logits[mask.bool()]
    narrow_(stock, "cpu", torch.float16)
    model = with_topk(stock, EVERY_BLOCK)
    for module, place in ((model.model.layers[1], device), (model.model.norm, "cpu")):
        hook = accelerate.hooks.AlignDevicesHook(place, place_submodules=True)
        accelerate.hooks.add_hook_to_module(module, hook)
    actual = logits_in_chunks(model, tokens, mask, [59, 1], transformers.DynamicCache())
    assert_as_accurate(actual[mask.bool()], stock(tokens, mask).logits[mask.bool()], exact)


@on("cuda")
def test_a_step_on_a_static_cache_replays_in_a_graph(device):
    model = with_topk(tiny_model()).to(device, torch.float16)
    tokens = random_tokens(2, 204).to(device)
    eager, captured = (new_cache("static", model, 256) for _ in range(2))
    for cache in (eager, captured):
        model(tokens[:, :197], past_key_values=cache)
        model(tokens[:, 197:198], past_key_values=cache)
    step, graph = tokens[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(step, past_key_values=captured).logits
    for column in tokens[:, 198:].split(1, dim=1):
        step.copy_(column)
        graph.replay()
        torch.testing.assert_close(logits, model(step, past_key_values=eager).logits)


@pytest.mark.compile
@on_each_device
def test_generate_compiles_its_steps_into_one_graph(device):
    torch.compiler.reset()
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = with_topk(tiny_model(num_hidden_layers=1), EVERY_BLOCK).to(device, dtype)
    tokens, mask = random_tokens(2, 190).to(device), mask_without(190, NONE, LEFT).to(device)
    settings = transformers.CompileConfig(fullgraph=True)
    settings._compile_all_devices = True
    options = {"attention_mask": mask, "cache_implementation": "static", "new_tokens": 6}
    with torch._dynamo.config.patch(error_on_recompile=True):
        result = generate(model, tokens, compile_config=settings, **options)

    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(result.sequences[:, :-1], mask, positions).logits[:, -6:].float()
    error = (torch.stack(result.logits, dim=1) - expected).norm() / expected.norm()
    assert error < 32 * torch.finfo(dtype).eps


@pytest.mark.compile
@pytest.mark.parametrize("use_cache", [False, True])
def test_prefill_runs_under_torch_compile(use_cache):
    torch.compiler.reset()
    model, tokens = with_topk(tiny_model()), random_tokens(2, 170)
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_in_fp32(compiled(tokens, use_cache=use_cache).logits, model(tokens).logits)


@torch.no_grad()
def test_smollm2_with_every_block_gives_stock_logits(smollm2):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    tides = " ".join(f"On day {day} the tide turned at {day % 12 + 1}." for day in range(1, 9))
    inputs = tokenizer([tides, "The harbour master kept a"], padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert real.shape[1] > 2 * EVERY_BLOCK.block

    def run():
        generated = generate(model, **inputs, new_tokens=6, pad_token_id=tokenizer.pad_token_id)
        return model(**inputs).logits[real], generated.logits, generated.sequences

    expected = run()
    enable_topk(model, EVERY_BLOCK)
    # The logits reach about 30, and have been through 30 layers.
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-3)
