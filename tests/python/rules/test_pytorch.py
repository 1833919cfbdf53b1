"""Every operation under autograd, tensor subclasses and torch.compile."""

import pytest
import torch
from example_calls import EXAMPLES, PACKED_EXAMPLE
from example_helpers import (
    assert_results,
    assert_unchanged,
    each_example,
    run_with_outputs,
    tensors,
    with_outputs,
)
from helpers import on, on_each_device, raises
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

ALL_EXAMPLES = [*EXAMPLES, PACKED_EXAMPLE]
every_example = each_example(also=[PACKED_EXAMPLE])


@on_each_device
@each_example()
def test_only_written_tensors_get_a_new_version(device, example):
    arrays, written = with_outputs(example, example.arrays())
    arguments = tensors(arrays, device)
    versions = {name: tensor._version for name, tensor in arguments.items()}
    run_with_outputs(example, arguments)
    assert {name for name in arrays if arguments[name]._version > versions[name]} == set(written)


@on_each_device
@each_example()
def test_an_argument_that_needs_a_gradient_is_refused(device, example):
    arrays, _ = with_outputs(example, example.arrays())
    for name in (name for name, array in arrays.items() if array.dtype.kind == "f"):
        arguments = tensors(arrays, device)
        arguments[name].requires_grad_()
        with raises(ValueError, example.operation, name, "gradient"):
            run_with_outputs(example, arguments)
        assert_unchanged(arguments, arrays)


@on_each_device
@every_example
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_work_with_gradients_off(device, example, mode):
    arrays = example.arrays()
    arguments = {
        name: torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
        for name, tensor in tensors(arrays, device).items()
    }
    with mode():
        assert_results(example.run(arguments), example.expected(arrays))


@on_each_device
@every_example
def test_inference_tensors(device, example):
    arrays = example.arrays()
    with torch.inference_mode():
        arguments = {name: tensor.clone() for name, tensor in tensors(arrays, device).items()}
        assert_results(example.run(arguments), example.expected(arrays))


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, which only the dispatcher can unwrap."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operation(*args, **kwargs))


@on_each_device
@every_example
def test_a_tensor_subclass_in_any_place(device, example):
    arrays = example.arrays()
    for name in arrays:
        arguments = tensors(arrays, device)
        arguments[name] = Wrapper(arguments[name])
        results = tree_map_only(Wrapper, lambda wrapper: wrapper.inner, example.run(arguments))
        assert_results(results, example.expected(arrays))


class CallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "skiptile":
            self.calls.append((operation, args))
        return operation(*args, **(kwargs or {}))


def dispatched_calls(example, device):
    arguments = tensors(example.arrays(), device)
    with CallRecorder() as recorder:
        example.run(arguments)
    return recorder.calls


def test_the_examples_reach_every_registered_operation():
    reached = {
        call[0].name() for example in ALL_EXAMPLES for call in dispatched_calls(example, "cpu")
    }
    names = torch._C._dispatch_get_all_op_names()
    # A sketch has a layout of its own, so test_adaptive_decode.py holds its writers to these rules.
    reached |= {"skiptile::adaptive_update_sketch", "skiptile::adaptive_append"}
    assert reached == {name for name in names if name.startswith("skiptile::")}


@pytest.mark.compile
@on_each_device
@every_example
def test_opcheck(device, example):
    calls = dispatched_calls(example, device)
    assert calls
    for operation, args in calls:
        torch.library.opcheck(operation, args)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()  # all examples share Example.run, and would hit its recompile limit


@pytest.mark.compile
@pytest.mark.usefixtures("fresh_compiler")
@on_each_device
@every_example
def test_compiles_to_one_graph(device, example):
    compiled = torch.compile(example.run, fullgraph=True, backend="aot_eager")
    for arrays in (example.arrays(), example.arrays()):
        assert_results(compiled(tensors(arrays, device)), example.expected(arrays))


@pytest.mark.compile
@pytest.mark.usefixtures("fresh_compiler")
@on("cpu")  # tracing is the same on every device
@every_example
def test_one_graph_serves_every_size(device, example):
    compiled = torch.compile(example.run, fullgraph=True, backend="aot_eager")
    # The second size makes the graph dynamic. No other dimension has these sizes.
    for size, stance in ((7, "default"), (13, "default"), (19, "fail_on_recompile")):
        arrays = example.arrays(size)
        with torch.compiler.set_stance(stance):
            assert_results(compiled(tensors(arrays, device)), example.expected(arrays))


@pytest.mark.compile
@pytest.mark.usefixtures("fresh_compiler")
@on_each_device
def test_inductor_compiles_everything_together(device):
    def run_all(all_arguments):
        return [example.run(all_arguments[example.name]) for example in ALL_EXAMPLES]

    arrays = {example.name: example.arrays() for example in ALL_EXAMPLES}
    all_arguments = {name: tensors(arrays[name], device) for name in arrays}
    # Starting a pool of compiler processes takes longer than this graph does.
    compiled = torch.compile(run_all, fullgraph=True, options={"compile_threads": 1})
    for example, results in zip(ALL_EXAMPLES, compiled(all_arguments), strict=True):
        assert_results(results, example.expected(arrays[example.name]))


@pytest.mark.compile
@pytest.mark.usefixtures("fresh_compiler")
@on("cpu")
@each_example(lambda example: example.name in ("apply", "compat_mrope"))
def test_compiled_rotation_of_slices_of_one_buffer(device, example):
    arrays = example.arrays()
    arguments = tensors(arrays, device)
    q, k = arguments.pop("q"), arguments.pop("k")
    heads = -2 if q.ndim == 4 else -1
    sizes = [q.shape[heads], k.shape[heads]]

    def rotate(packed, tables):
        q, k = packed.split(sizes, heads)
        example.call(q=q, k=k, **tables)

    packed = torch.cat([q, k], heads)
    torch.compile(rotate, fullgraph=True, backend="aot_eager")(packed, arguments)
    assert_results(packed.split(sizes, heads), example.expected(arrays))


@on_each_device
@each_example()
def test_a_view_with_the_negative_bit_in_any_place(device, example):
    arrays, written = with_outputs(example, example.arrays())
    expected = run_with_outputs(example, tensors(arrays, device))
    for name in (name for name, array in arrays.items() if array.dtype.kind == "f"):
        arguments = tensors(arrays, device)
        arguments[name] = torch._neg_view(-arguments[name])
        results = run_with_outputs(example, arguments)
        torch.testing.assert_close(list(results), list(expected), rtol=0, atol=0)
        for name, value in zip(written, expected, strict=False):
            torch.testing.assert_close(arguments[name], value, rtol=0, atol=0)


@every_example
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(example):
    arguments = tensors(example.arrays(), "cpu")

    def run(*values):
        return example.run(dict(zip(arguments, values, strict=True)))

    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(run, tuple(arguments.values()))
