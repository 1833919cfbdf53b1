"""One small call of every operation, for the tests of the rules that they all follow.

The data are small integers, so every result but a softmax is exact in every dtype. Nothing here
needs PyTorch.
"""

import numpy as np
from attention_example_calls import ATTENTION_EXAMPLES
from example import Example, Inexact, integers
from topk_example_calls import TOPK_EXAMPLES

import skiptile
from skiptile import reference, rope, sparse24, topk, video

CACHE_ROWS = 9
SECTIONS = [8, 12, 12]
AXES = reference.rope.axis_map("chunked", SECTIONS)
LAYOUT = video.Layout(frames=2, frame_tokens=3, text_tokens=1)
LONG_LAYOUT = video.Layout(frames=6, frame_tokens=11, text_tokens=4)
WINDOW = {"layout": LONG_LAYOUT, "half_width": 11, "sink": 2}
CONFIG = topk.Config(kernel=4, stride=2, block=4, topk=4, init_blocks=1, local_blocks=1)


def assert_matches(result, expected):
    result, wanted = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    assert result.shape == wanted.shape
    tolerance = 2.0**-6 if isinstance(expected, Inexact) else 0
    np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def cache(dtype, width=64):
    return (np.random.randint(-4, 5, (CACHE_ROWS, width)) / 4).astype(dtype)


def positions(*shape):
    """Every row of the cache is used, if there are enough tokens."""
    rows = np.random.permutation(int(np.prod(shape))) % CACHE_ROWS
    return rows.reshape(shape).astype(np.int32)


