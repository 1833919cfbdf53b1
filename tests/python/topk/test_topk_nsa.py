"""The three branches of NSA, for prompts, packed batches and pages."""

from dataclasses import replace

import numpy as np
import pytest
from attention_helpers import (
    assert_attends,
    dtypes_on,
    logit_bound,
    memchecked_on_every_kernel,
    on_both_gpu_kernels,
    on_one_cpu_and_both_gpu_kernels,
    with_magnitudes,
)
from helpers import Arena, assert_same_bits, normal, offsets, raises, to_numpy, to_torch
from topk_helpers import SMALL, Pages

from skiptile import reference, topk

PAPER = replace(SMALL, pooling="sum")
# fla-core pools whole blocks, and forces the first and the last two.
FLA = topk.Config(32, 32, 32, topk=5, init_blocks=1, local_blocks=2)


def sequence(config, queries, keys, group=3, head_dim=64, dtype="float32"):
    windows = max((keys - config.kernel) // config.stride + 1, 0)
    rows = {"k_compressed": windows, "v_compressed": windows}
    rows |= dict.fromkeys(("k", "v", "k_window", "v_window"), keys)
    arrays = {name: normal((count, 2, head_dim), dtype) for name, count in rows.items()}
    gates = np.random.rand(queries, 2 * group, 3).astype(np.float32)
    return arrays | {"q": normal((queries, 2 * group, head_dim), dtype), "gates": gates}


def nsa_on(device, config, **arguments):
    moved = {
        name: to_torch(x, device) if isinstance(x, np.ndarray) else x
        for name, x in arguments.items()
    }
    return topk.nsa(config=config, **moved)


def assert_matches(out, config, gates, **arguments):
    values = {name: with_magnitudes(x) for name, x in arguments.items() if name[0] == "v"}
    branches = reference.nsa.branches(config=config, **arguments | values)
    bound = logit_bound(arguments["q"], arguments["k"], arguments.get("scale"))
    exact, magnitude = np.split((branches * gates[..., None]).sum(axis=2), 2, axis=-1)
    roundings = 3 if out.is_cuda else 1  # a GPU's sum passes through `out` after each branch
    assert_attends(out, np.concatenate([exact, roundings * magnitude], axis=-1), bound)


def join(parts, queries, keys):
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    arrays |= {"cu_seqlens_q": offsets(queries), "max_seqlen_q": max(queries)}
    return arrays | {"cu_seqlens_k": offsets(keys), "max_seqlen_k": max(keys)}


@memchecked_on_every_kernel
@pytest.mark.parametrize("config", [PAPER, FLA])
def test_a_prompt_matches_the_reference(device, config):
    for dtype in dtypes_on(device):
        arrays, arena = sequence(config, 230, 230, dtype=dtype), Arena(device, gates="transposed")
        tensors = {name: arena.input(name, x) for name, x in arrays.items()}
        out = arena.output("out", arrays["q"].shape, dtype)
        topk.nsa(**tensors, config=config, window=45, out=out)
        assert_matches(out, config, window=45, **arrays)
        arena.assert_only_outputs_changed()


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("window", [0, 1, 512])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_the_window_is_on_k_and_v_unless_it_has_its_own(device, window, head_dim):
    arrays = sequence(PAPER, 20, 600, group=16, head_dim=head_dim, dtype="float16")
    del arrays["k_window"], arrays["v_window"]
    options = {"scale": -0.1} | ({} if window == 512 else {"window": window})
    assert_matches(
        nsa_on(device, PAPER, **arrays, **options), PAPER, window=window, scale=-0.1, **arrays
    )


@pytest.mark.memcheck
@on_both_gpu_kernels
@pytest.mark.parametrize(("group", "head_dim"), [(16, 128), (12, 64), (20, 40)])
def test_enough_queries_for_the_engine(device, group, head_dim):
    queries, keys = [450, 0, 7, 250], [450, 0, 7, 1300]
    parts = [
        sequence(PAPER, *lengths, group, head_dim, "float16")
        for lengths in zip(queries, keys, strict=True)
    ]
    out = nsa_on(device, PAPER, window=70, **join(parts, queries, keys))
    for own, part in zip(out.split(queries), parts, strict=True):
        assert_matches(own, PAPER, window=70, **part)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize(
    ("name", "row", "reached"), [("v_compressed", 60, 495), ("v_window", 400, 400)]
)
def test_nan_reaches_only_the_tokens_that_see_it(device, name, row, reached):
    arrays = sequence(PAPER, 520, 520, group=16, dtype="float16")
    clean = nsa_on(device, PAPER, window=30, **arrays)
    arrays[name][row] = np.nan
    out = nsa_on(device, PAPER, window=30, **arrays)
    spoiled = out.isnan().any(dim=2).any(dim=1)
    assert spoiled.nonzero().ravel().tolist() == list(range(reached, min(reached + 30, 520)))
    assert (out - clean)[~spoiled].abs().max() < 0.01


def test_the_gates_are_in_the_order_of_the_paper():
    arrays = sequence(PAPER, 200, 200)
    compressed, selected, recent = (
        topk.nsa(**arrays | {"gates": np.broadcast_to(gate, (200, 6, 3))}, config=PAPER, window=1)
        for gate in np.eye(3, dtype=np.float32)
    )
    assert not compressed[:15].any()
    np.testing.assert_array_equal(compressed[15], arrays["v_compressed"][0].repeat(3, axis=0))
    own = arrays["k_compressed"], offsets([24])
    blocks = topk.select(arrays["q"], arrays["k"], PAPER, compressed=own)
    np.testing.assert_array_equal(selected, topk.attend(*map(arrays.get, "qkv"), blocks, PAPER))
    np.testing.assert_array_equal(recent, arrays["v_window"].repeat(3, axis=1))


def test_a_packed_batch_gives_what_each_sequence_does():
    queries, keys = [33, 0, 1, 40], [33, 0, 15, 271]
    parts = [sequence(PAPER, *lengths) for lengths in zip(queries, keys, strict=True)]
    arrays = join(parts, queries, keys)
    expected = np.concatenate([topk.nsa(**part, config=PAPER, window=9) for part in parts])
    assert_same_bits(to_numpy(topk.nsa(**arrays, config=PAPER, window=9)), expected)

    for rows in (34, 39):  # too few; and more than compress_keys makes
        wrong = dict.fromkeys(("k_compressed", "v_compressed"), arrays["k"][:rows])
        with raises(ValueError, "topk.nsa", "k_compressed", rows):
            topk.nsa(**arrays | wrong, config=PAPER)


@memchecked_on_every_kernel
@pytest.mark.parametrize(("new_tokens", "head_dim"), [(1, 128), (4, 64), (4, 256)])
def test_decode_on_pages(device, new_tokens, head_dim):
    pages = Pages(PAPER, 1271, 0, 12, new_tokens=new_tokens, head_dim=head_dim)
    k_compressed, v_compressed = normal((2, *pages.compressed.shape), "float16")
    by_window = {"k_compressed": k_compressed, "v_compressed": v_compressed}
    by_token = {"k": pages.k, "v": pages.v, "k_window": pages.v, "v_window": pages.k}
    gates = np.random.rand(3, new_tokens, 8, 3).astype(np.float16)
    gates[1] = np.nan
    others = {"page_table": pages.table, "lengths": pages.lengths, "q": pages.q, "gates": gates}
    out = nsa_on(device, PAPER, window=40, **by_token, **by_window, **others)
    assert not out[1].any()
    for entry, length in ((0, 1271), (2, 12)):
        own = {name: x[pages.slots(entry, 0, length)] for name, x in by_token.items()}
        own |= {name: x[pages.compressed_slots(entry)] for name, x in by_window.items()}
        assert_matches(out[entry], PAPER, gates[entry], q=pages.q[entry], window=40, **own)


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"window": -1}, "window"),
        ({"gates": np.zeros((40, 6, 2), np.float32)}, "gates"),
        ({"k_window": np.zeros((39, 2, 64), np.float32)}, "k_window"),
        ({"config": topk.Config.qwen4()}, "k_compressed"),
        ({"page_table": np.zeros((1, 1), int)}, "lengths"),
    ],
)
def test_refused_before_any_write(changes, mention):
    out = np.full((40, 6, 64), 7, np.float32)
    with raises(ValueError, "topk.nsa", mention):
        topk.nsa(**sequence(PAPER, 40, 40) | {"config": PAPER, "out": out} | changes)
    assert (out == 7).all()
