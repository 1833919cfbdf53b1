"""The example calls of exact attention."""

import numpy as np
from example import Example, Inexact, integers

from skiptile import adaptive, attention, reference

TOKENS = 70
PAGE_SIZE, WIDTH = 16, 5


def make_qkv(q_tokens, kv_tokens, dtype):
    k, v = integers((2, *kv_tokens, 2, 64), dtype, -2, 3)
    return {"q": integers((*q_tokens, 4, 64), dtype, -2, 3), "k": k, "v": v}


def make_batch(size, dtype):
    return make_qkv((size, TOKENS), (size, TOKENS), dtype)


def make_lengths(size, dtype):
    return {**make_batch(size, dtype), "key_lengths": integers(size, np.int32, 30, TOKENS + 1)}


def make_options(size, dtype):
    mask = integers((size, 4, TOKENS, TOKENS), np.float32, -2, 3)
    return {**make_batch(size, dtype), "mask": mask, "sinks": integers(4, np.float32)}


def make_blocks(size, dtype):
    return {**make_batch(size, dtype), "block_mask": integers((size, 4, 2, 2), np.bool_, 0, 3)}


def shuffled_offsets(lengths):
    return np.cumsum([0, *np.random.permutation(lengths)], dtype=np.int32)


def make_packed(size, dtype):
    return {
        **make_qkv((30 * size,), (90 * size,), dtype),
        "cu_seqlens_q": shuffled_offsets([29, 1] * size),
        "cu_seqlens_k": shuffled_offsets([TOKENS, 20] * size),
    }


def make_pages(size, dtype):
    q, k, v = make_qkv((size, 2), (WIDTH * size, PAGE_SIZE), dtype).values()
    return {
        "q": q,
        "k_pages": k,
        "v_pages": v,
        "page_table": np.random.permutation(WIDTH * size).astype(np.int32).reshape(size, WIDTH),
        "lengths": integers(size, np.int32, 0, PAGE_SIZE * WIDTH + 1),
    }


def make_packed_pages(size, dtype):
    q = integers((30 * size, 4, 64), dtype, -2, 3)
    return {**make_pages(2 * size, dtype), "q": q, "cu_seqlens_q": shuffled_offsets([29, 1] * size)}


def make_parts(size, dtype):
    outs, lses = integers((size, 5, 4, 64), dtype), integers((size, 4, 5), np.float32, -2, 3)
    return {"outs": outs, "lses": lses}


def attention_example(name, function, make, precision=None, **options):
    def call(**arguments):
        return getattr(attention, function)(**arguments, **options, precision=precision)

    def expect(**arrays):
        return getattr(reference.attention, function)(**arrays, **options).out.view(Inexact)

    return Example(name, f"attention.{function}", make, call, expect, attends=True)


def make_large_pages(size, dtype):
    return {
        **make_qkv((size, 2), (size * WIDTH, 64), dtype),
        "page_table": np.random.permutation(size * WIDTH).astype(np.int32).reshape(size, WIDTH),
        "lengths": integers(size, np.int32, 2, 161),
    }


def decode_short_sequences(q, k, v, **others):
    """The pages hold more than `keys`, so every kernel runs, but no sequence needs a sketch."""
    sketch = adaptive.new_sketch(k) if getattr(k, "ndim", 0) == 4 else q  # a bad k is for decode
    return adaptive.decode(q, adaptive.PagedCache(k, v, sketch), keys=160, **others)


ATTENTION_EXAMPLES = [
    attention_example("dense", "dense", make_lengths, causal=True),
    attention_example("dense_options", "dense", make_options, window=(40, None), softcap=3.0),
    # Every kernel runs, but on so few causal keys none is rounded.
    attention_example("dense_int8", "dense", make_lengths, "int8", causal=True),
    attention_example("block_sparse", "block_sparse", make_blocks, block_size=64),
    attention_example("varlen", "varlen", make_packed, max_seqlen_q=29, max_seqlen_k=TOKENS),
    attention_example("paged", "paged", make_pages),
    attention_example("paged_packed", "paged", make_packed_pages, max_seqlen_q=29),
    # Each argument stands for both parts, since errors name the sequence and not its member.
    Example(
        "merge",
        "attention.merge",
        make_parts,
        lambda outs, lses, out=None: attention.merge([outs, outs], [lses, lses], out=out)[0],
        lambda outs, lses: reference.attention.merge([outs] * 2, [lses] * 2).out.view(Inexact),
        attends=True,
    ),
    Example(
        "adaptive",
        "adaptive.attention",
        make_lengths,
        adaptive.attention,
        lambda **arrays: reference.attention.dense(**arrays).out.view(Inexact),
        attends=True,
    ),
    Example(
        "adaptive_decode",
        "adaptive.decode",
        make_large_pages,
        decode_short_sequences,
        lambda q, k, v, **tables: reference.attention.paged(q, k, v, **tables).out.view(Inexact),
        attends=True,
    ),
]
