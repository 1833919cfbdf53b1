"""PEFT's LoRA on 2:4 layers."""

import peft
import pytest
import torch
from checkpoint_helpers import FP8, logits, projections, pruned_, tiny_llama
from helpers import on_each_device

from skiptile import sparse24


def adapted(model, **options):
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def converted(dtype=torch.float32):
    model = pruned_(tiny_llama(dtype=dtype))
    assert sparse24.convert(model).converted == projections(model)
    return model


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """A folder with a LoRA, and the logits that it gives on dense layers."""
    folder, model = tmp_path_factory.mktemp("lora"), adapted(pruned_(tiny_llama()))
    model.save_pretrained(folder)
    assert (logits(model) - logits(converted())).abs().max() > 0.5
    return folder, logits(model)


@on_each_device
@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_a_lora_loads_onto_converted_layers(device, adapter, loader):
    folder, expected = adapter
    model = converted().to(device, torch.float32 if device == "cpu" else torch.float16)
    if loader == "peft":
        model = peft.PeftModel.from_pretrained(model, folder)
    else:
        model.load_adapter(folder)
    bases = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
    assert [type(base) for base in bases] == [sparse24.SparseLinear] * 14
    tolerance = 1e-4 if device == "cpu" else 0.05
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=tolerance)


def test_a_lora_can_be_taken_off_but_not_merged(adapter):
    folder, expected = adapter
    model = peft.PeftModel.from_pretrained(converted(), folder)
    for safe in (False, True):
        with pytest.raises(AttributeError, match=r"SparseLinear.*dense weight.*unmerged"):
            model.merge_and_unload(safe_merge=safe)
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)
    assert torch.equal(logits(model.unload()), logits(converted()))


def test_a_lora_beside_an_fp8_layer_is_not_rounded_to_fp8():
    weight = sparse24.prune(torch.randn(8, 8)).to(FP8)
    layer = sparse24.SparseLinear.from_weight(weight, torch.randn(8))
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model, x = peft.inject_adapter_in_model(config, torch.nn.Sequential(layer)), torch.randn(3, 8)
    with torch.no_grad():
        expected = layer(x) + x @ model[0].get_delta_weight("default").T
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.T,
        lambda weight: weight * 2,
        lambda weight: torch.ones(8) @ weight,
        lambda weight: torch.nn.functional.linear(torch.ones(8), weight),
    ],
)
def test_only_an_adapted_layer_has_a_weight_and_that_has_no_elements(use):
    layer = sparse24.SparseLinear(8, 4, dtype=torch.float16)
    assert not isinstance(layer, torch.nn.Linear)
    assert not hasattr(layer, "weight")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), torch.nn.Sequential(layer))
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((4, 8), torch.float16, "cpu")
    with pytest.raises(AttributeError, match=r"SparseLinear.*dense weight.*skip"):
        use(weight)


def test_transformers_does_not_initialise_a_converted_layer():
    model = converted()
    expected = logits(model)
    model.init_weights()
    assert torch.equal(logits(model), expected)
