"""The example calls of top-k block attention. Means of eight small integers are exact."""

import numpy as np
from example import Example, Inexact, integers

from skiptile import reference, topk

CONFIG = topk.Config(kernel=8, stride=4, block=32, topk=3, init_blocks=1, local_blocks=1)
INDEXER = topk.Config(1, 1, block=8, topk=3, init_blocks=0, local_blocks=1, indexer="logit")
LIMITS = {"max_seqlen_q": 50, "max_seqlen_k": 170}
PAGE_SIZE, WIDTH = 16, 10


def make_sequence(size, dtype):
    k, v = integers((2, 50 * size, 2, 64), dtype, -2, 3)
    return {"q": integers((50 * size, 4, 64), dtype, -2, 3), "k": k, "v": v}


def make_packed(size, dtype):
    queries, keys = np.random.permutation(np.reshape([(50, 170), (0, 9)] * size, (-1, 2))).T
    starts = [np.cumsum([0, *lengths], dtype=np.int32) for lengths in (queries, keys)]
    k, v = integers((2, 179 * size, 2, 64), dtype, -2, 3)
    qkv = {"q": integers((50 * size, 4, 64), dtype, -2, 3), "k": k, "v": v}
    return {**qkv, "cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}


def make_lists(size, dtype):
    return {**make_packed(size, dtype), "blocks": integers((2, 50 * size, 4), np.int32, -1, 6)}


def make_cache(size, dtype):
    pages = WIDTH * size
    k, v = integers((2, pages, PAGE_SIZE, 2, 64), dtype, -2, 3)
    return {
        "q": integers((size, 2, 4, 64), dtype, -2, 3),
        "k": k,
        "v": v,
        "compressed": integers((pages, PAGE_SIZE // CONFIG.stride, 2, 64), dtype, -1, 2),
        "page_table": np.random.permutation(pages).astype(np.int32).reshape(size, WIDTH),
        "starts": integers(size, np.int32, 0, 100),
        "lengths": integers(size, np.int32, 100, PAGE_SIZE * WIDTH + 1),
    }


def make_indexer(size, dtype):
    q, k = (integers((50 * size, heads, 64), dtype, -2, 3) for heads in (2, 1))
    return {"q": q, "k": k}


def make_listed_cache(size, dtype):
    cache = without(make_cache, "compressed", "starts")(size, dtype)
    return {**cache, "blocks": integers((1, 2 * size, 4), np.int32, -1, 5)}


def expect_listed(q, k, v, page_table, lengths, blocks):
    out = np.zeros(q.shape)
    for entry, length in enumerate(lengths):
        own = (x[page_table[entry]].reshape(-1, 2, 64)[:length] for x in (k, v))
        lists = blocks[:, 2 * entry : 2 * entry + 2]
        out[entry] = reference.topk.attend(q[entry], *own, lists, CONFIG).out
    return out.view(Inexact)


def make_branches(size, dtype):
    windows = max((50 * size - CONFIG.kernel) // CONFIG.stride + 1, 0)
    k_compressed, v_compressed = integers((2, windows, 2, 64), dtype, -1, 2)
    gates = integers((50 * size, 4, 3), dtype, 0, 3) / 4
    own = {"k_compressed": k_compressed, "v_compressed": v_compressed, "gates": gates}
    return make_sequence(size, dtype) | own


def expect_nsa(gates, **arrays):
    branches = reference.nsa.branches(config=CONFIG, window=20, **arrays)
    return (branches * gates[..., None]).sum(axis=2).view(Inexact)


def without(make, *names):
    return lambda size, dtype: {key: x for key, x in make(size, dtype).items() if key not in names}


def prefill_example(name, function, make, **limits):
    def expect(**arrays):
        expected = getattr(reference.topk, function)(config=CONFIG, **arrays)
        return expected if function == "select" else expected.out.view(Inexact)

    def call(**arguments):
        return getattr(topk, function)(config=CONFIG, **arguments, **limits)

    return Example(name, f"topk.{function}", make, call, expect, attends=True)


TOPK_EXAMPLES = [
    Example(
        "compress_keys",
        "topk.compress_keys",
        without(make_packed, "q", "v", "cu_seqlens_q"),
        lambda **arguments: topk.compress_keys(config=CONFIG, max_seqlen_k=170, **arguments),
        lambda **arrays: reference.topk.compress_keys(config=CONFIG, **arrays),
        always_allocates=True,
    ),
    prefill_example("select", "select", without(make_sequence, "v")),
    prefill_example("attend", "attend", make_lists, **LIMITS),
    prefill_example("topk_attention", "attention", make_sequence),
    prefill_example("topk_attention_packed", "attention", make_packed, **LIMITS),
    Example(
        "update_compressed",
        "topk.update_compressed_",
        without(make_cache, "q", "v"),
        lambda k, compressed, **tables: topk.update_compressed_(
            topk.PagedCache(k, k, compressed), config=CONFIG, **tables
        ),
        lambda k, compressed, **tables: reference.topk.update_compressed(
            (k, k, compressed), config=CONFIG, **tables
        ),
        in_place=("compressed",),
    ),
    Example(
        "decode",
        "topk.decode",
        without(make_cache, "starts"),
        lambda q, k, v, compressed, **others: topk.decode(
            q, topk.PagedCache(k, v, compressed), config=CONFIG, **others
        ),
        lambda q, k, v, compressed, **tables: reference.topk.decode(
            q, (k, v, compressed), config=CONFIG, **tables
        ).out.view(Inexact),
        attends=True,
    ),
    Example(
        "decode_listed",
        "topk.decode",
        make_listed_cache,
        lambda q, k, v, **others: topk.decode(
            q, topk.PagedCache(k, v, None), config=CONFIG, **others
        ),
        expect_listed,
        attends=True,
    ),
    Example(
        "select_indexed",
        "topk.select_indexed",
        make_indexer,
        lambda **arguments: topk.select_indexed(config=INDEXER, **arguments),
        lambda q, k: reference.indexed.select(q, k, INDEXER, len(k)),
        attends=True,
    ),
    Example(
        "nsa",
        "topk.nsa",
        make_branches,
        lambda **arguments: topk.nsa(config=CONFIG, window=20, **arguments),
        expect_nsa,
        attends=True,
    ),
]
