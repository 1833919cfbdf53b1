"""Each path through the engine, with each way to fill in its work. The same problems on every run.

A test's name gives the path, the head sizes and the variant. A failure prints the whole problem.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_helpers import (
    HALVES,
    memchecked_on_every_kernel,
    on_both_gpu_kernels,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
)
from attention_problems import Problem, check, check_in_arena, on_device
from helpers import assert_same_bits, on, tight_arena

# The head sizes of q and k, and of v.
TUNED = [(64, 64), (72, 72), (80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
UNTUNED = [(40, 136)]

VARIANTS = {
    "plain": {"form": "dense"},
    "causal": {"form": "dense", "causal": True},
    "window_sinks": {"form": "dense", "window": (150, 20), "sinks": "float32"},
    "softcap": {"form": "dense", "softcap": 3.0, "scale": -0.1},
    "padding": {"form": "dense", "mask": "holes", "causal": True},
    "bool_mask": {"form": "dense", "mask": "b1qk"},
    "float_mask": {"form": "dense", "mask": "1hqk", "mask_dtype": "q"},
    "blocks_64": {"form": "block_sparse", "block_size": 64, "causal": True},
    "blocks_128": {"form": "block_sparse", "blocks": "b1"},
    "varlen": {"form": "varlen", "causal": True, "indices": "int64"},
    "pages_16": {"form": "paged", "page_size": 16},
    "pages_3": {"form": "packed_paged", "page_size": 3},
    "pages_8": {"form": "paged", "page_size": 8, "causal": False, "window": (1500, 3)},
    "pages_48": {"form": "packed_paged", "page_size": 48, "sinks": "bfloat16"},
    "pages_256": {"form": "packed_paged", "page_size": 256, "window": (200, 0)},
}
MAIN_VARIANTS = ["plain", "causal", "padding", "blocks_128", "varlen", "pages_16"]


def each_size(*sizes):
    return pytest.mark.parametrize("size", sizes, ids=lambda size: "d{}_{}".format(*size))


each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_main_variant = pytest.mark.parametrize("variant", MAIN_VARIANTS)


def problem_of(variant, size, queries, keys, **others):
    """The plain variant has no lengths either: every sequence gets the most keys."""
    keys = (max(keys),) * len(keys) if variant == "plain" else tuple(keys)
    sizes = {"head_dim": size[0], "v_dim": size[1]}
    return Problem(queries=tuple(queries), keys=keys, **sizes, **VARIANTS[variant], **others)


# A kv head's (token, head) rows fit one tile of 64, or take several larger ones.
ROWS = {
    "few_rows": {"queries": (13, 5), "group": 4, "kv_heads": 2},
    "many_rows": {"queries": (131, 40), "group": 3},
}
each_tile_height = pytest.mark.parametrize("rows", ROWS)


@on_one_cpu_and_both_gpu_kernels
@each_variant
@each_tile_height
@pytest.mark.parametrize("dtype", HALVES)
@each_size(*TUNED, *UNTUNED)
def test_each_kernel(device, size, dtype, rows, variant):
    check(problem_of(variant, size, keys=(413, 101), dtype=dtype, **ROWS[rows]), device)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("variant", ["causal", "varlen", "pages_16"])
@pytest.mark.parametrize("heights", [(1, 63, 64), (65, 127, 128, 129, 191, 192, 193)], ids=max)
@each_size(*TUNED)
def test_sequences_that_end_at_and_beside_a_tile_edge(device, size, heights, variant):
    keys = [edge + step for edge in (64, 80, 96, 128, 160, 192) for step in (-1, 0, 1)]
    queries = np.resize(heights, len(keys)).tolist()
    check(problem_of(variant, size, queries, keys, group=1), device)


# Too few tiles of rows to fill a GPU. Some splits of the shorter sequences get no keys.
SPLITS = {
    "decode": {"queries": (1, 1, 1, 1), "keys": (2500, 0, 1030, 3), "group": 8},
    "chunk": {"queries": (70, 9), "keys": (2100, 300), "group": 3},
}
each_split = pytest.mark.parametrize("split", SPLITS)


@on_one_cpu_and_both_gpu_kernels
@each_variant
@each_split
@pytest.mark.parametrize("dtype", HALVES)
def test_split_keys(device, dtype, split, variant):
    size = (64, 64) if dtype == "float16" else (128, 128)
    check(problem_of(variant, size, dtype=dtype, **SPLITS[split]), device)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("variant", ["causal", "pages_48"])
@each_split
@each_size(*TUNED[1:], *UNTUNED)
def test_split_keys_at_each_head_size(device, size, split, variant):
    check(problem_of(variant, size, **SPLITS[split]), device)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("variant", ["plain", "pages_16"])
def test_one_token_over_very_many_splits(device, variant):
    check(problem_of(variant, (64, 64), [1], [33_000], group=4), device)


@on_every_kernel
def test_splits_are_summed_in_a_fixed_order(device):
    problem = problem_of("pages_16", (64, 64), [2], [6000], group=4)
    tensors, threads = on_device(problem.arrays(), device), torch.get_num_threads()
    first = problem.call(tensors, return_lse=True)
    try:
        for count in (1, 2, 3, 5):
            torch.set_num_threads(count)
            for result, wanted in zip(problem.call(tensors, return_lse=True), first, strict=True):
                assert_same_bits(result, wanted)
    finally:
        torch.set_num_threads(threads)


@on("cuda")
@each_main_variant
@pytest.mark.parametrize(
    ("head_dim", "tile_rows"), [(64, 64), (64, 192), (128, 128), (128, 192), (256, 128)]
)
def test_a_last_wave_that_is_nearly_empty(device, head_dim, tile_rows, variant):
    """140 tiles of rows on an H100's 132 multiprocessors, if the tiles have that many rows."""
    keys, size = (2048, 1900, 2048, 2048, 1300), (head_dim, head_dim)
    if tile_rows == 64:
        problem = problem_of(variant, size, [3] * 5, keys, kv_heads=28, group=2)
    else:
        problem = problem_of(variant, size, [28 * tile_rows // 16 - 1] * 5, keys, group=16)
    check(problem if variant == "plain" else replace(problem, sinks="float32"), device)


@on("cuda-sm80")
@pytest.mark.parametrize("variant", ["plain", "padding", "pages_16"])
def test_a_last_wave_of_the_mma_sync_kernel(device, variant):
    test_a_last_wave_that_is_nearly_empty(device, 128, 128, variant)


@on_both_gpu_kernels
@pytest.mark.parametrize("variant", [*MAIN_VARIANTS, "window_sinks", "blocks_64", "pages_48"])
@pytest.mark.parametrize(
    ("head_dim", "queries", "kv_heads"), [(64, 2, 16), (128, 2, 8), (64, 700, 2), (128, 450, 2)]
)
def test_many_more_work_items_than_blocks(device, head_dim, queries, kv_heads, variant):
    """Each block goes through long, short and empty items, one after another."""
    keys = [270, 0, 1, 0, 0, 129, 64, 200, 0, 17] * 4
    counts = np.resize([queries, 0, 1, queries, queries // 2, 0, queries], len(keys)).tolist()
    check(problem_of(variant, (head_dim,) * 2, counts, keys, kv_heads=kv_heads), device)


@on_one_cpu_and_both_gpu_kernels
@pytest.mark.parametrize("variant", ["varlen", "pages_48"])
def test_more_sequences_than_a_block_has_threads(device, variant):
    queries, keys = np.random.choice([0, 1, 1, 2, 5], 1100), np.random.randint(0, 12, 1100)
    queries[[40, 1090]] = 70
    check(problem_of(variant, (64, 64), queries.tolist(), keys.tolist()), device)


def check_without_guard_bytes(problem, device, arrangement="contiguous"):
    names = "q", "k", "v", "k_pages", "v_pages", "mask", "out"
    check_in_arena(problem, tight_arena(device, arrangement, *names))


@memchecked_on_every_kernel
@each_variant
def test_each_variant_stays_inside_its_buffers(device, variant):
    for size, rows in (((64, 64), "many_rows"), ((128, 128), "few_rows")):
        problem = problem_of(variant, size, keys=(101, 197), **ROWS[rows])
        check_without_guard_bytes(problem, device)
    check_without_guard_bytes(problem, device, "misaligned")


@memchecked_on_every_kernel
@each_size(*TUNED, *UNTUNED)
def test_each_head_size_stays_inside_its_buffers(device, size):
    for variant, rows in (("varlen", "many_rows"), ("pages_16", "few_rows")):
        problem = problem_of(variant, size, keys=(101, 197), dtype="bfloat16", **ROWS[rows])
        check_without_guard_bytes(problem, device)


@memchecked_on_every_kernel
@pytest.mark.parametrize("variant", ["causal", "varlen", "pages_48"])
def test_splits_stay_inside_their_buffers(device, variant):
    check_without_guard_bytes(problem_of(variant, (64, 64), **SPLITS["decode"]), device)
