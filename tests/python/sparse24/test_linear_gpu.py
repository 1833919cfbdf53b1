"""sparse24.linear on a GPU: every tile shape, model sizes, streams and graphs."""

from dataclasses import replace

import pytest
import torch
from helpers import GPU_BACK_ENDS, on
from linear_helpers import (
    FP8,
    TOKEN_COUNTS,
    assert_accurate,
    assert_exact,
    assert_exact_for_each,
    each_gpu_kernel,
    integer_problem,
    normal_problem,
    with_dtypes,
)

from skiptile import sparse24

MOST_TOKENS = max(TOKEN_COUNTS)
SLEEP_CYCLES = 4_000_000  # about 2 ms, in which the host queues what follows
in_bf16 = with_dtypes(*GPU_BACK_ENDS, only=[torch.bfloat16])


def each_weight(*shapes):
    ids = [f"{rows}x{columns}" for rows, columns in shapes]
    return pytest.mark.parametrize(("rows", "columns"), shapes, ids=ids)


# Few tiles make the kernels split K, and many make them loop. Odd sizes take the unaligned paths.
@each_gpu_kernel
@each_weight(
    (8, 4),
    (8, 14336),
    (129, 2052),
    (576, 1536),
    (2048, 2048),
    (4096, 14336),
    (8192, 1040),
    (12288, 3072),
    (14335, 64),
    (14336, 4096),
)
def test_exact_for_every_tile(device, dtype, rows, columns):
    problem = integer_problem(device, dtype, MOST_TOKENS, rows, columns)
    assert_exact_for_each(TOKEN_COUNTS, problem, problem.exact())


@pytest.mark.memcheck
@with_dtypes(*GPU_BACK_ENDS, only=[torch.bfloat16, FP8])
@pytest.mark.parametrize(
    ("rows", "columns", "token_counts"),
    [(136, 1040, TOKEN_COUNTS), (67, 36, [1, 33, 257]), (4104, 144, [16, 128, 1300])],
    ids=["split", "unaligned", "looping"],
)
def test_stays_inside_its_buffers(device, dtype, rows, columns, token_counts):
    # The reference runs on the CPU, where a memory checker does not slow it.
    problem = integer_problem("cpu", dtype, max(token_counts), rows, columns)
    assert_exact_for_each(token_counts, problem.to(device), problem.exact(), spare_tokens=0)


@each_gpu_kernel
def test_fp32_results_of_many_tiles(device, dtype):
    problem = integer_problem(device, dtype, MOST_TOKENS, 4104, 528)
    packed, exact = problem.pack(), problem.exact()
    for tokens in TOKEN_COUNTS:
        assert_exact(problem.first(tokens).run(packed, out_dtype=torch.float32), exact[:tokens])


@in_bf16
def test_more_tiles_than_one_dimension_of_a_grid_holds(device, dtype):
    for tokens, rows in [(70_000 * 256, 1), (1, 70_000 * 256)]:
        problem = integer_problem(device, dtype, tokens, rows, 8)
        # Term by term, so that the test does not rest on cuBLAS at these shapes.
        exact = (problem.x[:, None] * problem.weight).sum(-1) + problem.bias
        assert_exact(problem.run(), exact)


@each_gpu_kernel
@each_weight((520, 14336), (4096, 4096))
def test_accurate_and_the_same_bits_on_every_run(device, dtype, rows, columns):
    whole = normal_problem(device, dtype, MOST_TOKENS, rows, columns)
    packed = whole.pack()
    for tokens in (1, 16, 33, 128, 257, MOST_TOKENS):
        problem = whole.first(tokens)
        assert_accurate(problem.run(packed), problem)
        # Rounding to 16 bits would hide a change in the order of summation.
        first, *others = (problem.run(packed, out_dtype=torch.float32) for _ in range(4))
        assert_accurate(first, problem)
        assert all(torch.equal(first, other) for other in others)


@with_dtypes("cuda", only=[FP8])
@pytest.mark.parametrize("tokens", [16, MOST_TOKENS])
def test_a_long_fp8_sum_of_one_sign_does_not_drift(device, dtype, tokens):
    """The tensor cores truncate an fp8 sum to 14 bits at each step, always toward zero."""
    problem = normal_problem(device, dtype, tokens, 4096, 14336)
    problem = problem.changed(lambda _, tensor: tensor.float().abs().to(tensor.dtype))
    exact = problem.exact()
    for out_dtype, bound in [(torch.float32, 2.0**-11), (torch.bfloat16, 2.0**-7)]:
        assert (problem.run(out_dtype=out_dtype) / exact - 1).abs().max().item() < bound


