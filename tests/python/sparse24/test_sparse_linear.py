"""sparse24.SparseLinear and sparse24.convert."""

import copy
import io

import pytest
import torch
import torch.nn.utils.prune
import transformers
from checkpoint_helpers import (
    FP8,
    assert_same_tensors,
    logits,
    projections,
    pruned_,
    tiny_llama,
)
from helpers import on, on_each_device, raises
from torch import nn

from skiptile import sparse24
from skiptile.sparse24 import SparseLinear

N, K = 70, 44


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def integers(*shape):
    """Small enough that every sum of K products is exact in bf16."""
    return torch.randint(-2, 3, shape).float()


class Case:
    def __init__(self, device="cpu", dtype=torch.bfloat16):
        self.weight, self.bias = sparse24.prune(integers(N, K)), integers(N)
        self.layer = SparseLinear.from_weight(
            self.weight.to(device, dtype), self.bias.to(device, dtype)
        )

    def assert_computed_by(self, layer, device="cpu", dtype=torch.bfloat16):
        x = integers(2, 3, K)
        expected = (x @ self.weight.T + self.bias).to(device, dtype)
        torch.testing.assert_close(layer(x.to(device, dtype)), expected, rtol=0, atol=0)


def fp8_layer(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("fp8 needs a Hopper GPU")
    weight, scale, bias = sparse24.prune(integers(N, K)), torch.rand(N) + 0.5, integers(N)
    layer = SparseLinear.from_weight(weight.to(FP8), bias, scale=scale).to(device)
    return layer, weight * scale[:, None], bias


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_computes_what_a_dense_layer_does(device, dtype):
    case = Case(device, dtype)
    case.assert_computed_by(case.layer, device, dtype)


@on_each_device
def test_a_new_layer_is_zero(device):
    layer = SparseLinear(K, N, device=device, dtype=torch.float16)
    assert layer(torch.ones(K, device=device).half()).tolist() == [0] * N
    assert SparseLinear(K, N, bias=False).state_dict().keys() == {"values", "meta"}


@on_each_device
def test_the_state_dict_is_portable(device):
    case = Case(device)
    values, meta = sparse24.compress(case.weight.bfloat16())
    expected = {"values": values, "meta": meta, "bias": case.bias.bfloat16()}
    assert_same_tensors(case.layer.state_dict(), expected)


@on_each_device
def test_holds_one_copy_of_the_weight(device):
    weight = sparse24.prune(torch.randn(256, 256).bfloat16())
    layer = SparseLinear.from_weight(weight).to(device)
    layer.state_dict()
    held = [*layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
    assert [tensor.nbytes for tensor in held] == [weight.nbytes * 9 // 16]


@on_each_device
def test_survives_casts_and_moves(device):
    case = Case(dtype=torch.float32)
    model = nn.Sequential(case.layer)
    case.assert_computed_by(model.to(device).half(), device, torch.float16)
    case.assert_computed_by(model.double().bfloat16(), device, torch.bfloat16)
    case.assert_computed_by(model.to("cpu", torch.float32), "cpu", torch.float32)
    assert (case.layer.dtype, case.layer.device.type) == (torch.float32, "cpu")


@on_each_device
def test_a_dtype_with_no_kernel_is_an_error_at_the_call(device):
    name = "float64" if device == "cpu" else "float32"
    layer = Case().layer.to(device, getattr(torch, name))
    with raises(ValueError, "sparse24.SparseLinear", name, "bfloat16"):
        layer(torch.ones(K, device=device, dtype=layer.dtype))


@on_each_device
def test_a_copy_is_independent(device):
    case = Case(device)
    duplicate = copy.deepcopy(case.layer)
    case.layer.load_state_dict(Case().layer.state_dict())
    case.assert_computed_by(duplicate, device)


@on_each_device
def test_a_saved_module_opens_on_another_device(device):
    case, file = Case(device), io.BytesIO()
    torch.save(case.layer, file)
    file.seek(0)
    case.assert_computed_by(torch.load(file, map_location="cpu", weights_only=False))


@on_each_device
def test_loading_a_state_dict_keeps_the_address_and_dtype(device):
    case, layer = Case(dtype=torch.float32), Case(device).layer
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(case.layer.state_dict())
    case.assert_computed_by(layer, device)
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"meta": torch.zeros(N, 2, dtype=torch.int32)}, r"0\.meta.*nibble 0"),
        ({"values": torch.zeros(N, 24)}, r"0\.values.*\[70, 24\].*\[70, 22\]"),
        ({"values": torch.zeros(N, 22, dtype=torch.int8)}, "int8"),
        ({"meta": None}, r"Missing.*0\.meta"),
        ({"weight": torch.zeros(N, K)}, r"Unexpected.*0\.weight"),
    ],
)
def test_a_bad_state_dict_is_refused(change, message):
    case = Case()
    state = case.layer.state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        nn.Sequential(case.layer).load_state_dict(
            {f"0.{name}": tensor for name, tensor in state.items() if tensor is not None}
        )
    case.assert_computed_by(case.layer)


