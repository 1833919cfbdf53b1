"""Whole models with `attn_implementation="skiptile"` give what eager attention gives."""

import accelerate
import pytest
import torch
import transformers
from helpers import GPU_BACK_ENDS, on, on_each_device
from transformers_helpers import (
    EVERY_BLOCK,
    assert_as_accurate,
    assert_same_generation,
    assert_same_in_fp32,
    narrow_,
)
from transformers_models import (
    COLUMNS,
    LEFT,
    MODELS,
    NO_PADDING,
    RIGHT,
    WINDOW,
    build,
    generated,
    inputs_for,
    real_outputs,
)

from skiptile import attention
from skiptile.integrations.transformers import disable, enable_fused_rope, enable_topk

GENERATORS = [name for name in MODELS if "Bert" not in name]


def with_each_cache(names):
    # In transformers 5.17, generate() fails on chunked attention with a static cache.
    pairs = [(name, "dynamic") for name in names]
    pairs += [(name, "static") for name in names if name != "Llama4Text"]
    return pytest.mark.parametrize(("name", "cache"), pairs)


@pytest.mark.parametrize("name", MODELS)
def test_logits_with_padding(name):
    model, eager = build(name), build(name, "eager")
    for gaps in [NO_PADDING, LEFT, RIGHT], [NO_PADDING]:
        inputs = inputs_for(name, *gaps)
        assert_same_in_fp32(real_outputs(model, inputs), real_outputs(eager, inputs))


@with_each_cache(GENERATORS)
def test_greedy_search(name, cache):
    inputs = inputs_for(name, NO_PADDING, LEFT)
    actual, expected = (
        generated(build(name, kind), inputs, cache_implementation=cache)
        for kind in ("skiptile", "eager")
    )
    assert_same_generation(actual, expected)


@on("cpu", *GPU_BACK_ENDS)
@pytest.mark.parametrize("name", MODELS)
def test_halves_are_as_accurate_as_eager(name, device):
    model, eager = build(name), build(name, "eager")
    padded, prompts = inputs_for(name, NO_PADDING, LEFT, RIGHT), inputs_for(name, NO_PADDING, LEFT)
    # Rounding may change a greedy choice, so every run follows the tokens of the exact one.
    tokens = generated(eager, prompts, new_tokens=3) if name in GENERATORS else None
    exact = real_outputs(eager, padded)
    for each in model, eager:
        narrow_(each, device, torch.float16)
    assert_as_accurate(real_outputs(model, padded), real_outputs(eager, padded), exact)
    if tokens is not None:
        steps = (generated(each, prompts, tokens, 3).logits for each in (model, eager))
        assert_as_accurate(*map(torch.stack, steps), torch.stack(tokens.logits))


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("Gemma2", "softcap"),
        ("GptOss", "sinks"),
        *((name, "window") for name in ("Gemma2", "Gemma3Text", "GptOss", "Mistral", "ModernBert")),
        *((name, "mask") for name in ("Bert", "Gemma3", "T5", "Whisper")),
        ("Qwen2_5_VL", "scale"),
        ("Phi3", "causal"),
    ],
)
def test_these_models_would_show_a_lost_option(name, option, monkeypatch):
    model, inputs = build(name), inputs_for(name, LEFT)
    expected, dense = real_outputs(model, inputs), attention.dense

    def forgetful(*operands, **options):
        del options[option]
        return dense(*operands, **options)

    monkeypatch.setattr(attention, "dense", forgetful)
    assert (real_outputs(model, inputs) - expected).abs().max() > 0.02


@with_each_cache(["Gemma2", "Llama4Text", "Mistral"])
def test_a_cache_that_outgrows_its_window(name, cache):
    inputs = {key: x[:, 9:14] for key, x in inputs_for(name, NO_PADDING, LEFT).items()}
    actual, expected = (
        generated(build(name, kind), inputs, new_tokens=WINDOW, cache_implementation=cache)
        for kind in ("skiptile", "eager")
    )
    assert_same_generation(actual, expected)


@on_each_device
@pytest.mark.parametrize("kind", [transformers.DynamicCache, transformers.StaticCache])
@pytest.mark.parametrize("name", ["Gemma2", "Llama4Text"])
def test_a_prompt_in_pieces(name, kind, device):
    model, eager, inputs = build(name), build(name, "eager"), inputs_for(name, NO_PADDING, LEFT)
    exact = real_outputs(eager, inputs)
    for each in model, eager:
        narrow_(each, device, torch.float16)
    ids, mask = (x.to(device) for x in inputs.values())
    room = {"max_cache_len": COLUMNS + 9} if kind is transformers.StaticCache else {}
    cache = kind(config=model.config, **room)
    pieces = [
        model(ids[:, start:end], mask[:, :end], past_key_values=cache).logits
        for start, end in [(0, 3), (3, 6), (6, 21), (21, 22), (22, COLUMNS)]
    ]
    assert_as_accurate(torch.cat(pieces, dim=1)[mask.bool()], real_outputs(eager, inputs), exact)


