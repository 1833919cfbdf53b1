"""2:4 folders through transformers' from_pretrained and save_pretrained."""

import importlib
import json
import re
import sys

import pytest
import safetensors.torch
import torch
import transformers
from checkpoint_helpers import (
    FP8,
    as_portable,
    assert_same_tensors,
    in_fp8,
    logits,
    projections,
    pruned_,
    save,
    tiny_llama,
)
from helpers import on_each_device
from torch.utils._python_dispatch import TorchDispatchMode

from skiptile import sparse24
from skiptile._after_import import after_import

DOWN = "model.layers.1.mlp.down_proj"
RECORD = {"quant_method": "skiptile", "version": 1, "source": "someone/model", "method": "wanda"}
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def original():
    return pruned_(tiny_llama())


def write(folder, model, state=None, shards=1, metadata=None, **changes):
    layers = projections(model)
    save(folder, state or as_portable(model.state_dict(), layers), shards, metadata)
    for index in folder.glob("*.index.json"):  # transformers needs this entry
        index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {}}))
    config = model.config.to_dict() | {
        "architectures": [type(model).__name__],
        "quantization_config": RECORD | {"layers": layers} | changes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def sparse_layers(model):
    return [name for name, one in model.named_modules() if isinstance(one, sparse24.SparseLinear)]


def generated(model):
    prompt = torch.tensor([[3, 4, 5]], device=model.device)
    return model.generate(prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False).tolist()


def assert_refused(folder, *mentions, **arguments):
    with pytest.raises(ValueError, match="".join(f"(?=.*{re.escape(one)})" for one in mentions)):
        from_pretrained(folder, **arguments)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_folder_loads_and_is_written_back(original, tmp_path, shards):
    folder = write(tmp_path / "first", original, shards=shards)
    model, outcome = from_pretrained(folder, output_loading_info=True)
    assert not any(outcome.values())
    assert sparse_layers(model) == projections(original)
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(logits(model), logits(original))

    model.save_pretrained(tmp_path / "second", max_shard_size="1GB" if shards == 1 else "10KB")
    config = json.loads((tmp_path / "second/config.json").read_text())
    assert config["quantization_config"] == RECORD | {"layers": projections(original)}
    again = from_pretrained(tmp_path / "second")
    assert_same_tensors(again.state_dict(), as_portable(original.state_dict(), projections(model)))
    assert generated(again) == generated(model) == generated(original)
    assert sparse24.load(tiny_llama(seed=1), tmp_path / "second").converted == projections(model)


@on_each_device
def test_it_takes_a_dtype_and_moves_to_a_device(device, original, tmp_path):
    model = from_pretrained(write(tmp_path, original), dtype=torch.float16).to(device)
    assert model.get_submodule(DOWN).dtype == torch.float16
    torch.testing.assert_close(logits(model), logits(original), rtol=0, atol=0.05)


@on_each_device
def test_it_loads_straight_onto_a_device(device, original, tmp_path):
    model = from_pretrained(write(tmp_path, original), dtype=torch.float16, device_map=device)
    assert model.get_submodule(DOWN).device.type == device
    torch.testing.assert_close(logits(model), logits(original), rtol=0, atol=0.05)


def test_no_dense_weight_is_ever_made(original, tmp_path):
    shapes = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    folder = write(tmp_path, original)
    with Watching():
        from_pretrained(folder)
    assert (32, 22) in shapes
    assert not shapes & {(32, 44), (44, 32), (32, 32)}


def test_a_tied_head_and_fp8_weights_survive_both_ways(tmp_path):
    tied = pruned_(tiny_llama(tie_word_embeddings=True))
    state = as_portable(in_fp8(tied.state_dict(), [DOWN]), projections(tied))
    state[f"{DOWN}.scale"] = state.pop(f"{DOWN}.weight_scale")[:, 0]
    del state["lm_head.weight"]
    model = from_pretrained(write(tmp_path / "first", tied, state))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.get_submodule(DOWN).dtype == FP8
    model.save_pretrained(tmp_path / "second")
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "second/model.safetensors"), state)


def test_a_class_with_another_head_or_none_loads(original, tmp_path):
    folder, tokens = write(tmp_path / "first", original), torch.tensor([[3, 4, 5]])
    transformers.AutoModel.from_pretrained(folder).save_pretrained(tmp_path / "bare")
    for model in (
        transformers.AutoModel.from_pretrained(tmp_path / "bare"),
        transformers.AutoModelForSequenceClassification.from_pretrained(folder).model,
    ):
        assert sparse_layers(model) == projections(original.model)
        with torch.no_grad():
            torch.testing.assert_close(model(tokens)[0], original.model(tokens)[0])


@pytest.mark.parametrize(
    ("name", "change", "mention"),
    [
        (f"{DOWN}.meta", lambda meta: meta | 0xF0, "nibble 15 at row 0, column 4"),
        (f"{DOWN}.meta", lambda meta: meta.long(), "int64"),
        (f"{DOWN}.meta", None, "missing"),
        (f"{DOWN}.values", None, "missing"),
        (f"{DOWN}.values", lambda values: values[:, :20], "[32, 44]"),
        (f"{DOWN}.values", lambda values: values.to(FP8), f"{DOWN}.scale"),
        ("model.norm.weight", None, "missing"),
        ("model.norm.weight", lambda weight: weight[:5], "[32]"),
        ("lm_head.weight", lambda weight: weight.to(FP8), "float8"),
    ],
)
def test_a_bad_tensor_is_named(original, tmp_path, name, change, mention):
    state = as_portable(original.state_dict(), projections(original))
    tensor = state.pop(name)
    if change:
        state[name] = change(tensor).contiguous()
    assert_refused(write(tmp_path, original, state), str(tmp_path), f"'{name}'", mention)


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [
        ({"version": 2}, ["config.json", "version 2", "upgrade"]),
        ({"version": None}, ["config.json", "no version"]),
        ({"layers": DOWN}, ["config.json", "list of names"]),
        ({"layers": ["lm_head"]}, ["'lm_head.weight'", "is dense"]),
        ({"metadata": {"skiptile.sparse24.version": "2"}}, ["model.safetensors", "upgrade"]),
    ],
)
def test_a_bad_record_is_named(original, tmp_path, changes, mentions):
    assert_refused(write(tmp_path, original, **changes), *mentions)


def test_offloading_is_refused(original, tmp_path):
    devices = {"model": "disk", "lm_head": "cpu"}
    assert_refused(write(tmp_path, original), "offloaded", device_map=devices)


def test_accelerate_is_not_needed(original, tmp_path, monkeypatch):
    for name in {"accelerate", *(name for name in sys.modules if name.startswith("accelerate."))}:
        monkeypatch.setitem(sys.modules, name, None)  # makes importing it fail
    assert generated(from_pretrained(write(tmp_path, original))) == generated(original)


def test_the_order_of_imports_does_not_matter(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("registry = []")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    after_import("watched", lambda module: module.registry.append("before"))
    assert importlib.util.find_spec("watched")  # which does not import it
    watched = importlib.import_module("watched")
    after_import("watched", lambda module: module.registry.append("after"))
    assert sys.modules.pop("watched").registry == ["before", "after"]
    assert type(watched.__loader__) is importlib.machinery.SourceFileLoader
