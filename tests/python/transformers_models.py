"""Tiny models of many architectures, with padded inputs, for `attn_implementation="skiptile"`."""

import copy

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers_helpers import VOCABULARY, mask_without, random_tokens

import skiptile.integrations.transformers  # noqa: F401

COLUMNS, WINDOW, IMAGE = 40, 8, VOCABULARY
NO_PADDING, LEFT, RIGHT, INSIDE = slice(0), slice(11), slice(-7, None), slice(13, 18)

_TOKENS = {"vocab_size": VOCABULARY + 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # so that attention is far from uniform
}
_DECODER = _TOKENS | _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _DECODER | _MIXED | {"query_pre_attn_scalar": 8}
# Every expert is always chosen, so that rounding cannot change a route.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}

DECODERS = {
    "Llama": _DECODER | {"head_dim": 64},
    "Gemma2": _GEMMA | {"attn_logit_softcapping": 1.5},
    "Gemma3Text": _GEMMA,
    "GptOss": _DECODER | _MIXED | _EXPERTS,
    "Mistral": _DECODER | {"sliding_window": WINDOW},
    "Phi3": _DECODER | {"hidden_size": 48, "head_dim": 12},
    "Qwen3_5Text": {
        **_DECODER,
        "head_dim": 256,
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
    "DeepseekV3": {
        **_TOKENS,
        **_ENCODER,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 32),
        **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    },
    "Llama4Text": {
        **_DECODER,
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
}
_OTHERS = {
    "Qwen2_5_VL": {
        "text_config": _DECODER | {"rope_parameters": _AXES},
        "vision_config": {
            **{"depth": 2, "hidden_size": 40, "intermediate_size": 32, "num_heads": 2},
            **{"patch_size": 2, "window_size": 16, "fullatt_block_indexes": [1]},
            **{"out_hidden_size": 64, "initializer_range": 0.15},
        },
        "image_token_id": IMAGE,
    },
    "Gemma3": {
        "text_config": _GEMMA,
        "vision_config": _ENCODER | {"image_size": 16, "patch_size": 2, "num_hidden_layers": 1},
        "mm_tokens_per_image": 16,
        "image_token_index": IMAGE,
    },
    "Bert": _TOKENS | _ENCODER,
    "ModernBert": _TOKENS | _ENCODER | {"local_attention": WINDOW, "cls_token_id": 1},
    "Whisper": {
        **_TOKENS,
        **{"d_model": 64, "init_std": 0.15, "num_mel_bins": 8, "max_source_positions": 50},
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 32),
        **{"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    },
    "T5": {
        **_TOKENS,
        **{"d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 4},
        "decoder_start_token_id": 1,
    },
}
MODELS = DECODERS | _OTHERS
_AUTO_CLASSES = {
    **dict.fromkeys(["Qwen2_5_VL", "Gemma3"], AutoModelForImageTextToText),
    **dict.fromkeys(["Bert", "ModernBert"], AutoModel),
    "Whisper": transformers.AutoModelForSpeechSeq2Seq,
    "T5": transformers.AutoModelForSeq2SeqLM,
}


def build(name, implementation="skiptile", **changes):
    """The same name always gives the same weights."""
    settings = copy.deepcopy(MODELS.get(name, _DECODER) | changes)
    config = getattr(transformers, f"{name}Config")(**settings)
    torch.manual_seed(0)
    model = _AUTO_CLASSES.get(name, AutoModelForCausalLM).from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )
    for parameter_name, parameter in model.eval().requires_grad_(False).named_parameters():
        # These start too small to matter.
        if parameter_name.endswith(("sinks", "relative_attention_bias.weight")):
            parameter.normal_(1, 2)
        if parameter_name.endswith("mm_input_projection_weight"):
            parameter.normal_(0, 0.15)
    return model


def inputs_for(name, *gaps):
    """A row for each gap, which is a slice of the columns that are padding."""
    torch.manual_seed(1)
    rows, mask = len(gaps), mask_without(COLUMNS, *gaps)
    ids = random_tokens(rows, COLUMNS)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if name == "Whisper":
        sound = torch.randn(rows, 8, 100)
        return {"input_features": sound, "decoder_input_ids": ids, "decoder_attention_mask": mask}
    if name == "T5":
        return inputs | {"decoder_input_ids": ids.flip(1), "decoder_attention_mask": mask}
    if name == "Gemma3":
        ids[:, 14:30] = IMAGE
        image = torch.randn(rows, 3, 16, 16)
        return inputs | {"pixel_values": image, "token_type_ids": (ids == IMAGE).long()}
    if name == "Qwen2_5_VL":
        ids[:, 14:29] = IMAGE
        return inputs | {
            "pixel_values": torch.randn(rows * 6 * 10, 3 * 2 * 2 * 2),
            "image_grid_thw": torch.tensor([[1, 6, 10]] * rows),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    return inputs


def moved(inputs, model):
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)
        for name, x in inputs.items()
    }


def real_outputs(model, inputs, **options):
    """The logits, or an encoder's states, of the tokens that are no padding."""
    out = model(**moved(inputs, model), **options)[0].cpu()
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return out if mask is None else out[mask.bool()]


def generated(model, inputs, forced=None, new_tokens=WINDOW // 2, **options):
    """Greedy search, or the tokens of `forced`. It bypasses Whisper's own long-form search."""
    if forced is not None:
        tokens = forced.sequences.tolist()
        options["prefix_allowed_tokens_fn"] = lambda row, past: [tokens[row][len(past)]]
    return transformers.GenerationMixin.generate(
        model,
        **moved(inputs, model),
        **{"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True},
        **options,
    )
