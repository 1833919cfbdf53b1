"""Sparse VideoGen's placement kernels, on [batch, heads, tokens, head_dim] with the text last."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import video
from .._arrays import empty_like, shape_of
from .._dispatch import define

# One operation, so that all six tensors are checked before any is written.
_place_qkv = define(
    "video.place",
    "video_place_qkv(Tensor query, Tensor key, Tensor value, Tensor(a!) query_out, "
    "Tensor(b!) key_out, Tensor(c!) value_out, Tensor best_mask_idx, SymInt context_length, "
    "SymInt num_frame, SymInt frame_size) -> ()",
)


def _tokens_first(operation: str, name: str, tensor: Tensor) -> Tensor:
    shape_of(operation, name, tensor, 4)
    return tensor.transpose(1, 2)


def hunyuan_sparse_head_placement(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_out: Tensor,
    key_out: Tensor,
    value_out: Tensor,
    best_mask_idx: Tensor,
    context_length: int,
    num_frame: int,
    frame_size: int,
) -> None:
    """Copy query, key and value to their outputs, with the temporal heads token-major."""
    tensors = query, key, value, query_out, key_out, value_out
    _place_qkv(*tensors, best_mask_idx, context_length, num_frame, frame_size)


def ref_hunyuan_sparse_head_placement(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    best_mask_idx: Tensor,
    context_length: int,
    num_frame: int,
    frame_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """`hunyuan_sparse_head_placement` into new tensors."""
    outputs = empty_like(query), empty_like(key), empty_like(value)
    _place_qkv(query, key, value, *outputs, best_mask_idx, context_length, num_frame, frame_size)
    return outputs


def hunyuan_hidden_states_placement(
    hidden_states: Tensor,
    hidden_states_out: Tensor,
    best_mask_idx: Tensor,
    context_length: int,
    num_frame: int,
    frame_size: int,
) -> Tensor:
    """Copy hidden_states to its output, with the temporal heads frame-major again."""
    operation = "hunyuan_hidden_states_placement"
    video.restore(
        _tokens_first(operation, "hidden_states", hidden_states),
        video.Layout(num_frame, frame_size, context_length),
        best_mask_idx,
        out=_tokens_first(operation, "hidden_states_out", hidden_states_out),
    )
    return hidden_states_out


def ref_hunyuan_hidden_states_placement(
    hidden_states: Tensor,
    output_hidden_states: Tensor,
    best_mask_idx: Tensor,
    context_length: int,
    num_frame: int,
    frame_size: int,
) -> None:
    """`hunyuan_hidden_states_placement`, returning nothing."""
    hunyuan_hidden_states_placement(
        hidden_states, output_hidden_states, best_mask_idx, context_length, num_frame, frame_size
    )


def _reorder_in_place(
    operation: str,
    move: Callable[..., Tensor],
    tensor: Tensor,
    layout: video.Layout,
    reorder_len: int,
) -> Tensor:
    if reorder_len != layout.frames * layout.frame_tokens:
        raise ValueError(
            f"{operation}: reorder_len is {reorder_len}, but {layout.frames} frames of "
            f"{layout.frame_tokens} tokens are {layout.frames * layout.frame_tokens}"
        )
    view = _tokens_first(operation, "tensor", tensor)
    all_temporal = tensor.new_ones(tensor.shape[:2], dtype=torch.int32)
    move(view.clone(), layout, all_temporal, out=view)
    return tensor


def hunyuan_token_reorder_to_token_major(
    tensor: Tensor, fix_len: int, reorder_len: int, reorder_num_frame: int, frame_size: int
) -> Tensor:
    """Make every head token-major, in place, through a scratch copy. Returns `tensor`."""
    layout = video.Layout(reorder_num_frame, frame_size, fix_len)
    operation = "hunyuan_token_reorder_to_token_major"
    return _reorder_in_place(operation, video.place, tensor, layout, reorder_len)


def hunyuan_token_reorder_to_frame_major(
    tensor: Tensor, fix_len: int, reorder_len: int, reorder_num_frame: int, frame_size: int
) -> Tensor:
    """Make every head frame-major, in place, through a scratch copy. Returns `tensor`."""
    layout = video.Layout(reorder_num_frame, frame_size, fix_len)
    operation = "hunyuan_token_reorder_to_frame_major"
    return _reorder_in_place(operation, video.restore, tensor, layout, reorder_len)
