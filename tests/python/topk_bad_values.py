"""Bad offsets, blocks, pages and lengths for top-k block attention.

Queries of zeros and a constant v make every good row's result exact.
"""

from functools import partial

import numpy as np
from bad_value_case import Case
from example import integers
from helpers import random_bits
from topk_example_calls import CONFIG, PAGE_SIZE, WIDTH, make_cache

from skiptile import reference, topk

LIMITS = {"max_seqlen_q": 60, "max_seqlen_k": 170}
BLOCKS = 6  # in max_seqlen_k keys


def good_prefill(name):
    """Two sequences of 40 and 50 queries, and 130 and 150 keys: the arguments, and the result."""
    q, k = np.zeros((90, 4, 64), np.float16), integers((320, 2, 64), np.float16)
    starts = {"cu_seqlens_q": np.array([0, 40, 90]), "cu_seqlens_k": np.array([0, 130, 280])}
    arrays, blocks = {"q": q, "k": k, **starts}, reference.topk.select(q, k, CONFIG, **starts)
    if name != "select":
        arrays["v"] = np.full_like(k, 3)
    if name == "attend":
        arrays["blocks"] = blocks.astype(np.int64)
    out = blocks if name == "select" else np.full_like(q, 3)
    return arrays | {"out": random_bits(out.shape, out.dtype.name)}, out


def prefill_case(name, arrays, out, *mentions, **limits):
    def call(means=None, mean_offsets=None, **arguments):
        own = {} if means is None else {"compressed": (means, mean_offsets)}
        getattr(topk, name)(config=CONFIG, **arguments, **own, **LIMITS | limits)

    return Case(f"topk.{name}", call, arrays, {"out": out}, mentions)


def bad_second_sequence(name, changed, *mentions, **limits):
    arrays, out = good_prefill(name)
    if name == "select":
        out[:, 40:] = -1
    else:
        out[40:] = 0
    if "mean_offsets" in changed:
        arrays["means"] = integers((70, 2, 64), np.float16)
    arrays |= {key: np.array(values) for key, values in changed.items()}
    return prefill_case(name, arrays, out, *mentions, **limits)


def tangled_offsets(name, starts_q, starts_k):
    arrays, _ = good_prefill(name)
    arrays |= {"cu_seqlens_q": np.array(starts_q), "cu_seqlens_k": np.array(starts_k)}
    return prefill_case(name, arrays, None)


def bad_block(block):
    arrays, out = good_prefill("attend")
    arrays["blocks"][1, 47, 2], out[47, 2:] = block, 0
    return prefill_case("attend", arrays, out, "blocks", block)


def bad_key_offsets(starts):
    arrays = {"k": integers((320, 2, 64), np.float16), "cu_seqlens_k": np.array(starts)}
    call = partial(topk.compress_keys, config=CONFIG, max_seqlen_k=170)
    return Case("topk.compress_keys", call, arrays, {})


def good_cache():
    arrays = make_cache(3, np.float16)
    tables = {"starts": np.array([0, 20, 50]), "lengths": np.array([160, 150, 110])}
    return arrays | tables | {"page_table": arrays["page_table"].astype(np.int64)}


def bad_decode(argument, index, value):
    """The value belongs to batch entry 1."""
    arrays = good_cache()
    del arrays["starts"]
    arrays["q"][:], arrays["v"][:], arrays[argument][index] = 0, 3, value
    out = np.full_like(arrays["q"], 3)
    out[1], arrays["out"] = 0, random_bits(out.shape, "float16")

    def call(q, k, v, compressed, **others):
        topk.decode(q, topk.PagedCache(k, v, compressed), config=CONFIG, **others)

    return Case("topk.decode", call, arrays, {"out": out}, (argument, value))


def bad_listed_decode(argument, index, value):
    """The value belongs to batch entry 1, and a bad block to its first token's first kv head."""
    case = bad_decode("lengths", 1, 150)
    arrays = case.arrays | {"blocks": np.zeros((2, 6, 2), np.int64)}
    arrays[argument][index] = value
    out = np.full_like(arrays["q"], 3)
    out[(1, 0, slice(2)) if argument == "blocks" else 1] = 0
    return Case("topk.decode", case.call, arrays, {"out": out}, (argument, value))


def too_few_compressed_rows():
    """The sequences have 31 and 36 full windows."""
    arrays, out = good_prefill("attention")
    means = np.full((60, 2, 64), 3, np.float16)
    gates = np.broadcast_to(np.float16([0.25, 0.25, 0.5]), (90, 4, 3)).copy()
    arrays |= {"k_compressed": means, "v_compressed": means, "gates": gates}
    out[40:] = 0
    return prefill_case("nsa", arrays, out, "k_compressed", 60)


