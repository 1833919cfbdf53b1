"""A call of an attention operation in a few words, its random arrays, and the check of its result.

The arrays hold NaN in every key and value, and garbage in every page number, that may hold them.
"""

from dataclasses import dataclass, fields

import attention_oracle
import numpy as np
import pytest
import torch
from attention_helpers import assert_attends, assert_lse, inputs_in, logit_bound, with_magnitudes
from helpers import normal, numpy_dtype, offsets, to_numpy, to_torch

from skiptile import attention, reference

PADDED_FORMS = ["dense", "block_sparse"]
PACKED_FORMS = ["varlen", "packed_paged"]
PAGED_FORMS = ["paged", "packed_paged"]
FORMS = [*PADDED_FORMS, "varlen", *PAGED_FORMS]
PADDINGS = ["left", "right", "holes"]


@dataclass(frozen=True, repr=False)
class Problem:
    form: str
    queries: int | tuple  # of each sequence. Forms that are not packed give all the most.
    keys: tuple
    limits: tuple | None = None  # the queries and keys that each sequence has room for
    kv_heads: int = 1
    group: int = 2
    head_dim: int = 64
    v_dim: int | None = None
    dtype: str = "float16"
    indices: str = "int32"
    causal: bool | None = None  # None leaves the operation's default
    window: tuple | None = None
    softcap: float | None = None
    sinks: str | None = None  # their dtype
    scale: float | None = None
    mask: str | None = None  # one of PADDINGS, or a shape such as "b1qk" or "qk"
    mask_dtype: str = "bool"  # or "float32", or "q" for q's
    blocks: str = "bh"  # the block mask's first two dimensions
    block_size: int = 128
    page_size: int = 16

    def __repr__(self):
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return f"Problem({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def operation(self):
        return self.form.removeprefix("packed_")

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def room(self):
        return self.limits or (int(np.max(self.queries)), max(self.keys))

    @property
    def query_counts(self):
        counts = self.queries if self.form in PACKED_FORMS else self.room[0]
        return np.broadcast_to(counts, len(self.keys))

    @property
    def options(self):
        """The arguments that are not arrays."""
        options = {
            "causal": self.causal,
            "window": self.window,
            "softcap": self.softcap,
            "scale": self.scale,
            "block_size": self.block_size if self.form == "block_sparse" else None,
            "max_seqlen_q": self.room[0] if self.form in PACKED_FORMS else None,
            "max_seqlen_k": self.room[1] if self.form == "varlen" else None,
        }
        return {name: value for name, value in options.items() if value is not None}

    def arrays(self):
        make_keys = {"varlen": _packed_keys, "paged": _paged_keys}.get(self.operation, _padded_keys)
        arrays = {**_queries(self), **make_keys(self)}
        if self.sinks:
            arrays["sinks"] = (2 + 3 * normal(self.heads, "float64")).astype(
                numpy_dtype(self.sinks)
            )
        return arrays

    def call(self, arguments, **others):
        return getattr(attention, self.operation)(**arguments, **{**self.options, **others})

    def exact(self, arrays):
        """The reference's result, with the magnitudes that `assert_attends` takes."""
        _, v = _key_names(arrays)
        arguments = {**arrays, v: with_magnitudes(arrays[v]), **self.options}
        return getattr(reference.attention, self.operation)(**arguments)

    def exact_on_device(self, tensors):
        _, v = _key_names(tensors)
        arguments = {**tensors, v: torch.cat([tensors[v], tensors[v].abs()], -1), **self.options}
        results = getattr(attention_oracle, self.operation)(**arguments)
        return reference.attention.Result(*(result.cpu().numpy() for result in results))

    def assert_solved(self, arrays, out, lse, exact):
        """`lse` may be None. A failure starts with the problem, ready to paste."""
        largest = self._largest_logit(arrays)
        part = "out"
        try:
            assert_attends(out, exact.out, largest)
            if lse is not None:
                part = "lse"
                assert_lse(lse, exact.lse, largest)
        except (AssertionError, pytest.fail.Exception) as error:
            message = f"{self}: {part}: {' '.join(str(error).split())}"
            raise pytest.fail.Exception(message, pytrace=False) from None

    def _largest_logit(self, arrays):
        largest = logit_bound(arrays["q"], arrays[_key_names(arrays)[0]], self.scale)
        largest += self.softcap or 0  # the cap multiplies the rounding error of its tanh
        for name in arrays.keys() & {"mask", "sinks"}:
            added = np.abs(arrays[name].astype(np.float64))
            largest += added.max(initial=0, where=added < 1e4)  # anything larger only hides
        return largest


