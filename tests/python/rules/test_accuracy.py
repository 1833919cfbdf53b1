"""The operations that do arithmetic: their error beside PyTorch's, and the same bits every run."""

import numpy as np
import pytest
import torch
from helpers import FLOATS, assert_same_bits, normal, numpy_dtype, to_numpy, to_torch

from skiptile import reference, rope, sparse24, topk

# Each problem gives a call of skiptile, the result of plain PyTorch, and the exact result.


def rotation(device, dtype):
    x, angles = normal((600, 4, 128), dtype), np.random.uniform(0, 7, (600, 64))
    cos, sin = (function(angles).astype(numpy_dtype(dtype)) for function in (np.cos, np.sin))

    def run():
        q = to_torch(x, device)
        rope.apply_(q, None, (to_torch(cos, device), to_torch(sin, device)), None)
        return q

    a, b = to_torch(x).chunk(2, dim=-1)
    c, s = to_torch(cos)[:, None], to_torch(sin)[:, None]
    plain = torch.cat([a * c - b * s, b * c + a * s], dim=-1)
    return run, plain, reference.rope.apply(x, cos, sin, None)


def sum_pooling(device, dtype):
    scores = np.abs(normal((8, 64, 512), dtype))
    config = topk.Config(init_blocks=0, local_blocks=0, pooling="sum")

    def run():
        return topk.block_scores(to_torch(scores, device), config, max_seqlen_k=8192)

    windows = torch.nn.functional.pad(to_torch(scores).float(), (1, 0)).unfold(-1, 5, 4)
    plain = (windows * torch.tensor([1, 2, 2, 2, 1])).sum(-1)
    return run, plain, reference.topk.block_scores(scores, config, max_seqlen_k=8192)


def product(device, dtype):
    a, b = reference.sparse24.prune(normal((48, 4096), dtype)), normal((40, 4096), dtype)
    values, meta = reference.sparse24.compress(a)

    def run():
        d = torch.zeros(48, 40, dtype=getattr(torch, dtype), device=device)
        return sparse24.add_product_(d, *(to_torch(x, device) for x in (values, meta, b)))

    return run, to_torch(a) @ to_torch(b).T, reference.sparse24.product(values, meta, b)


each_problem = pytest.mark.parametrize("problem", [rotation, sum_pooling, product])


@each_problem
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_error_is_at_most_twice_that_of_pytorch(device, problem, dtype):
    run, plain, exact = problem(device, dtype)
    result = run()

    def error(tensor):
        return np.abs(to_numpy(tensor).astype(np.float64) - exact).max()

    few_ulp = 4 * torch.finfo(result.dtype).eps * np.abs(exact).max()
    assert error(result) <= max(2 * error(plain), few_ulp)


@each_problem
def test_every_run_gives_the_same_bits_on_any_number_of_threads(device, problem):
    run, _, _ = problem(device, "float32")
    first, threads = run(), torch.get_num_threads()
    try:
        for count in (1, 3, threads):
            torch.set_num_threads(count)  # the library shares PyTorch's OpenMP pool
            assert_same_bits(run(), first)
    finally:
        torch.set_num_threads(threads)