def bad_update(argument, index, value):
    """The value belongs to batch entry 1. A bad page spoils only the windows that touch it."""
    arrays = good_cache()
    del arrays["q"]
    k, table, lengths = arrays["k"].copy(), arrays["page_table"], arrays["lengths"].copy()
    if argument == "page_table":
        k[table[index]] = np.nan
    else:
        lengths[1] = 0
    cache = k, k, arrays["compressed"]
    updated = reference.topk.update_compressed(cache, table, arrays["starts"], lengths, CONFIG)
    skipped = {"compressed": np.where(np.isnan(updated), arrays["compressed"], updated)}
    arrays[argument][index] = value

    def call(k, v, compressed, **tables):
        topk.update_compressed_(topk.PagedCache(k, v, compressed), config=CONFIG, **tables)

    return Case("topk.update_compressed_", call, arrays, skipped, (argument, value))


SECOND_SEQUENCES = {
    "query_offsets_overrun": {"cu_seqlens_q": [0, 40, 91]},
    "query_offsets_past_32_bits": {"cu_seqlens_q": [0, 40, 2**32 + 90]},
    "key_offsets_overrun": {"cu_seqlens_k": [40, 170, 321]},
    "key_offsets_fall": {"cu_seqlens_k": [0, 130, 100]},
    "more_queries_than_keys": {"cu_seqlens_k": [0, 130, 179]},
    "keys_above_their_bound": {"cu_seqlens_k": [0, 130, 301]},
}
# The sequences have 31 and 36 full windows.
OWN_KEYS = {"too_few": [0, 31, 66], "overrun": [0, 35, 71], "fall": [0, 31, 5]}
PAGED = {
    "page_past_the_cache": ("page_table", (1, 4), 3 * WIDTH),
    "page_negative": ("page_table", (1, 4), -1),
    "page_past_32_bits": ("page_table", (1, 4), 2**32 + 1),
    "last_page_bad": ("page_table", (1, 9), -7),
    "length_negative": ("lengths", 1, -1),
    "length_above_the_capacity": ("lengths", 1, WIDTH * PAGE_SIZE + 1),
    "length_past_32_bits": ("lengths", 1, 2**32 + 150),
}


def _cases():
    for name in ("select", "attend", "attention"):
        for label, changed in SECOND_SEQUENCES.items():
            yield f"{name}_{label}", partial(bad_second_sequence, name, changed)
        tight = partial(bad_second_sequence, name, {}, "max_seqlen_q", max_seqlen_q=49)
        yield f"{name}_queries_above_their_bound", tight
        falling = [0, 50, 30, 90], [0, 130, 180, 320]
        yield f"{name}_query_offsets_fall", partial(tangled_offsets, name, *falling)
        yield f"{name}_offsets_negative", partial(tangled_offsets, name, [-2, 40], [-9, 130])
        overlapping = [0, 20, 40, 60, 70, 90], [0, 170, 0, 170, 0, 170]
        yield f"{name}_keys_overlap", partial(tangled_offsets, name, *overlapping)
    for name in ("select", "attention"):
        for label, starts in OWN_KEYS.items():
            changed = {"mean_offsets": starts}
            yield f"{name}_compressed_{label}", partial(bad_second_sequence, name, changed)
    for block in (-2, BLOCKS, 2**32):
        yield f"block_{block}", partial(bad_block, block)
    yield "compress_offsets_overrun", partial(bad_key_offsets, [0, 160, 321])
    yield "compress_offsets_overlap", partial(bad_key_offsets, [0, 170, 0, 170, 0, 170])
    yield "compress_keys_above_their_bound", partial(bad_key_offsets, [0, 100, 271])
    for label, change in PAGED.items():
        yield f"decode_{label}", partial(bad_decode, *change)
        yield f"listed_decode_{label}", partial(bad_listed_decode, *change)
        yield f"update_{label}", partial(bad_update, *change)
    yield "listed_decode_block", partial(bad_listed_decode, "blocks", (0, 2, 1), 48)
    yield "nsa_too_few_compressed_rows", too_few_compressed_rows
    yield "decode_fewer_keys_than_new_tokens", partial(bad_decode, "lengths", 1, 1)
    yield "update_start_negative", partial(bad_update, "starts", 1, -1)
    yield "update_start_past_the_length", partial(bad_update, "starts", 1, 151)


TOPK_CASES = {f"topk_{name}": make_case for name, make_case in _cases()}
