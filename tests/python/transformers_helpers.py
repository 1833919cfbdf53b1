"""Tiny transformers models, their inputs, and the reference as one of their attention functions."""

import copy

import numpy as np
import torch
import transformers
from topk_helpers import SMALL

from skiptile import reference, topk
from skiptile.integrations.transformers import enable_adaptive_attention, enable_topk

VOCABULARY = 64
EVERY_BLOCK = topk.Config(kernel=16, stride=8, block=32, topk=32, local_blocks=1)


def rotary(head_dim, *sections):
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    parameters["partial_rotary_factor"] = 2 * sum(sections) / head_dim
    return {"head_dim": head_dim, "hidden_size": 2 * head_dim, "rope_parameters": parameters}


# Every expert is always chosen, so that rounding cannot change a route.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DECODERS = {
    "Llama": {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 96},
    "Mistral": {"sliding_window": None},
    "Mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "Qwen2": {},
    "Qwen2Moe": {"num_experts": 2, "shared_expert_intermediate_size": 32, **EXPERTS},
    "Qwen3": {"head_dim": 128},
    "Qwen3Moe": {"num_experts": 2, **EXPERTS},
}
MULTI_AXIS = {
    "Qwen2_5_VLText": rotary(128, 16, 24, 24),
    "Qwen3VLText": rotary(128, 24, 20, 20),
    "Qwen3_5Text": {"layer_types": ["full_attention"] * 2, **rotary(256, 11, 11, 10)},
    "Glm4vText": rotary(128, 8, 12, 12),
    "Glm4vMoeText": {"first_k_dense_replace": 2, **rotary(128, 8, 12, 12)},
    "Ernie4_5_VLMoeText": {"mlp_layer_types": ["dense"] * 2, **rotary(128, 22, 22, 20)},
}


def tiny_config(name, **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "initializer_range": 0.1,  # so that attention is far from uniform
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return getattr(transformers, f"{name}Config")(**sizes | (DECODERS | MULTI_AXIS)[name] | changes)


def tiny_model(name="Llama", **changes):
    """A causal language model, or the text decoder of a multi-axis one."""
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}Model" if name in MULTI_AXIS else f"{name}ForCausalLM")
    model = kind(tiny_config(name, **changes)).eval().requires_grad_(False)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def tiny_vision_language_model(name="Qwen3VL"):
    """A whole model, and the inputs of a prompt with an image of 4 x 6 tokens."""
    torch.manual_seed(0)
    text = tiny_config(f"{name}Text", vocab_size=VOCABULARY + 1)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"patch_size": 2, "image_size": 24, "out_hidden_size": text.hidden_size}
    config = getattr(transformers, f"{name}Config")(
        text_config=text.to_dict(),
        vision_config={**vision, "deepstack_visual_indexes": [0]},
        image_token_id=VOCABULARY,
    )
    frames_in_a_patch = getattr(config.vision_config, "temporal_patch_size", 1)
    ids = random_tokens(1, 180)
    ids[:, 40:64] = VOCABULARY
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == VOCABULARY).int(),
        "pixel_values": torch.randn(8 * 12, 3 * frames_in_a_patch * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 8, 12]]),
    }
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    return model.eval().requires_grad_(False), inputs


def assert_most_tokens_agree(actual, expected):
    """For logits in fp16, where a close call between two blocks changes a token's altogether."""
    errors = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.quantile(0.8) < 0.02


def random_tokens(batch, columns):
    return torch.from_numpy(np.random.randint(1, VOCABULARY, (batch, columns)))


def unequal_axes(batch, columns):
    """No two axes of a token agree, so a frequency on the wrong axis shows."""
    return torch.from_numpy(np.random.permutation(3 * batch * columns).reshape(3, batch, columns))


def mask_without(columns, *gaps):
    """A row for each gap, which is a slice of the columns that are padding."""
    mask = torch.ones(len(gaps), columns, dtype=torch.int64)
    for row, gap in zip(mask, gaps, strict=True):
        row[gap] = 0
    return mask


def narrow_(model, device, dtype):
    """As from_pretrained does, this keeps the rotary frequencies in fp32."""
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.to(dtype)


def with_topk(model, config=SMALL):
    model = copy.deepcopy(model)
    enable_topk(model, config)
    return model


def with_adaptive(model, **settings):
    model = copy.deepcopy(model)
    enable_adaptive_attention(model, **settings)
    return model


def _reference_mask(batch_size, kv_length, attention_mask, **_):
    return torch.ones(batch_size, kv_length).bool() if attention_mask is None else attention_mask


def _reference_attention(module, query, key, value, real, scaling, **_):
    q, k, v = (x.transpose(1, 2).numpy() for x in (query, key, value))
    out = np.zeros_like(q)
    for row, keys in enumerate(real.numpy()):
        queries = keys[-q.shape[1] :]
        if queries.any():
            own = q[row, queries], k[row, keys], v[row, keys]
            out[row, queries] = reference.topk.attention(*own, SMALL, scale=scaling).out
    return torch.from_numpy(out), None


def with_reference(model):
    """A copy that keeps transformers' dynamic cache and attends by the reference, under SMALL."""
    transformers.AttentionInterface.register("topk_reference", _reference_attention)
    transformers.AttentionMaskInterface.register("topk_reference", _reference_mask)
    model = copy.deepcopy(model)
    model.config.get_text_config()._attn_implementation = "topk_reference"
    return model


def generate(model, *arguments, new_tokens=12, **options):
    return model.generate(
        *arguments,
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_same_in_fp32(actual, expected):
    """For values of about 1, after a few layers."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4, check_device=False)


def assert_same_generation(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same_in_fp32(actual.logits, expected.logits)


def assert_as_accurate(actual, stock, exact):
    """The library's rule for halves: at most twice the error of plain PyTorch."""
    error, stock_error = ((x.cpu().float() - exact).norm().item() for x in (actual, stock))
    assert error <= 2 * stock_error
    assert stock_error < 0.05 * exact.norm().item(), "the bound is too loose to show anything"


def placed(model, device):
    """In bf16 on a GPU, and in fp32 on the CPU."""
    narrow_(model, device, torch.bfloat16 if device == "cuda" else torch.float32)
    return model


def relative_error(actual, expected):
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return ((actual - expected).norm() / expected.norm()).item()


def assert_close_on(device, actual, expected):
    """For two runs of a `placed` model that differ only in rounding."""
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < (0.05 if device == "cuda" else 1e-4)
