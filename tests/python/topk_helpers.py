"""Packed batches and paged caches for top-k block attention, and checks of every step on them."""

import hypothesis
import numpy as np
import torch
from attention_helpers import (
    assert_attends,
    assert_lse,
    dtypes_on,
    inputs_in,
    logit_bound,
    with_magnitudes,
)
from helpers import (
    INDICES,
    Arena,
    assert_rounded_once,
    assert_same_bits,
    normal,
    numpy_dtype,
    offsets,
    to_numpy,
    to_torch,
)
from hypothesis import strategies as st

from skiptile import reference, topk

# From token 128 on, two of a query's four blocks are chosen by score.
SMALL = topk.Config(kernel=16, stride=8, block=32, topk=4, init_blocks=1, local_blocks=1)

# An example costs as much as a small test, and shrinking one would take minutes.
few_examples = hypothesis.settings(
    max_examples=hypothesis.settings.default.max_examples // 3, phases=[hypothesis.Phase.generate]
)


@st.composite
def configs(draw):
    block, stride = draw(st.sampled_from([32, 64, 128])), draw(st.sampled_from([16, 8, 32, 4, 1]))
    kernel = stride * draw(st.sampled_from([2, 1, 3, 4, 5]))
    init_blocks, local_blocks = draw(st.integers(0, 2)), draw(st.integers(0, 2))
    chosen = init_blocks + local_blocks + draw(st.integers(1, 3))
    pooling = draw(st.sampled_from(["max", "sum"]))
    return topk.Config(kernel, stride, block, chosen, init_blocks, local_blocks, pooling)


def head_options(device):
    return st.fixed_dictionaries(
        {
            "group": st.sampled_from([3, 1, 7, 8, 16]) | st.integers(1, 64),
            "kv_heads": st.integers(1, 2),
            "head_dim": st.sampled_from([64, 128]) | st.integers(1, 16).map(lambda n: 8 * n),
            "dtype": st.sampled_from(dtypes_on(device)),
            "index": st.sampled_from(INDICES),
            "scale": st.sampled_from([None, 0.2, -0.1]),
        }
    )


def score_bound(largest_logit, config, tensor):
    """A GPU rounds coarse keys, which moves a logit as far as fp32 would move a much larger one."""
    if config.coarse == 1 or not getattr(tensor, "is_cuda", False):
        return largest_logit
    return largest_logit * torch.finfo(tensor.dtype).eps * 2**17


def assert_selects(actual, scores, largest_logit):
    """Returns the close calls. Only those may differ from the reference, and only by rounding."""
    actual = to_numpy(actual)
    count = actual.shape[2]
    expected = reference.topk.choose(scores, count)
    close = reference.topk.close_calls(scores, count, largest_logit)
    np.testing.assert_array_equal(actual[~close], expected[~close], strict=True)
    for row, chosen in zip(scores[close], actual[close], strict=True):
        assert (np.diff(chosen, prepend=-1) > 0).all()
        worst = row[chosen].min()
        assert np.delete(row, chosen).max() <= worst + reference.topk.score_error(
            worst, largest_logit
        )
    return close