def _key_names(arguments):
    return ("k", "v") if "k" in arguments else ("k_pages", "v_pages")


def _queries(problem):
    batch, tail = len(problem.keys), (problem.heads, problem.head_dim)
    if problem.form not in PACKED_FORMS:
        return {"q": normal((batch, problem.room[0], *tail), problem.dtype)}
    starts = offsets(problem.query_counts, problem.indices)
    q = normal((batch * problem.room[0] if problem.limits else starts[-1], *tail), problem.dtype)
    q[starts[-1] :] = np.nan
    return {"q": q, "cu_seqlens_q": starts}


def _seen_ranges(problem):
    """For each sequence, the keys that its length and window leave to any of its rows."""
    left = problem.window[0] if problem.window else None
    for queries, keys in zip(problem.query_counts.tolist(), problem.keys, strict=True):
        first = 0 if left in (None, -1) else max(keys - queries - left, 0)
        yield np.arange(first if queries else keys, keys)


def _nan_but_for(problem, shape, seen):
    """k and v for tokens laid out in `shape`, with numbers at the flat positions `seen` only."""
    for size in (problem.head_dim, problem.v_dim or problem.head_dim):
        x = np.full((np.prod(shape), problem.kv_heads, size), np.nan, numpy_dtype(problem.dtype))
        x[seen] = normal((len(seen), problem.kv_heads, size), problem.dtype)
        yield x.reshape(*shape, problem.kv_heads, size)