@on_each_device
def test_a_layer_on_the_meta_device_takes_values_later(device):
    case = Case(device)
    with torch.device("meta"):
        assigned, emptied = SparseLinear(K, N), SparseLinear(K, N).bfloat16()
    assert assigned.state_dict()["meta"].shape == (N, 2)
    with pytest.raises(NotImplementedError, match="meta"):
        assigned.to(device)
    assigned.load_state_dict(case.layer.state_dict(), assign=True)
    emptied.to_empty(device=device).load_state_dict(case.layer.state_dict())
    case.assert_computed_by(assigned, device)
    case.assert_computed_by(emptied, device)


@on_each_device
def test_fp8_scales_each_token_and_row(device):
    layer, weight, bias = fp8_layer(device)
    # Each token is exact in fp8 once it is scaled. The first is zero, and the last beyond fp8.
    x = integers(4, K) * torch.tensor([0, 2**-6, 1, 512])[:, None]
    actual = layer.half()(x.to(device).half())
    torch.testing.assert_close(actual.cpu(), (x @ weight.T + bias).half(), rtol=2e-3, atol=1e-3)


@on_each_device
def test_fp8_keeps_its_dtype_and_scale(device):
    layer = fp8_layer(device)[0]
    before = layer.state_dict()
    blank = SparseLinear(K, N, dtype=FP8)
    blank.load_state_dict(layer.bfloat16().state_dict())
    assert_same_tensors(blank.state_dict(), before | {"bias": before["bias"].bfloat16()})
    assert (before["values"].dtype, before["scale"].dtype) == (FP8, torch.float32)


@on_each_device
def test_autocast_may_bring_fp32_inputs(device):
    case, x = Case(device), integers(3, K).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(case.layer(x), case.layer(x.bfloat16()))
    with raises(TypeError, "sparse24.linear", "float32"):
        case.layer(x)


def test_unusual_inputs_are_treated_as_linear_treats_them():
    case, x = Case(dtype=torch.float32), integers(3, K)
    negated = torch.complex(x, x).conj().imag
    assert torch.equal(case.layer(negated), case.layer(-x))
    with raises(ValueError, "sparse24.linear", "x"):
        case.layer(x[0, 0])
    with raises(ValueError, "sparse24.linear", 2**30):
        case.layer(x[0].expand(2**45, K))
    with torch.enable_grad():
        with raises(ValueError, "sparse24.linear", "x", "gradient"):
            case.layer(x.clone().requires_grad_())
        with raises(ValueError, "sparse24.linear", "bias", "gradient"):
            copy.deepcopy(case.layer).requires_grad_()(x)
    nn.utils.parametrize.register_parametrization(case.layer, "bias", nn.ReLU())
    assert torch.equal(case.layer(x), x @ case.weight.T + case.bias.relu())


@pytest.mark.compile
@on_each_device
@pytest.mark.parametrize("fp8", [False, True])
def test_compiles_to_one_graph(device, fp8):
    torch.compiler.reset()
    layer = fp8_layer(device)[0] if fp8 else Case(device).layer
    compiled = torch.compile(nn.Sequential(layer, nn.ReLU()), fullgraph=True, backend="aot_eager")
    for tokens in (3, 5, 9):
        x = integers(tokens, K).to(device, torch.bfloat16)
        assert torch.equal(compiled(x), layer(x).relu())


