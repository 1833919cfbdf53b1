"""What transformers passes to an attention layer. An argument that is not listed here is an error.

These names are no public interface, and they change: the cache was `past_key_values` until 5.24.
"""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import transformers

_CACHE_NAMES = ("cache", "past_key_values")
_LAYER_PARAMETERS = {"hidden_states", "position_embeddings", "attention_mask", *_CACHE_NAMES}

# They are for other parts of the model, which hands them to every layer all the same.
FOR_OTHERS = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "rope_deltas",
        "second_per_grid_ts",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)
# The same, in the models that only exact attention serves.
FOR_OTHERS_IN_ANY_MODEL = frozenset(
    {
        "always_partition",
        "cache_offset",
        "cycle_offset",
        "decoder_position_ids",
        "deterministic",
        "grid_thw",
        "image_grid_thw",
        "image_sizes",
        "input_features",
        "input_features_mask",
        "input_ids",
        "interpolate_pos_encoding",
        "max_seqlen",
        "merge_sizes",
        "moe_mm_token_type_ids",
        "output_hidden_states_before_downsampling",
        "pixel_values",
        "pixel_values_videos",
        "position_embeddings",
        "return_shared_kv_states",
        "target_sizes",
        "target_sizes_videos",
        "video_grid_thw",
        "vision_feature_layer",
        "vision_feature_select_strategy",
    }
)
# A layer hands these on to its attention function.
FOR_ATTENTION = frozenset(
    {
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "is_causal",
        "max_length_k",
        "max_length_q",
        "output_attentions",
    }
)
# They say how to build a square mask, not who sees what.
FOR_SQUARE_MASKS = (
    "allow_is_bidirectional_skip",
    "allow_is_causal_skip",
    "config",
    "dtype",
    "use_vmap",
)


def not_understood(operation: str, what: str) -> ValueError:
    return ValueError(
        f"{operation}: {what}, which skiptile does not know (transformers is at "
        f"{transformers.__version__}); ignoring that could give wrong results"
    )


def refuse_unknown(operation: str, options: Mapping[str, object], *known: Collection[str]) -> None:
    for name, value in options.items():
        if value is None or name in known[0]:
            continue
        if not any(name in names for names in known):
            raise not_understood(operation, f"attention got the argument {name}")


def cache_parameter(operation: str, layer: Any) -> str:
    """The name under which the layer takes its cache. Refuses a layer that takes something new."""
    kind = type(layer).__name__
    parameters = list(inspect.signature(type(layer).forward).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    for name in names:
        if name not in _LAYER_PARAMETERS | FOR_OTHERS | FOR_ATTENTION:
            raise not_understood(operation, f"{kind} takes the argument {name}")
    for name in _CACHE_NAMES:
        if name in names:
            return name
    raise not_understood(operation, f"{kind} gets its cache in a way")