@on("cuda-sm80")
def test_fp8_needs_hopper(device):
    weight = torch.zeros(8, 64, device=device).to(FP8)
    with pytest.raises(ValueError, match="fp8 needs a Hopper GPU"):
        sparse24.linear(weight, sparse24.pack(weight))


def queued(work):
    """Run `work` so that its kernels wait in the stream and then start back to back."""
    torch.cuda._sleep(SLEEP_CYCLES)
    return work()


def replayed(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    graph.replay()
    torch.cuda.synchronize()
    return result


back_to_back = pytest.mark.parametrize("launch", [queued, replayed])


@in_bf16
@back_to_back
@pytest.mark.parametrize("width", [4096, 1028])
def test_each_call_reads_the_result_of_the_one_before(device, dtype, launch, width):
    steps, order = 8, torch.randperm(width, device=device)
    packed = sparse24.pack(torch.eye(width, dtype=dtype, device=device)[order])
    for tokens in (1, 128, 1024):
        x = torch.randn(tokens, width, dtype=dtype, device=device)
        buffers = [x.clone(), sparse24.linear(x, packed).zero_()]

        def chain(buffers=buffers):
            # Each call also overwrites what the one before has read.
            for step in range(steps):
                sparse24.linear(buffers[step % 2], packed, out=buffers[1 - step % 2])

        launch(chain)
        for _ in range(steps):
            x = x[:, order]
        assert_exact(buffers[0], x)


@each_gpu_kernel
@back_to_back
@pytest.mark.parametrize("tokens", [1, 600])
def test_reads_a_weight_that_was_written_just_before(device, dtype, launch, tokens):
    old, new = (integer_problem(device, dtype, tokens, 4096, 4096) for _ in range(2))
    packed, source = old.pack(), new.pack()
    problem = replace(new, bias=old.bias, scale=old.scale)

    def work():
        before = problem.run(packed)
        # A kernel, as a plain copy is not, so that the product could overlap it.
        torch.bitwise_or(source.data.view(torch.int32), 0, out=packed.data.view(torch.int32))
        return before, problem.run(packed)

    problem.run(packed)  # loading a kernel would wait for the stream
    before, after = launch(work)
    assert_exact(before, replace(problem, weight=old.weight).exact())
    assert_exact(after, problem.exact())


@in_bf16
@back_to_back
def test_reads_a_bias_that_the_call_before_wrote(device, dtype, launch):
    problem = integer_problem(device, dtype, 1, 4096, 4096)
    packed = problem.pack()
    bias = problem.run(packed, out_dtype=torch.float32).zero_()

    def work():
        problem.run(packed, out=bias)
        return replace(problem, bias=bias[0]).run(packed)

    assert_exact(launch(work), replace(problem, bias=problem.exact()[0]).exact())


def overwrite(problem, source):
    for name in ("x", "bias", "scale", "x_scale"):
        if getattr(source, name) is not None:
            getattr(problem, name).copy_(getattr(source, name))


@each_gpu_kernel
@pytest.mark.parametrize(("tokens", "columns"), [(3, 2048), (3, 132), (600, 256)])
def test_a_graph_replays_with_changed_inputs(device, dtype, tokens, columns):
    problem = integer_problem(device, dtype, tokens, 264, columns)
    packed, graph = problem.pack(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = problem.run(packed)
    for _ in range(2):
        overwrite(problem, integer_problem(device, dtype, tokens, 264, columns))
        graph.replay()
        assert_exact(result, problem.exact())


@in_bf16
def test_runs_on_the_current_stream(device, dtype):
    problem, late = (integer_problem(device, dtype, 3, 72, 132) for _ in range(2))
    packed = problem.pack()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        problem.run(packed)
        torch.cuda._sleep(10 * SLEEP_CYCLES)
        overwrite(problem, late)  # work on another stream would come before this
        result = problem.run(packed)
    torch.cuda.synchronize()
    assert_exact(result, problem.exact())


@each_gpu_kernel
def test_aligned_rows_need_no_allocation(device, dtype):
    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    for tokens in (1, 600):
        problem = integer_problem(device, dtype, tokens, 256, 4096)
        packed = problem.pack()
        out = problem.run(packed)
        before = allocations()
        problem.run(packed, out=out)
        assert allocations() == before
