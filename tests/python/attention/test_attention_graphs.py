"""Plans are made on the device: a CUDA graph follows its inputs, and no call waits for the GPU."""

import pytest
import torch
from attention_helpers import on_both_gpu_kernels
from attention_problems import Problem, on_device
from helpers import raises

import skiptile
from skiptile import attention

VARIANTS = {
    "lengths": {"form": "dense", "causal": True, "sinks": "float32"},
    "padding": {"form": "dense", "mask": "holes"},
    "float_mask": {"form": "dense", "mask": "b1qk", "mask_dtype": "q"},
    "blocks": {"form": "block_sparse", "block_size": 64, "window": (900, 70)},
    "varlen": {"form": "varlen", "causal": True},
    "paged": {"form": "paged", "window": (1200, 0)},
    "packed_paged": {"form": "packed_paged", "page_size": 48},
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)
# The most queries and keys of a sequence. Decoding splits its keys.
LIMITS = {"prefill": (200, 400), "decode": (2, 2200)}
each_phase = pytest.mark.parametrize("phase", LIMITS)


def steps(variant, phase):
    """Problems of one shape. The first is nearly empty, so a plan kept from it would fall short."""
    queries, keys = limits = LIMITS[phase]
    lengths = [
        ((1, 0, 0), (1, 0, 0)),
        ((queries,) * 3, (keys,) * 3),
        ((0, queries, 1), (keys // 2, 3, keys - 1)),
        ((0, 0, 0), (0, 0, 0)),
        ((queries // 2, 1, queries), (keys // 3, keys, 0)),
    ]
    return [Problem(queries=q, keys=k, limits=limits, **VARIANTS[variant]) for q, k in lengths]


def captured(call):
    call()  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def overwrite(tensors, arrays):
    for name, tensor in on_device(arrays, "cpu").items():
        tensors[name].copy_(tensor)


@on_both_gpu_kernels
@each_variant
@each_phase
def test_a_graph_follows_lengths_offsets_tables_and_masks(device, phase, variant):
    first, *later = steps(variant, phase)
    tensors = on_device(first.arrays(), device)
    graph, (out, lse) = captured(lambda: first.call(tensors, return_lse=True))
    for problem in later:
        arrays = problem.arrays()
        overwrite(tensors, arrays)
        graph.replay()
        problem.assert_solved(arrays, out, lse, problem.exact_on_device(tensors))


@on_both_gpu_kernels
def test_a_graph_reports_a_bad_page_and_recovers(device):
    problem = steps("paged", "decode")[1]
    arrays = problem.arrays()
    tensors = on_device(arrays, device)
    graph, (out, lse) = captured(lambda: problem.call(tensors, return_lse=True))
    tensors["page_table"][1, -1] = -1
    graph.replay()
    with raises(ValueError, "attention.paged", "page_table"):
        skiptile.check()
    overwrite(tensors, arrays)
    graph.replay()
    problem.assert_solved(arrays, out, lse, problem.exact_on_device(tensors))


@on_both_gpu_kernels
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_stream(device):
    problems = [steps(variant, phase)[2] for variant in VARIANTS for phase in LIMITS]
    calls = [(problem, on_device(problem.arrays(), device)) for problem in problems]

    def call_all():
        for problem, tensors in calls:
            out, lse = problem.call(tensors, return_lse=True)
            attention.merge([out, out], [lse, lse])

    call_all()  # loading a kernel waits for the GPU
    torch.cuda.synchronize()
    earlier_work = torch.cuda.Event()
    torch.cuda._sleep(400_000_000)
    earlier_work.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call_all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not earlier_work.query()