def assert_result(result, exact, largest_logit, close_calls=None):
    """`result` is (out [rows, heads, head_dim], lse [heads, rows]). Close calls are left out."""
    out, lse = map(to_numpy, result)
    assert (out.shape[:2], lse.shape) == (exact.out.shape[:2], exact.lse.shape)
    sure = np.ones(lse.shape, bool)
    if close_calls is not None:
        sure = ~close_calls.repeat(len(lse) // len(close_calls), axis=0)
    assert_attends(
        np.where(sure.T[..., None], out, out.dtype.type(0)),
        exact.out * sure.T[..., None],
        largest_logit,
    )
    assert_lse(lse[sure], exact.lse[sure], largest_logit)


class Batch:
    """Random sequences. Each has a length, or a pair of them: (queries, keys)."""

    def __init__(
        self,
        config,
        *lengths,
        group=4,
        kv_heads=2,
        head_dim=64,
        dtype="float16",
        index="int32",
        scale=None,
        packed=False,
        margin=0,
    ):
        """`margin` rows of NaN, which belong to no sequence, come first and last."""
        self.config, self.scale = config, scale
        queries, keys = np.array([np.broadcast_to(length, 2) for length in lengths]).T.tolist()
        self.q = normal((sum(queries) + 2 * margin, kv_heads * group, head_dim), dtype)
        self.k, self.v = normal((2, sum(keys) + 2 * margin, kv_heads, head_dim), dtype)
        for x in (self.q, self.k, self.v):
            x[:margin] = x[len(x) - margin :] = np.nan
        self.offsets, self.limits = {}, {}
        if packed or margin or len(lengths) > 1:
            for side, counts in (("q", queries), ("k", keys))[: 1 if queries == keys else 2]:
                self.offsets[f"cu_seqlens_{side}"] = offsets(counts, index) + margin
                self.limits[f"max_seqlen_{side}"] = max(counts)

    @property
    def key_offsets(self):
        return self.offsets.get("cu_seqlens_k", self.offsets.get("cu_seqlens_q"))

    def on(self, arena):
        """q, k, v and the keywords for a packed batch. The arrays become what the tensors hold."""
        tensors, held = inputs_in(arena, q=self.q, k=self.k, v=self.v, **self.offsets)
        self.q, self.k, self.v = (held[name] for name in "qkv")
        q, k, v = (tensors.pop(name) for name in "qkv")
        return q, k, v, tensors | self.limits

    def run(self, device):
        """The blocks, then out and lse of `attend` and of `attention`, each with its rows first."""
        q, k, v, packed = self.on(Arena(device))
        options = {"config": self.config, "scale": self.scale, **packed}
        blocks = topk.select(q, k, **options)
        out, lse = topk.attend(q, k, v, blocks, return_lse=True, **options)
        whole_out, whole_lse = topk.attention(q, k, v, return_lse=True, **options)
        return [to_numpy(x) for x in (blocks.transpose(0, 1), out, lse.T, whole_out, whole_lse.T)]

    def exact(self, blocks):
        qkv = self.q, self.k, with_magnitudes(self.v)
        return reference.topk.attend(*qkv, blocks, self.config, scale=self.scale, **self.offsets)

    def logit_bound(self, keys):
        return logit_bound(self.q[None], keys, self.scale)


def check_compress_keys(batch, k, packed):
    keys, starts = map(to_numpy, topk.compress_keys(k, batch.config, **packed))
    means, expected_starts = reference.topk.compress_keys(
        batch.k, batch.config, cu_seqlens_k=batch.key_offsets
    )
    assert keys.dtype == batch.k.dtype
    assert_rounded_once(keys, means, magnitude=4)
    assert_same_bits(starts, expected_starts)
    assert not keys[starts[-1] :].any()
    return keys, starts


def check_prefill(batch, arena, compressed=None):
    """Holds all four steps to the reference, and returns the blocks."""
    q, k, v, packed = batch.on(arena)
    config, options = batch.config, {"config": batch.config, "scale": batch.scale, **packed}
    given = {}
    if compressed is None:
        # A mean may round either way, so the reference goes on from the library's own.
        compressed = check_compress_keys(batch, k, packed)
    else:
        given["compressed"] = tuple(map(arena.input, ("compressed", "offsets"), compressed))
    scores = reference.topk.selection_scores(
        batch.q, batch.k, config, compressed=compressed, scale=batch.scale, **batch.offsets
    )
    blocks = arena.output("blocks", (k.shape[1], len(q), config.topk), "int32")
    topk.select(q, k, out=blocks, **given, **options)
    bound = score_bound(batch.logit_bound(compressed[0]), config, q)
    close_calls = assert_selects(blocks, scores, bound)

    exact, largest_logit = batch.exact(to_numpy(blocks)), batch.logit_bound(batch.k)
    first, second = (arena.output("out", batch.q.shape, batch.q.dtype.name) for _ in range(2))
    result = topk.attend(q, k, v, blocks, return_lse=True, out=first, **options)
    assert_result(result, exact, largest_logit)
    result = topk.attention(q, k, v, return_lse=True, out=second, **given, **options)
    assert_result(result, exact, largest_logit, close_calls)
    arena.assert_only_outputs_changed()
    return to_numpy(blocks)


def check_attend(batch, blocks, arena):
    q, k, v, packed = batch.on(arena)
    out = arena.output("out", batch.q.shape, batch.q.dtype.name)
    options = {"scale": batch.scale, "return_lse": True, "out": out, **packed}
    result = topk.attend(q, k, v, arena.input("blocks", blocks), batch.config, **options)
    assert_result(result, batch.exact(blocks), batch.logit_bound(batch.k))
    arena.assert_only_outputs_changed()
    return result


class Pages:
    """Random sequences in shuffled pages. Unused slots hold NaN, and unused entries nonsense."""

    def __init__(
        self,
        config,
        *lengths,
        new_tokens=1,
        page_size=16,
        spare_entries=2,
        group=4,
        kv_heads=2,
        head_dim=64,
        dtype="float16",
        index="int32",
        scale=None,
    ):
        self.config, self.page_size, self.scale = config, page_size, scale
        self.lengths = np.array(lengths, index)
        used = -(-self.lengths // page_size)
        shape = len(lengths), max(used.max() + spare_entries, 1)
        self.table = np.random.choice([-1, 2**31 - 1, -(2**31)], shape).astype(index)
        pages = used.sum() + 1
        self.table[np.arange(shape[1]) < used[:, None]] = np.random.permutation(pages)[1:]
        self.k, self.v, self.compressed = (
            np.full((pages, slots, kv_heads, head_dim), np.nan, numpy_dtype(dtype))
            for slots in (page_size, page_size, page_size // config.stride)
        )
        for entry, length in enumerate(lengths):
            slots = self.slots(entry, 0, length)
            self.k[slots], self.v[slots] = normal((2, length, kv_heads, head_dim), dtype)
        self.q = normal((len(lengths), new_tokens, kv_heads * group, head_dim), dtype)

    def slots(self, entry, start, end):
        page, slot = np.divmod(np.arange(start, end), self.page_size)
        return self.table[entry, page], slot

    def compressed_slots(self, entry):
        pages, slots = self.slots(entry, 0, self.lengths[entry])
        ends = slice(self.config.kernel - 1, None, self.config.stride)
        return pages[ends], slots[ends] // self.config.stride

    def cache_on(self, device):
        return topk.PagedCache(*(to_torch(x, device) for x in (self.k, self.v, self.compressed)))

    def expected_compressed(self, starts):
        cache = self.k, self.v, self.compressed
        return reference.topk.update_compressed(
            cache, self.table, starts, self.lengths, self.config
        )

    def assert_decodes(self, result, compressed):
        """`compressed` is the part of the cache that the library filled."""
        out, lse = map(to_numpy, result)
        compressed, options = to_numpy(compressed), {"config": self.config, "scale": self.scale}
        cache = self.k, with_magnitudes(self.v), compressed
        exact = reference.topk.decode(self.q, cache, self.table, self.lengths, **options)
        assert (out.shape, lse.shape) == (self.q.shape, exact.lse.shape)
        for entry, length in enumerate(self.lengths):
            q, k = self.q[entry], self.k[self.slots(entry, 0, length)]
            close_calls = None
            if length:
                means = compressed[self.compressed_slots(entry)]
                scores = reference.topk.selection_scores(q, k, compressed=(means, [0]), **options)
                bound = score_bound(logit_bound(q[None], means, self.scale), self.config, result[0])
                close_calls = reference.topk.close_calls(scores, self.config.topk, bound)
            own = reference.attention.Result(exact.out[entry], exact.lse[entry])
            largest_logit = logit_bound(q[None], k, self.scale)
            assert_result((out[entry], lse[entry]), own, largest_logit, close_calls)


def check_paged(pages, arena):
    """Holds `update_compressed_` from the start, and then `decode`, to the reference."""
    starts = np.zeros_like(pages.lengths)
    arrays = {name: getattr(pages, name) for name in ("q", "k", "v", "table", "lengths")}
    q, k, v, table, lengths = map(arena.input, arrays, arrays.values())
    cache = topk.PagedCache(k, v, arena.in_place("compressed", pages.compressed))
    topk.update_compressed_(cache, table, arena.input("starts", starts), lengths, pages.config)
    assert_rounded_once(cache.compressed, pages.expected_compressed(starts), magnitude=4)

    out = arena.output("out", pages.q.shape, pages.q.dtype.name)
    options = {"scale": pages.scale, "return_lse": True, "out": out}
    result = topk.decode(q, cache, table, lengths, pages.config, **options)
    pages.assert_decodes(result, cache.compressed)
    arena.assert_only_outputs_changed()
    return result
