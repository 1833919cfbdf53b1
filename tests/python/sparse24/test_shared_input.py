"""Layers that are called with the same tensor run as one product."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from checkpoint_helpers import FP8, assert_same_tensors, pruned_, save
from helpers import on, on_each_device
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from skiptile import sparse24

K, ROWS = 32, {"q": 128, "k": 64, "v": 64}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def integers(*shape, device="cpu"):
    """Small enough that every sum is exact, in any order."""
    return torch.randint(-2, 3, shape).to(device, torch.bfloat16)


def products(call, *arguments, **keywords):
    """The call's result, and the rows of each 2:4 product that it ran."""
    rows = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            if operation is torch.ops.skiptile.sparse24_linear.default:
                rows.append(arguments[6])
            return operation(*arguments, **keywords or {})

    with Counting():
        return call(*arguments, **keywords), rows


class Together(nn.Module):
    def __init__(self, rows=ROWS):
        super().__init__()
        for name, count in rows.items():
            layer = nn.Linear(K, count, dtype=torch.bfloat16)
            layer.weight.copy_(sparse24.prune(integers(count, K)))
            layer.bias.copy_(integers(count))
            self.add_module(name, layer)

    def forward(self, x):
        return self.q(x).view(-1, 8), self.k(x).view(*x.shape[:-1], -1), self.v(x).view(-1)


class Reassigning(Together):
    def forward(self, x):
        q = self.q(x)
        x = -x
        return q, self.k(x), self.v(x)


class Branching(Together):
    def forward(self, x):
        q = self.q(x)
        return (q, self.k(x), self.v(x)) if x.ndim > 1 else (q,)


class InABlock(Together):
    def forward(self, x):
        with contextlib.nullcontext():
            q = self.q(x)
        return q, self.k(x), self.v(x)


class Overwriting(Together):
    """Its code does not show that k gets other values than q."""

    def forward(self, x):
        alias = x[...]
        q = self.q(x)
        alias.neg_()
        return q, self.k(x), self.v(x)


def pair(kind=Together, device="cpu", **arguments):
    dense = kind(**arguments).to(device)
    model = copy.deepcopy(dense)
    sparse24.convert(model)
    return model, dense


def assert_runs(model, dense, expected_rows, x):
    actual, rows = products(model, x.clone())
    torch.testing.assert_close(actual, dense(x.clone()), rtol=0, atol=0)
    assert all(part.is_contiguous() for part in actual)
    assert rows == expected_rows


@on_each_device
@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        (Together, [256]),
        (Reassigning, [128, 128]),
        (Branching, [128, 128]),
        (InABlock, [128, 128]),
        (Overwriting, [256, 64, 64]),
    ],
)
def test_one_token_takes_one_product_for_each_input(device, kind, rows):
    model, dense = pair(kind, device)
    for _ in range(2):
        assert_runs(model, dense, rows, integers(1, 1, K, device=device))


@on_each_device
def test_other_calls_give_the_same_results_apart(device):
    model, dense = pair(device=device)
    assert_runs(model, dense, [128, 64, 64], integers(2, 3, K, device=device))
    with torch.inference_mode():
        assert_runs(*pair(Overwriting, device), [128, 64, 64], integers(1, K, device=device))
    padded = pair(device=device, rows=ROWS | {"k": 40})
    assert_runs(*padded, [128, 40, 64], integers(1, K, device=device))


def test_a_layer_never_takes_a_result_that_is_not_its_own():
    (model, dense), x = pair(), integers(1, K)
    for changed in (model, dense):
        changed.k.register_forward_pre_hook(lambda _, arguments: -arguments[0])
    assert_runs(model, dense, [256, 64], x)
    model.q(x)
    model.v(x).zero_()
    assert torch.equal(model.v(x), dense.v(x))
    other, other_dense = pair()
    model.q(x)
    model.v.load_state_dict(other.v.state_dict())
    assert torch.equal(model.v(x), other_dense.v(x))


def test_a_bias_or_a_layer_may_be_replaced():
    (model, dense), x, bias = pair(), integers(1, K), integers(64)
    model.k.bias = dense.k.bias = nn.Parameter(bias)
    assert_runs(model, dense, [256], x)
    model.k.bias = dense.k.bias = None
    assert_runs(model, dense, [128, 64, 64], x)
    model.k = dense.k
    assert_runs(model, dense, [128, 64], x)


@on_each_device
def test_sharing_survives_moves_copies_and_loads(device, tmp_path):
    model, dense = pair()
    x = integers(1, K, device=device).half()
    model, dense = model.to(device).half(), dense.to(device).half()
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_runs(same, dense, [256], x)
    for alone in (copy.copy(model.q), copy.deepcopy(model.q)):
        assert products(alone, x)[1] == [128]

    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    other, dense = pair()
    model.load_state_dict(other.state_dict())
    sparse24.convert(model)
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    assert_runs(model, dense.to(device).half(), [256], x)
    dense = Together()
    for loaded in (model, Together().to(device).half()):
        sparse24.load(loaded, save(tmp_path, dense.state_dict()))
        assert_runs(loaded, copy.deepcopy(dense).to(device).half(), [256], x)


