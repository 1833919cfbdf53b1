"""Every operation on a GPU: its stream, graph capture, and what it allocates."""

import subprocess
import sys

import pytest
import torch
from example_helpers import assert_results, each_example, run_with_outputs, tensors, with_outputs
from helpers import on, raises

pytestmark = on("cuda")

SLEEP_CYCLES = 40_000_000  # about 20 ms, far longer than any call here takes to launch


def overwrite(arguments, replacements):
    for name, tensor in replacements.items():
        arguments[name].copy_(tensor)


@each_example()
def test_runs_on_the_current_stream(device, example):
    arrays = example.arrays()
    arguments, late = tensors(example.arrays(), device), tensors(arrays, device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        example.run(arguments)  # loading a kernel would wait for every stream
        torch.cuda._sleep(SLEEP_CYCLES)
        overwrite(arguments, late)  # work on another stream would come before this
        results = example.run(arguments)
    torch.cuda.synchronize()
    assert_results(results, example.expected(arrays))


@each_example(lambda example: not example.synchronises)
def test_a_graph_replays_with_changed_inputs(device, example):
    arguments = tensors(example.arrays(), device)
    example.run(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = example.run(arguments)
    for arrays in (example.arrays(), example.arrays()):
        overwrite(arguments, tensors(arrays, device))
        graph.replay()
        assert_results(results, example.expected(arrays))


@each_example(lambda example: example.synchronises)
def test_a_call_that_synchronises_refuses_capture_and_leaves_it_valid(device, example):
    arguments, counter = tensors(example.arrays(), device), torch.zeros(1, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with raises(ValueError, example.operation, "graph"):
            example.run(arguments)
        counter += 1
    graph.replay()
    assert counter.item() == 1


FIRST_CALL_IN_A_GRAPH = """
import torch
import skiptile

cache, lengths = torch.ones(4, 8, device="cuda"), torch.tensor([2, 77], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    rows = skiptile.rope.gather_decode(cache, lengths)
graph.replay()
assert rows.sum(1).tolist() == [8, 0]
try:
    skiptile.check()
except ValueError as error:
    assert "77" in str(error)
else:
    raise AssertionError("the fault was lost")
"""


def test_the_first_call_of_a_process_can_be_captured(device):
    subprocess.run([sys.executable, "-c", FIRST_CALL_IN_A_GRAPH], check=True)


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@each_example()
def test_allocates_nothing_but_its_results_and_workspace(device, example):
    arrays, _ = with_outputs(example, inputs := example.arrays())
    plain, with_out = tensors(inputs, device), tensors(arrays, device)
    example.run(plain)

    workspaces = (0, 1) if example.attends else (0,)
    if example.name == "adaptive_decode":
        workspaces = (2,)  # the example makes a sketch too
    before = allocations()
    results = example.run(plain)
    assert allocations() - before - (0 if example.in_place else len(results)) in workspaces
    if example.takes_out:
        before = allocations()
        run_with_outputs(example, with_out)
        assert allocations() - before in workspaces


@each_example()
def test_runs_on_the_device_of_its_tensors(device, example):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arrays = example.arrays()
    assert_results(example.run(tensors(arrays, "cuda:1")), example.expected(arrays))
    assert torch.cuda.current_device() == 0
