"""sparse24.load."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from checkpoint_helpers import (
    FORMATS,
    FP8,
    as_bitmask,
    as_portable,
    assert_same_tensors,
    in_fp8,
    llama_config,
    logits,
    projections,
    pruned_,
    save,
    tiny_llama,
)
from helpers import on, on_each_device, raises
from torch import nn

from skiptile import sparse24

UP = "model.layers.1.mlp.up_proj"
DOWN = "model.layers.1.mlp.down_proj"  # its K fills neither a word of meta nor a byte of bitmask


@pytest.fixture(scope="module")
def original():
    return pruned_(tiny_llama())


def state_in(format_name, model):
    return FORMATS[format_name](model.state_dict(), projections(model))


def assert_refused(path, *mentions, kind=ValueError, model=None):
    model = model or tiny_llama(seed=1)
    modules = list(model.modules())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    pattern = "".join(f"(?=.*{re.escape(str(mention))})" for mention in mentions)
    with pytest.raises(kind, match=pattern):
        sparse24.load(model, path)
    assert list(model.modules()) == modules
    assert_same_tensors(model.state_dict(), before)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("format_name", FORMATS)
def test_loads_each_format(original, tmp_path, format_name, shards):
    model = tiny_llama(seed=1)
    report = sparse24.load(model, save(tmp_path, state_in(format_name, original), shards))
    assert report.converted == projections(model)
    assert report.skipped == {"lm_head": "its weight is not 2:4"}
    assert_same_tensors(model.state_dict(), state_in("portable", original))
    torch.testing.assert_close(logits(model), logits(original))


@on_each_device
def test_tensors_take_the_models_dtype_and_device(device, original, tmp_path):
    path = save(tmp_path, state_in("portable", original)) / "model.safetensors"
    model = tiny_llama(seed=1, dtype=torch.float16).to(device)
    for _ in range(2):  # the second time, its layers are already sparse
        assert sparse24.load(model, str(path)).converted == projections(model)
        floats = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
        assert {(tensor.dtype, tensor.device.type) for tensor in floats} == {(torch.half, device)}
        torch.testing.assert_close(logits(model), logits(original), rtol=0, atol=0.05)


@on("cuda")
def test_an_fp32_model_on_a_gpu_is_refused(device, original, tmp_path):
    path = save(tmp_path, state_in("portable", original))
    assert_refused(path, "no 2:4 kernel for float32", model=tiny_llama().to(device))


def test_version_1_still_opens():
    """The file is a promise to users. Never write it again."""
    model = nn.ModuleDict(
        {"embedding": nn.Embedding(2, 2), "wide": nn.Linear(36, 2), "fp8": nn.Linear(4, 2, False)}
    )
    report = sparse24.load(model, Path(__file__).parents[1] / "data/version1.safetensors")
    assert report.converted == ["wide", "fp8"]
    groups = [[1, 2, 0, 0], [3, 0, 4, 0], [0, 5, 6, 0], [7, 0, 0, 8], [0, 9, 0, 10]]
    groups += [[0, 0, 11, 12], [0, 0, 0, 0], [0, 13, 0, 0], [14, 0, 15, 0]]
    row = torch.tensor(groups).flatten().float()
    expected = torch.stack([row + 0.5, -row.flip(0) - 1], dim=1)
    assert torch.equal(model.wide(torch.eye(36)), expected)
    torch.testing.assert_close(
        model.fp8(torch.eye(4)), torch.tensor([[224.0, 0], [0, 6], [0, -8], [-0.75, 0]])
    )
    assert model.embedding.weight.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("built", ["whole", "with empty weights"])
def test_tied_weights_stay_tied(tmp_path, built):
    tied = pruned_(tiny_llama(tie_word_embeddings=True))
    state = state_in("portable", tied)
    del state["lm_head.weight"]
    model = tiny_llama(seed=1, tie_word_embeddings=True)
    if built == "with empty weights":  # what accelerate.init_empty_weights leaves
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.to("meta")))
    assert "tied" in sparse24.load(model, save(tmp_path, state)).skipped["lm_head"]
    # The model must not depend on the file any more.
    file = tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(logits(model), logits(tied))


def test_untied_weights_do_not_fit_a_tied_model(original, tmp_path):
    path = save(tmp_path, original.state_dict())
    assert_refused(path, "'lm_head.weight'", "ties", model=tiny_llama(tie_word_embeddings=True))


def test_a_model_on_the_meta_device_loads_to_the_cpu(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)).eval()

    source, x = pruned_(build()), torch.randn(3, 8)
    source[1].running_mean.normal_()
    with torch.device("meta"):
        model = build()
        model[2] = sparse24.SparseLinear(8, 4)
    assert sparse24.load(model, save(tmp_path, source.state_dict())).converted == ["0", "2"]
    with torch.no_grad():
        torch.testing.assert_close(model(x), source(x))


def test_a_model_built_in_inference_mode_loads(original, tmp_path):
    with torch.inference_mode():
        model = tiny_llama(seed=1)
    sparse24.load(model, save(tmp_path, original.state_dict()))
    assert_same_tensors(model.state_dict(), state_in("portable", original))


def test_a_meta_buffer_that_no_file_holds_is_an_error(original, tmp_path):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama_config())
    with raises(ValueError, "sparse24.load", "inv_freq", "init_empty_weights"):
        sparse24.load(model, save(tmp_path, original.state_dict()))


def test_a_layer_that_must_stay_dense_is_decompressed(original, tmp_path):
    model = tiny_llama(seed=1)
    model.get_submodule(UP).register_forward_hook(lambda *arguments: None)
    report = sparse24.load(model, save(tmp_path, state_in("portable", original)), skip=[DOWN])
    assert report.skipped.keys() == {UP, DOWN, "lm_head"}
    for name in (UP, DOWN):
        assert torch.equal(model.get_submodule(name).weight, original.get_submodule(name).weight)


@pytest.mark.parametrize("format_name", ["dense", "bitmask"])
def test_fp8_weights_keep_their_scales(original, tmp_path, format_name):
    state = in_fp8(original.state_dict(), [UP, DOWN, "lm_head"])
    state[f"{DOWN}.weight_scale"] = torch.tensor([0.25]).bfloat16()
    state[f"{DOWN}.input_scale"] = torch.tensor([3.0])
    model = tiny_llama(seed=1)
    sparse24.load(model, save(tmp_path, FORMATS[format_name](state, [UP, DOWN])))
    loaded = model.state_dict()
    assert loaded[f"{UP}.values"].dtype == FP8
    weight = sparse24.decompress(loaded[f"{UP}.values"], loaded[f"{UP}.meta"])
    assert torch.equal(weight.float(), state[f"{UP}.weight"].float())
    assert torch.equal(loaded[f"{UP}.scale"], state[f"{UP}.weight_scale"][:, 0])
    assert loaded[f"{DOWN}.scale"].tolist() == [0.25] * 32
    head = state["lm_head.weight"].float() * state["lm_head.weight_scale"]
    assert torch.equal(loaded["lm_head.weight"], head)


def setting(index, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("format_name", "name", "change", "mention"),
    [
        ("portable", "meta", setting((5, 1), 0x4F4), "nibble 15 at row 5, column 36"),
        ("portable", "meta", lambda meta: meta[:, :1], "[32, 2]"),
        ("portable", "meta", lambda meta: meta.long(), "int64"),
        ("portable", "meta", None, "missing"),
        ("portable", "values", None, "missing"),
        ("portable", "values", lambda values: values[:, :20], "[32, 44]"),
        ("portable", "values", lambda values: values[0], "[22]"),
        ("portable", "values", lambda values: values.to(torch.int8), "int8"),
        ("portable", "values", lambda values: values.to(FP8), f"{DOWN}.scale"),
        ("portable", "weight", lambda _: torch.zeros(32, 44), "twice"),
        ("portable", "surplus", lambda _: torch.zeros(1), "no place"),
        ("bitmask", "bitmask", setting((3, 2), 0x73), "3 of the four columns at row 3, column 20"),
        ("bitmask", "bitmask", lambda bitmask: bitmask[:, :5], "[32, 6]"),
        ("bitmask", "bitmask", None, "missing"),
        ("bitmask", "compressed", None, "missing"),
        ("bitmask", "shape", setting(1, 48), "[32, 48]"),
        ("dense", "weight", lambda weight: weight.T, "[44, 32]"),
        ("dense", "weight", lambda weight: weight.to(torch.int8), "int8"),
        ("dense", "weight", lambda weight: weight.to(FP8), "weight_scale"),
    ],
)
def test_a_bad_tensor_is_named(original, tmp_path, format_name, name, change, mention):
    state, name = state_in(format_name, original), f"{DOWN}.{name}"
    tensor = state.pop(name, None)
    if change:
        state[name] = change(tensor).contiguous()
    assert_refused(save(tmp_path, state), tmp_path / "model.safetensors", f"'{name}'", mention)


def test_a_missing_tensor_is_named(original, tmp_path):
    state = original.state_dict()
    del state["model.norm.weight"]
    assert_refused(save(tmp_path, state), tmp_path, "'model.norm.weight' is missing")


def test_a_sparse_layer_cannot_take_a_dense_weight(tmp_path):
    model = pruned_(tiny_llama())
    sparse24.convert(model)
    assert_refused(save(tmp_path, tiny_llama().state_dict()), "q_proj.weight", "2:4", model=model)


@pytest.mark.parametrize("version", ["2", "1.5", ""])
def test_an_unknown_version_is_refused(original, tmp_path, version):
    save(tmp_path, state_in("portable", original), metadata={"skiptile.sparse24.version": version})
    assert_refused(tmp_path, "model.safetensors", f"version {version},", "upgrade")


def test_a_truncated_file_is_refused(original, tmp_path):
    file = save(tmp_path, state_in("portable", original)) / "model.safetensors"
    data = file.read_bytes()
    for size in (0, 5, 100, len(data) - 1):
        file.write_bytes(data[:size])
        assert_refused(file, file, "is truncated")


def test_a_damaged_set_of_shards_is_refused(original, tmp_path):
    save(tmp_path, as_bitmask(original.state_dict(), [UP]), shards=2)
    index = tmp_path / "model.safetensors.index.json"
    shard_of = json.loads(index.read_text())["weight_map"]
    for shard, kind, mention in [
        ("part-0.safetensors", ValueError, "part-0.safetensors: tensor 'lost' is missing"),
        ("part-9.safetensors", FileNotFoundError, "part-9.safetensors: is missing"),
        ("../part-0.safetensors", ValueError, "beside the index"),
    ]:
        index.write_text(json.dumps({"weight_map": shard_of | {"lost": shard}}))
        assert_refused(tmp_path, "'lost'", mention, kind=kind)
    index.write_text('{"weight_map": {"a')
    assert_refused(tmp_path, index, "truncated")
    index.unlink()
    assert_refused(tmp_path, "part-0", "part-1", index.name)


def test_pickles_are_never_read(original, tmp_path):
    file = tmp_path / "pytorch_model.bin"
    torch.save(as_portable(original.state_dict(), [UP]), file)
    assert_refused(tmp_path, tmp_path, "pickles", kind=FileNotFoundError)
    assert_refused(file, file, "not a safetensors file")
    assert_refused(tmp_path / "absent", "absent", kind=FileNotFoundError)