def test_the_weights_are_held_once_saved_apart_and_freed_at_once():
    model, dense = pair()
    for name in ROWS:
        layer = dense.get_submodule(name)
        dense.add_module(name, sparse24.SparseLinear.from_weight(layer.weight, layer.bias))
    assert_same_tensors(model.state_dict(), dense.state_dict())
    held = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in model.buffers()}
    assert [len(storage) for storage in held.values()] == [256 * K * 2 * 9 // 16]
    gc.disable()
    try:
        data = weakref.ref(model.k._packed)
        del model
        assert data() is None
    finally:
        gc.enable()


def test_fp8_layers_keep_their_own_scales():
    apart, x = Together(), integers(1, K)
    for name, rows in ROWS.items():
        weight = apart.get_submodule(name).weight.to(FP8)
        apart.add_module(name, sparse24.SparseLinear.from_weight(weight, scale=torch.rand(rows)))
    model = copy.deepcopy(apart)
    sparse24.convert(model)
    assert_runs(model, apart, [256], x)
    assert_same_tensors(model.state_dict(), apart.state_dict())


class Recording:
    """A back end for torch.compile that keeps each graph, and runs it as it is."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph.graph)
        return graph

    def __deepcopy__(self, memo):  # generate() copies its options
        return self

    def rows(self):
        product = torch.ops.skiptile.sparse24_linear.default
        nodes = [graph.find_nodes(op="call_function", target=product) for graph in self.graphs]
        return [[node.args[6] for node in own] for own in nodes]


@pytest.mark.compile
@pytest.mark.parametrize(("kind", "rows"), [(Together, [256]), (Overwriting, [256, 64, 64])])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_code_shares_for_any_number_of_tokens(kind, rows, mode):
    (model, dense), backend = pair(kind), Recording()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with mode():
        for x in (integers(2, 3, K), integers(2, 3, K)):
            torch.testing.assert_close(compiled(x.clone()), dense(x), rtol=0, atol=0)
    assert backend.rows() == [rows]


def pair_without_biases():
    dense = Together()
    dense.q.bias = dense.k.bias = dense.v.bias = None
    model = copy.deepcopy(dense)
    sparse24.convert(model)
    return model, dense


@pytest.mark.compile
@pytest.mark.parametrize("change", ["bias", "layer", "weight"])
def test_compiled_code_sees_a_change_to_a_later_layer(change):
    (model, dense), (other, other_dense) = pair_without_biases(), pair_without_biases()
    x, backend = integers(2, K), Recording()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(x)
    if change == "bias":
        model.v.bias = dense.v.bias = nn.Parameter(integers(64))
    elif change == "layer":
        model.v, dense.v = other.v, other_dense.v
    else:
        model.v._buffers["_packed"], dense.v = other.v._packed, other_dense.v
    torch.testing.assert_close(compiled(x), dense(x), rtol=0, atol=0)
    assert backend.rows() == [[256], [256, 64]]


@pytest.mark.compile
def test_alike_blocks_share_one_graph_that_does_not_keep_them():
    backend, x = Recording(), integers(2, K)
    for _ in range(2):
        model, dense = pair_without_biases()
        actual = torch.compile(model, backend=backend, fullgraph=True)(x)
        torch.testing.assert_close(actual, dense(x), rtol=0, atol=0)
    assert backend.rows() == [[256]]
    whole = weakref.ref(model.k._joined.whole)
    del model
    gc.collect()
    assert whole() is None


@pytest.mark.compile
def test_a_result_does_not_pass_from_one_graph_to_another():
    (model, dense), x, backend = pair(), integers(1, K), Recording()
    torch.compile(lambda: model.q(x), backend=backend)()
    x.neg_()
    assert torch.equal(torch.compile(lambda: model.k(x), backend=backend)(), dense.k(x))
    assert torch.equal(model.v(x), dense.v(x))


def llama(device):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.2, **sizes, **heads)
    dense = pruned_(transformers.LlamaForCausalLM(config)).eval()
    dense.to(device, torch.float32 if device == "cpu" else torch.float16)
    model = copy.deepcopy(dense)
    sparse24.convert(model)
    return model, dense


def generated(model, **options):
    prompt = torch.tensor([[3, 4, 5]], device=model.device)
    return model.generate(prompt, min_new_tokens=5, max_new_tokens=5, **options).tolist()


def test_a_llama_layer_decodes_in_four_products():
    model, dense = llama("cpu")
    assert products(model, torch.tensor([[3]]))[1] == [256, 128, 384, 128]
    assert generated(model) == generated(dense)


@pytest.mark.compile
def test_generate_compiles_one_graph_that_a_cuda_graph_could_hold():
    (model, dense), backend = llama("cpu"), Recording()
    options = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    options._compile_all_devices = True
    tokens = generated(model, cache_implementation="static", compile_config=options)
    assert tokens == generated(dense)
    assert backend.rows() == [[256, 128, 384, 128]]
    # A CUDA graph copies, at each replay, any input whose address is not known to be fixed.
    product = torch.ops.skiptile.sparse24_linear.default
    for node in backend.graphs[0].find_nodes(op="call_function", target=product):
        assert node.args[1].meta["tensor_dict"]["_dynamo_static_input_type"]


@pytest.mark.compile
@on("cuda")
def test_generate_replays_cuda_graphs(device):
    model = llama(device)[0]
    torch.compiler.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(2):
        assert generated(model, cache_implementation="static") == generated(model)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
