"""The three branches of NSA, for prompts, packed batches and pages."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_helpers import assert_attends, logit_bound, with_magnitudes
from helpers import CPU_BACK_ENDS, FLOATS, Arena, normal, offsets, on, raises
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


def assert_matches(out, config, gates, **arguments):
    values = {name: with_magnitudes(x) for name, x in arguments.items() if name[0] == "v"}
    branches = reference.nsa.branches(config=config, **arguments | values)
    bound = logit_bound(arguments["q"], arguments["k"], arguments.get("scale"))
    assert_attends(out, (branches * gates[..., None]).sum(axis=2), bound)


@on(*CPU_BACK_ENDS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("config", [PAPER, FLA])
def test_a_prompt_matches_the_reference(device, config, dtype):
    arrays, arena = sequence(config, 230, 230, dtype=dtype), Arena(device, gates="transposed")
    tensors = {name: arena.input(name, x) for name, x in arrays.items()}
    out = arena.output("out", arrays["q"].shape, dtype)
    topk.nsa(**tensors, config=config, window=45, out=out)
    assert_matches(out, config, window=45, **arrays)
    arena.assert_only_outputs_changed()


@pytest.mark.parametrize("window", [0, 1, 512])
def test_the_window_is_on_k_and_v_unless_it_has_its_own(window):
    arrays = sequence(PAPER, 20, 600, group=16, head_dim=256)
    del arrays["k_window"], arrays["v_window"]
    options = {"scale": -0.1} | ({} if window == 512 else {"window": window})
    out = topk.nsa(**arrays, config=PAPER, **options)
    assert_matches(out, PAPER, window=window, scale=-0.1, **arrays)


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
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    packed = {"cu_seqlens_q": offsets(queries), "max_seqlen_q": 40}
    packed |= {"cu_seqlens_k": offsets(keys), "max_seqlen_k": 271}
    expected = np.concatenate([topk.nsa(**part, config=PAPER, window=9) for part in parts])
    np.testing.assert_array_equal(topk.nsa(**arrays, config=PAPER, window=9, **packed), expected)

    for rows in (34, 39):  # too few; and more than compress_keys makes
        wrong = dict.fromkeys(("k_compressed", "v_compressed"), arrays["k"][:rows])
        with raises(ValueError, "topk.nsa", "k_compressed", rows):
            topk.nsa(**arrays | wrong, config=PAPER, **packed)


def test_decode_on_pages_gives_what_prefill_does():
    pages = Pages(PAPER, 271, 0, 12, new_tokens=4)
    k_compressed, v_compressed = normal((2, *pages.compressed.shape), "float16")
    gates = np.random.rand(3, 4, 8, 3).astype(np.float16)
    gates[1] = np.nan
    tensors = pages.q, pages.k, pages.v, k_compressed, v_compressed, gates
    tables = {"page_table": pages.table, "lengths": pages.lengths}
    out = topk.nsa(*tensors, PAPER, window=40, k_window=pages.v, v_window=pages.k, **tables)
    assert not out[1].any()
    for entry, length in ((0, 271), (2, 12)):
        k, v = (x[pages.slots(entry, 0, length)] for x in (pages.k, pages.v))
        own = (x[pages.compressed_slots(entry)] for x in (k_compressed, v_compressed))
        tensors = pages.q[entry], k, v, *own, gates[entry]
        expected = topk.nsa(*tensors, PAPER, window=40, k_window=v, v_window=k)
        np.testing.assert_array_equal(out[entry], expected)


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


@on("cuda")
def test_a_gpu_is_refused(device):
    arrays = sequence(PAPER, 40, 40, dtype="float16")
    with raises(ValueError, "topk.nsa", "GPU"):
        topk.nsa(
            **{name: torch.tensor(x, device=device) for name, x in arrays.items()}, config=PAPER
        )