@pytest.mark.parametrize("name", ["Gemma2", "Whisper"])
def test_beam_search(name):
    inputs = inputs_for(name, NO_PADDING, LEFT)
    actual, expected = (
        generated(build(name, kind), inputs, num_beams=3) for kind in ("skiptile", "eager")
    )
    assert_same_generation(actual, expected)


@pytest.mark.compile
@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
def test_generate_compiles_its_steps_into_one_graph(name):
    torch.compiler.reset()
    inputs = inputs_for(name, NO_PADDING, LEFT)
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    settings = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    settings._compile_all_devices = True
    options = {"new_tokens": 6, "cache_implementation": "static"}
    actual = generated(build(name), inputs, compile_config=settings, **options)
    assert_same_generation(actual, generated(build(name, "eager"), inputs, **options))
    # A sliding cache counts its tokens on the host, which costs it a second graph.
    assert 1 <= len(graphs) <= (1 if name == "Llama" else 2)


@pytest.mark.compile
def test_a_prompt_and_a_step_compile_with_their_masks():
    torch.compiler.reset()
    inputs = inputs_for("Gemma2", NO_PADDING, LEFT)
    model, (ids, mask) = build("Gemma2"), inputs.values()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    cache = transformers.StaticCache(model.config, COLUMNS + 9)
    prompt = compiled(ids[:, :-1], mask[:, :-1], past_key_values=cache).logits
    step = compiled(ids[:, -1:], mask, past_key_values=cache).logits
    expected = real_outputs(build("Gemma2", "eager"), inputs)
    assert_same_in_fp32(torch.cat([prompt, step], dim=1)[mask.bool()], expected)


@on("cuda")
def test_a_step_on_a_static_cache_replays_in_a_graph(device):
    model = build("Llama").to(device, torch.float16)
    ids = inputs_for("Llama", NO_PADDING, NO_PADDING)["input_ids"].to(device)
    direct, captured = (transformers.StaticCache(model.config, 64) for _ in range(2))
    for cache in direct, captured:
        model(ids[:, :35], past_key_values=cache)
        model(ids[:, 35:36], past_key_values=cache)
    step, graph = ids[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(step, past_key_values=captured).logits
    for column in ids[:, 36:].split(1, dim=1):
        step.copy_(column)
        graph.replay()
        torch.testing.assert_close(logits, model(step, past_key_values=direct).logits)


@on_each_device
def test_a_model_that_is_spread_over_devices(device):
    model, eager, inputs = build("Gemma2"), build("Gemma2", "eager"), inputs_for("Gemma2", LEFT)
    exact = real_outputs(eager, inputs)
    for each in model, eager:
        narrow_(each, "cpu", torch.float16)
    for module, place in (model.model.layers[1], device), (model.model.norm, "cpu"):
        hook = accelerate.hooks.AlignDevicesHook(place, place_submodules=True)
        accelerate.hooks.add_hook_to_module(module, hook)
    assert_as_accurate(real_outputs(model, inputs), real_outputs(eager, inputs), exact)


def test_top_k_and_the_fused_rotation_combine_with_it():
    name = "Qwen2_5_VL"
    text = MODELS[name]["text_config"] | {"hidden_size": 256, "head_dim": 64}
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [8, 12, 12]}
    vision = MODELS[name]["vision_config"] | {"out_hidden_size": 256}
    model, eager = (
        build(name, kind, text_config=text | {"initializer_range": 0.05}, vision_config=vision)
        for kind in ("skiptile", "eager")
    )
    inputs = inputs_for(name, NO_PADDING, LEFT)
    expected = generated(eager, inputs)
    enable_fused_rope(model)
    assert_same_generation(generated(model, inputs), expected)
    enable_topk(model, EVERY_BLOCK)
    assert_same_generation(generated(model, inputs), expected)
    disable(model)
    assert model.config.text_config._attn_implementation == "skiptile"
    assert_same_generation(generated(model, inputs), expected)


@torch.no_grad()
def test_trained_smollm2(smollm2):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        smollm2, dtype=torch.float32, attn_implementation="skiptile"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The tide turned at noon, and the boats came home to the", "Paris is"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")

    def run():
        steps = generated(model, inputs, pad_token_id=tokenizer.pad_token_id)
        return real_outputs(model, inputs), steps.logits, steps.sequences

    actual = run()
    model.set_attn_implementation("eager")
    # The logits reach about 30, and have been through 30 layers.
    torch.testing.assert_close(actual, run(), rtol=0, atol=2e-3)


@torch.no_grad()
def test_trained_dinov2():
    name = "facebook/dinov2-small"
    try:
        model = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, attn_implementation="skiptile"
        )
    except OSError:
        pytest.skip(f"cannot fetch {name}")
    torch.manual_seed(0)
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 9, 9), (168, 224), mode="bicubic")
    actual = model(image).last_hidden_state
    model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, model(image).last_hidden_state, rtol=0, atol=2e-3)