@on("cuda")
def test_a_cuda_graph_sees_weights_loaded_later(device):
    layer, case, graph = Case(device).layer, Case(device), torch.cuda.CUDAGraph()
    x = integers(3, K).to(device, torch.bfloat16)
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.load_state_dict(case.layer.state_dict())
    graph.replay()
    assert torch.equal(y, case.layer(x))


def test_bad_arguments_are_named():
    with raises(ValueError, "sparse24.SparseLinear", "in_features", 6):
        SparseLinear(6, 4)
    with raises(ValueError, "sparse24.SparseLinear.from_weight", "bias", 3, 2):
        SparseLinear.from_weight(torch.zeros(2, 4), torch.zeros(3))
    with raises(TypeError, "sparse24.convert", "model"):
        sparse24.convert({})
    with raises(ValueError, "sparse24.convert", "skip", "head"):
        sparse24.convert(tiny_llama(), skip=["head"])


@on_each_device
def test_a_converted_model_gives_the_same_logits(device):
    model = pruned_(tiny_llama(dtype=torch.float16)).to(device)
    expected = logits(model)
    report = sparse24.convert(model)
    assert report.converted == projections(model)
    assert report.skipped == {"lm_head": "its weight is not 2:4"}
    assert {type(model.get_submodule(name)) for name in report.converted} == {SparseLinear}
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=0.03)
    assert sparse24.convert(model).converted == []


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Transposing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleDict({"read": nn.Linear(8, 8), "called": nn.Linear(8, 8)})
        nn.init.normal_(self.inner.called.weight)

    def backwards(self, x):
        return x @ self.inner.read.weight

    @torch.no_grad()
    def forward(self, x):
        return self.backwards(self.inner.called(x))


@on_each_device
def test_convert_says_why_it_leaves_each_layer(device):
    names = ["plain", "tied", "twin", "hooked", "masked", "scaled", "wide", "unwanted"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    model.update({"subclass": Scaled(8, 8), "odd": nn.Linear(6, 8), "owner": Transposing()})
    pruned_(model).to(device, torch.bfloat16)
    model.twin.weight = model.tied.weight
    model.hooked.register_forward_hook(lambda *arguments: None)
    torch.nn.utils.prune.identity(model.masked, "weight")
    model.scaled.register_buffer("weight_scale", torch.ones(8))
    model.wide.to(torch.float64 if device == "cpu" else torch.float32)
    model.update({"meta": nn.Linear(8, 8, device="meta")})
    layers = dict(model.named_modules())

    report = sparse24.convert(model, skip=["un*"])
    assert report.converted == ["plain", "owner.inner.called"]
    reasons = {
        "tied": "tied",
        "twin": "tied",
        "hooked": "hooks",
        "masked": "hooks",
        "scaled": "weight_scale",
        "wide": "no 2:4 kernel for float",
        "unwanted": "skip",
        "subclass": "Scaled",
        "odd": "6 input features",
        "owner.inner.read": "Transposing reads its weight",
        "meta": "meta device",
    }
    assert report.skipped.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert reason in report.skipped[name]
        assert model.get_submodule(name) is layers[name]
    assert "2 of 13" in str(report)
    assert "Left dense: tied, twin (it is tied to another module)" in str(report).splitlines()


def test_a_bare_layer_cannot_be_swapped():
    assert "from_weight" in sparse24.convert(pruned_(nn.Linear(8, 8))).skipped[""]


def test_pytorchs_encoder_layer_keeps_what_its_fast_path_reads():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = pruned_(nn.Sequential(layer, nn.Linear(8, 8))).eval(), torch.randn(1, 5, 8)
    expected = model(x)
    assert sparse24.convert(model).converted == ["1"]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("family", ["t5", "mamba"])
def test_models_that_read_some_weights_still_run(family):
    tokens = {"input_ids": torch.arange(6)[None]}
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        tokens["decoder_input_ids"] = tokens["input_ids"]
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "time_step_rank": 4}
    config = transformers.AutoConfig.for_model(family, vocab_size=8, **sizes)
    model = pruned_(transformers.AutoModel.from_config(config)).eval()
    expected = model(**tokens).last_hidden_state
    report = sparse24.convert(model)
    assert report.converted
    assert "reads its weight" in str(report)
    torch.testing.assert_close(model(**tokens).last_hidden_state, expected)