def rotated(x, cos_sin, positions, axes=AXES, pairing="half"):
    heads = x.reshape(len(x), x.shape[1] // 64, 64) if x.ndim == 2 else x
    cos, sin = np.split(cos_sin, 2, axis=1)
    result = reference.rope.apply(heads, cos, sin, positions, axes=axes, pairing=pairing)
    return result.reshape(x.shape)


def make_rope(size, dtype):
    return {
        "q": integers((size, 5, 4, 64), dtype),
        "k": integers((size, 5, 2, 64), dtype),
        "cos_sin": cache(dtype),
        "positions": positions(3, size, 5),
    }


def make_rope_with_axes_tensor(size, dtype):
    return {
        "q": integers((5 * size, 4, 80), dtype),
        "cos": cache(np.float32, 32),
        "sin": cache(np.float32, 32),
        "positions": positions(3, 5 * size),
        "axes": integers(32, np.int32, 0, 3),
    }


def make_norm(size, dtype):
    """Heads of 2 and -2 have a root mean square of 2, so the norm is nearly exact."""
    return {
        **make_rope(size, dtype),
        "q": 4 * integers((size, 5, 4, 64), dtype, 0, 2) - 2,
        "k": 4 * integers((size, 5, 2, 64), dtype, 0, 2) - 2,
        "v": integers((size, 5, 2, 64), dtype),
        "q_weight": integers(64, dtype),
        "k_weight": integers(64, dtype),
        "k_pages": integers((size + 1, 5, 2, 64), dtype),
        "v_pages": integers((size + 1, 5, 2, 64), dtype),
        "slots": np.random.permutation(5 * size).reshape(size, 5).astype(np.int32) - 1,
    }


def norm_apply(k_pages, v_pages, **arguments):
    rope.norm_apply_(**arguments, eps=0.0, axes=AXES, cache=(k_pages, v_pages))


def normed(q, k, v, q_weight, k_weight, k_pages, v_pages, slots, **tables):
    q, k = (
        rotated(reference.rope.rms_norm(x, weight, eps=0), **tables)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    pages = (reference.rope.write_slots(*pair, slots) for pair in ((k_pages, k), (v_pages, v)))
    return tuple(x.view(Inexact) for x in (q, k, *pages))


def make_flat_rope(size, dtype):
    return {
        "q": integers((5 * size, 256), dtype),
        "k": integers((5 * size, 128), dtype),
        "cos_sin_cache": cache(dtype),
        "positions": positions(3, 5 * size),
    }


def make_gather(size, dtype):
    lengths = np.random.permutation(np.array([CACHE_ROWS, 0, 6] * size, np.int32))  # 5 on average
    return {"cache": cache(dtype), "lengths": lengths}


def head_kinds(size):
    return np.random.permutation(np.arange(4 * size, dtype=np.int32) % 2).reshape(size, 4)


def make_placement(size, dtype):
    return {"x": integers((size, LAYOUT.tokens, 4, 16), dtype), "head_kinds": head_kinds(size)}


def make_qkv_placement(size, dtype):
    names = "query", "key", "value", "query_out", "key_out", "value_out"
    tensors = {name: integers((size, 4, LAYOUT.tokens, 16), dtype) for name in names}
    return {**tensors, "best_mask_idx": head_kinds(size)}


def expect_qkv_placement(query, key, value, best_mask_idx, **outputs):
    return tuple(
        reference.video.place(x.swapaxes(1, 2), LAYOUT, best_mask_idx).swapaxes(1, 2)
        for x in (query, key, value)
    )


def make_qkv(size, dtype):
    k, v = integers((2, size, LONG_LAYOUT.tokens, 2, 64), dtype, -2, 3)
    return {"q": integers((size, LONG_LAYOUT.tokens, 4, 64), dtype, -2, 3), "k": k, "v": v}


def planted(layout, kinds, kv_heads, head_dim, dtype):
    """q, k and v whose spatial heads attend to their own frame, and temporal to their own patch."""
    batch, heads = kinds.shape
    q = 0.3 * np.random.standard_normal((batch, layout.tokens, heads, head_dim))
    k, v = np.random.standard_normal((2, batch, layout.tokens, kv_heads, head_dim))
    frame, patch = np.divmod(np.arange(layout.frames * layout.frame_tokens), layout.frame_tokens)
    # Half of the channels name a token's frame, and the others its patch. A query asks for one.
    of_frame, of_patch = np.random.choice([-1, 1], (2, layout.tokens, head_dim // 2))
    names = np.concatenate([of_frame[frame], of_patch[patch]], axis=1)[:, None]
    asked = (np.arange(head_dim) >= head_dim // 2) == (kinds[:, None, :, None] != 0)
    first = layout.text_tokens if layout.text_first else 0
    q[:, first : first + len(frame)] += 3 * names * asked
    k[:, first : first + len(frame)] = names
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def make_planted(size, dtype):
    q, k, v = planted(LONG_LAYOUT, head_kinds(size), 2, 64, dtype)
    return {"q": q, "k": k, "v": v, "text_lengths": integers(size, np.int32, 0, 5)}


def video_example(name, make):
    return Example(
        name,
        "video.attention",
        make,
        lambda **arguments: video.attention(**arguments, **WINDOW),
        lambda **arrays: reference.video.attention(**arrays, **WINDOW).view(Inexact),
        attends=True,
    )


def make_packed_scores(size, dtype):
    lengths = np.random.permutation(np.array([17, 0, 6] * size, np.int32))
    return {
        "scores": integers((2, lengths.sum(), 11), dtype, low=0),
        "cu_seqlens_q": np.cumsum([0, *lengths], dtype=np.int32),
        "cu_seqlens_k": np.cumsum([0, *(lengths + 7)], dtype=np.int32),
    }


def make_transform_score(size, dtype):
    packed = make_packed_scores(size, dtype)
    return {"score": packed["scores"], "cu_seqlens_q": packed["cu_seqlens_q"]}


def dense_weight(size, dtype):
    return integers((size, 5, 96), dtype)


def sparse_weight(size, dtype):
    return reference.sparse24.prune(dense_weight(size, dtype))


def make_compressed(size, dtype):
    values, meta = reference.sparse24.compress(sparse_weight(size, dtype))
    return {"values": values, "meta": meta}


def make_mask(size, dtype):
    return {"weight": dense_weight(size, dtype), "meta": make_compressed(size, dtype)["meta"]}


def make_product(size, dtype):
    d, b = integers((size, 5, 6), np.float32), integers((size, 6, 96), dtype)
    return {"d": d, **make_compressed(size, dtype), "b": b}


def make_linear(size, dtype):
    """Always fp16, which every back end multiplies."""
    return {
        "x": integers((size, 5, 96), np.float16, -2, 3),
        "weight": sparse_weight(1, np.float16)[0],
        "bias": integers(5, np.float16),
    }


def pack_multiply_unpack(x, weight, bias):
    packed = sparse24.pack(weight)
    return sparse24.linear(x, packed, bias), *sparse24.unpack(packed)


# Three operations in one, because a packed weight has no form that every device shares. So only
# the tests of tracing use it, and test_linear*.py and test_pack.py hold these to the other rules.
PACKED_EXAMPLE = Example(
    "packed_linear",
    "sparse24.linear",
    make_linear,
    pack_multiply_unpack,
    lambda x, weight, bias: (
        reference.sparse24.linear(x, weight, bias),
        *reference.sparse24.compress(weight),
    ),
    synchronises=True,
)

EXAMPLES = [
    Example(
        "apply",
        "rope.apply_",
        make_rope,
        lambda **arguments: rope.apply_(**arguments, axes=rope.axis_map("chunked", SECTIONS)),
        lambda q, k, **tables: (rotated(q, **tables), rotated(k, **tables)),
        in_place=("q", "k"),
    ),
    Example(
        "apply_axes_tensor",
        "rope.apply_",
        make_rope_with_axes_tensor,
        lambda q, cos, sin, positions, axes: rope.apply_(
            q, None, (cos, sin), positions, axes=axes, pairing="adjacent"
        ),
        lambda q, **tables: reference.rope.apply(q, **tables, pairing="adjacent"),
        in_place=("q",),
    ),
    Example(
        "norm_apply",
        "rope.norm_apply_",
        make_norm,
        norm_apply,
        normed,
        in_place=("q", "k", "k_pages", "v_pages"),
    ),
    Example(
        "gather_prefill",
        "rope.gather_prefill",
        make_gather,
        rope.gather_prefill,
        reference.rope.gather_prefill,
        synchronises=True,
    ),
    Example(
        "gather_prefill_total",
        "rope.gather_prefill",
        make_gather,
        lambda cache, lengths, out=None: rope.gather_prefill(
            cache, lengths, total=5 * len(lengths) if out is None else None, out=out
        ),
        reference.rope.gather_prefill,
    ),
    Example(
        "gather_decode",
        "rope.gather_decode",
        make_gather,
        rope.gather_decode,
        reference.rope.gather_decode,
    ),
    Example(
        "place",
        "video.place",
        make_placement,
        lambda **arguments: video.place(layout=LAYOUT, **arguments),
        lambda **arrays: reference.video.place(layout=LAYOUT, **arrays),
    ),
    Example(
        "restore",
        "video.restore",
        make_placement,
        lambda **arguments: video.restore(layout=LAYOUT, **arguments),
        lambda **arrays: reference.video.restore(layout=LAYOUT, **arrays),
    ),
    *ATTENTION_EXAMPLES,
    Example(
        "profile",
        "video.profile",
        make_planted,
        lambda **arguments: video.profile(**arguments, **WINDOW),
        lambda **arrays: reference.video.profile(**arrays, **WINDOW),
        attends=True,
    ),
    video_example("video_attention", make_planted),
    video_example(
        "video_attention_kinds",
        lambda size, dtype: {**make_qkv(size, dtype), "head_kinds": head_kinds(size)},
    ),
    Example(
        "block_scores",
        "topk.block_scores",
        lambda size, dtype: {"scores": integers((2, 7 * size, 9), dtype)},
        lambda **arguments: topk.block_scores(config=CONFIG, **arguments),
        lambda scores: reference.topk.block_scores(scores, CONFIG),
    ),
    Example(
        "block_scores_packed",
        "topk.block_scores",
        make_packed_scores,
        lambda **arguments: topk.block_scores(
            config=CONFIG, max_seqlen_q=17, max_seqlen_k=24, **arguments
        ),
        lambda **arrays: reference.topk.block_scores(config=CONFIG, max_seqlen_k=24, **arrays),
    ),
    *TOPK_EXAMPLES,
    Example(
        "prune",
        "sparse24.prune",
        lambda size, dtype: {
            "weight": dense_weight(size, dtype),
            "scores": dense_weight(size, np.float32),
        },
        sparse24.prune,
        reference.sparse24.prune,
    ),
    Example(
        "compress",
        "sparse24.compress",
        lambda size, dtype: {"weight": sparse_weight(size, dtype)},
        sparse24.compress,
        reference.sparse24.compress,
        synchronises=True,
    ),
    Example(
        "decompress",
        "sparse24.decompress",
        make_compressed,
        sparse24.decompress,
        reference.sparse24.decompress,
    ),
    Example(
        "mask",
        "sparse24.mask_",
        make_mask,
        sparse24.mask_,
        reference.sparse24.mask,
        in_place=("weight",),
    ),
    Example(
        "add_product",
        "sparse24.add_product_",
        make_product,
        sparse24.add_product_,
        lambda d, **operands: d + reference.sparse24.product(**operands),
        in_place=("d",),
    ),
    # The drop-ins that have entry points of their own in the compiled library.
    Example(
        "compat_mrope",
        "rope.apply_",
        make_flat_rope,
        lambda q, k, cos_sin_cache, positions: skiptile.compat.triton_mrope_fused(
            q, k, cos_sin_cache, positions, SECTIONS, 64, 64, False, False, True, None
        ),
        lambda q, k, cos_sin_cache, positions: (
            rotated(q, cos_sin_cache, positions),
            rotated(k, cos_sin_cache, positions),
        ),
        in_place=("q", "k"),
    ),
    Example(
        "compat_placement",
        "video.place",
        make_qkv_placement,
        lambda **arguments: skiptile.compat.hunyuan_sparse_head_placement(
            **arguments, context_length=1, num_frame=2, frame_size=3
        ),
        expect_qkv_placement,
        in_place=("query_out", "key_out", "value_out"),
    ),
    Example(
        "compat_transform_score",
        "transform_score",
        make_transform_score,
        lambda score, cu_seqlens_q: skiptile.compat.transform_score(
            score, 4, 2, 4, cu_seqlens_q, cu_seqlens_q, 17, 11, 1, 1
        ),
        lambda score, cu_seqlens_q: reference.topk.transform_score(
            score, 4, 2, 4, cu_seqlens_q, 17, 1, 1
        ),
    ),
]