def _padded_keys(problem):
    batch, (queries, keys) = len(problem.keys), problem.room
    arrays, seen = {}, np.zeros((batch, keys), bool)
    for entry, own in enumerate(_seen_ranges(problem)):
        seen[entry, own] = True
    if problem.limits or min(problem.keys) < keys:
        arrays["key_lengths"] = np.array(problem.keys, problem.indices)
    sizes = {"b": batch, "h": problem.heads, "q": queries, "k": keys, "1": 1}
    if problem.form == "block_sparse":
        counts = [-(-size // problem.block_size) for size in (queries, keys)]
        shape = *(sizes[letter] for letter in problem.blocks), *counts
        arrays["block_mask"] = np.random.random(shape) < 0.6
    if problem.mask in PADDINGS:
        shown = np.stack([_padding(problem.mask, keys) for _ in range(batch)])[:, None, None]
    elif problem.mask is not None:
        shown = np.asarray(np.random.random([sizes[letter] for letter in problem.mask]) < 0.7)
    if problem.mask is not None:
        arrays["mask"] = _in_mask_dtype(problem, shown)
    if problem.mask in (*PADDINGS, "b11k", "111k"):
        seen &= shown[:, 0, 0]
    arrays["k"], arrays["v"] = _nan_but_for(problem, (batch, keys), np.flatnonzero(seen))
    return arrays


def _padding(kind, keys):
    """Holes are single keys, and one run that may be longer than a tile."""
    start, end = np.sort(np.random.randint(0, keys + 1, 2))
    at = np.arange(keys)
    if kind == "holes":
        return ((at < start) | (at >= end)) & (np.random.random(keys) < 0.9)
    return at >= start if kind == "left" else at < end


def _in_mask_dtype(problem, shown):
    if problem.mask_dtype == "bool":
        return shown
    dtype = numpy_dtype(problem.dtype if problem.mask_dtype == "q" else problem.mask_dtype)
    return np.where(shown, 2 * np.random.standard_normal(shown.shape), -np.inf).astype(dtype)


def _packed_keys(problem):
    starts = offsets(problem.keys, problem.indices)
    seen = np.concatenate([starts[at] + own for at, own in enumerate(_seen_ranges(problem))])
    total = len(problem.keys) * problem.room[1] if problem.limits else starts[-1]
    k, v = _nan_but_for(problem, (total,), seen)
    return {"k": k, "v": v, "cu_seqlens_k": starts}


def _paged_keys(problem):
    """Pages are shuffled. Page 0, which a stray read is most likely to hit, is never listed."""
    batch, size = len(problem.keys), problem.page_size
    width = -(-problem.room[1] // size)
    pages = 1 + batch * width
    numbers = 1 + np.random.permutation(pages - 1).reshape(batch, width)
    limits = np.iinfo(problem.indices)
    table = np.random.choice([-1, 0, pages, limits.min, limits.max], (batch, width))
    seen = []
    for entry, own in enumerate(_seen_ranges(problem)):
        table[entry, own // size] = numbers[entry, own // size]
        seen.append(numbers[entry, own // size] * size + own % size)
    k, v = _nan_but_for(problem, (pages, size), np.concatenate(seen))
    return {
        "k_pages": k,
        "v_pages": v,
        "page_table": table.astype(problem.indices),
        "lengths": np.array(problem.keys, problem.indices),
    }


def on_device(arrays, device):
    return {name: to_torch(array, device) for name, array in arrays.items()}


def out_shape(arrays):
    return *arrays["q"].shape[:-1], arrays[_key_names(arrays)[1]].shape[-1]


def check_in_arena(problem, arena, *, return_lse=True):
    """Against the NumPy reference, with each tensor laid out as the arena says."""
    tensors, arrays = inputs_in(arena, **problem.arrays())
    out = arena.output("out", out_shape(arrays), problem.dtype)
    result = problem.call(tensors, return_lse=return_lse, out=out)
    problem.assert_solved(arrays, out, result[1] if return_lse else None, problem.exact(arrays))
    arena.assert_only_outputs_changed()


def check(problem, device, arrays=None):
    """Against PyTorch on the same device. `out` starts as NaN, so that a skipped row shows."""
    arrays = arrays or problem.arrays()
    tensors = on_device(arrays, device)
    out = tensors["q"].new_full(out_shape(arrays), torch.nan)
    _, lse = problem.call(tensors, return_lse=True, out=out)
    problem.assert_solved(arrays, out, lse, problem.exact_on_device(tensors))
    return to_numpy(out), to_numpy(lse)


def random_problem(form, dtypes):
    """Every option is drawn on its own, and about a third of them are on at a time."""

    def pick(*choices):
        return choices[np.random.randint(len(choices))]

    def sometimes(*choices):
        return pick(*choices) if np.random.random() < 0.4 else None

    def count(most):
        edges = 0, 1, 2, 63, 64, 65, 80, 81, 96, 127, 128, 129, 191, 192, 193, 257
        return pick(
            pick(*(n for n in edges if n <= most)), *np.random.randint(1, most + 1, 2).tolist()
        )

    def head_size():
        return pick(64, 72, 80, 96, 128, 192, 256, *(8 * np.random.randint(1, 33, 3)).tolist())

    batch, group = pick(1, 2, 3), pick(1, 1, 2, 3, 4, 7, 16, 67)
    most_queries, most_keys = pick(max(400 // group, 1), max(64 // group, 1)), pick(90, 400, 400)
    if group < 16 and most_queries <= 64 and np.random.random() < 0.3:
        most_keys = 2000
    queries = tuple(count(most_queries) for _ in range(batch))
    keys = pick(tuple(count(most_keys) for _ in range(batch)), (count(most_keys),) * batch)
    sides = None, -1, 0, 1, 30, 64, 127, 200, 2**40
    own = {"page_size": pick(1, 3, 8, 16, 48, 256)} if form in PAGED_FORMS else {}
    if form == "block_sparse":
        own = {"block_size": pick(64, 128), "blocks": pick("bh", "b1", "1h", "11")}
    if form == "dense" and np.random.random() < 0.7:
        shape = "".join(pick(letter, letter, "1") for letter in "bhqk")[pick(0, 0, 1, 2, 3) :]
        own = {"mask": pick(pick(*PADDINGS), shape), "mask_dtype": pick("bool", "float32", "q")}
    return Problem(
        form,
        queries,
        keys,
        limits=sometimes((max(queries) + pick(0, 3), max(keys) + pick(0, 1, 140))),
        kv_heads=1 if group > 7 else pick(1, 2),
        group=group,
        head_dim=head_size(),
        v_dim=sometimes(128, head_size()),
        dtype=pick(*dtypes),
        indices=pick("int32", "int64"),
        causal=pick(None, False, True),
        window=sometimes((pick(*sides), pick(*sides)), (pick(*sides[2:]), 0)),
        softcap=sometimes(0.5, 3.0, 30.0),
        sinks=sometimes("float32", "bfloat16", "float16"),
        scale=sometimes(0.03, 0.3, -0.1),
        **own,
    )
