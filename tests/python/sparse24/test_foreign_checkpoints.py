"""sparse24.load on checkpoints as other tools write them."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from checkpoint_helpers import (
    FP8,
    as_portable,
    assert_same_tensors,
    in_fp8,
    projections,
    pruned_,
    save,
    tiny_llama,
)
from torch import nn

from skiptile import sparse24

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def original():
    return pruned_(tiny_llama())


def loaded(folder, state):
    model = tiny_llama(seed=1)
    sparse24.load(model, save(folder, state))
    return model.state_dict()


def assert_refused(folder, state, *mentions):
    with pytest.raises(ValueError, match="".join(f"(?=.*{re.escape(one)})" for one in mentions)):
        loaded(folder, state)


def test_scales_for_an_fp8_cache_change_nothing(original, tmp_path):
    state = in_fp8(original.state_dict(), projections(original))
    names = ["k_scale", "v_scale", "kv_scale", "k_zero_point", "v_proj.v_scale", "q_scale"]
    extra = {f"model.layers.0.self_attn.{name}": torch.tensor(0.5) for name in names}
    extra[f"{DOWN}.weight_zero_point"] = torch.zeros(32, 1, dtype=FP8)
    assert_same_tensors(loaded(tmp_path / "with", state | extra), loaded(tmp_path / "bare", state))
    extra[f"{DOWN}.weight_zero_point"] = torch.ones(32, 1, dtype=FP8)
    assert_refused(tmp_path, state | extra, "weight_zero_point", "symmetric")


def test_a_models_own_k_scale_is_loaded(tmp_path):
    model = nn.ParameterDict({"k_scale": torch.zeros(2)})
    sparse24.load(model, save(tmp_path, {"k_scale": torch.tensor([3.0, 4.0])}))
    assert model.k_scale.tolist() == [3, 4]


def as_sparse_bitmask(state, release):
    """0.8 compresses every tensor. 0.9 compresses weights alone, and drops that word."""
    stored = {}
    for name, tensor in state.items():
        if release == "0.9" and not name.endswith(".weight"):
            stored[name] = tensor
            continue
        prefix = name.removesuffix(".weight") if release == "0.9" else name
        kept = tensor.float() != 0
        counts = kept.sum(-1)
        stored |= {
            f"{prefix}.shape": torch.tensor(tensor.shape),
            f"{prefix}.compressed": tensor.float()[kept].to(tensor.dtype),
            f"{prefix}.bitmask": torch.from_numpy(np.packbits(kept.numpy(), -1, "little")),
            f"{prefix}.row_offsets": counts.cumsum(0) - counts,
        }
    return stored


@pytest.mark.parametrize("release", ["0.8", "0.9"])
def test_sparse_bitmask_loads_as_the_dense_file_does(original, tmp_path, release):
    state = in_fp8(original.state_dict(), ["model.layers.0.mlp.up_proj"])
    state[f"{DOWN}.weight"] = state[f"{DOWN}.weight"].triu(5)  # groups of none or one, too
    actual = loaded(tmp_path / "bitmask", as_sparse_bitmask(state, release))
    assert {f"{name}.meta" for name in projections(original)} <= actual.keys()
    assert_same_tensors(actual, loaded(tmp_path / "dense", state))


@pytest.mark.parametrize(
    ("name", "change", "mention"),
    [
        ("row_offsets", None, "missing"),
        ("row_offsets", lambda offsets: offsets.flip(0), "does not agree"),
        ("compressed", lambda values: values[1:], "keeps 704"),
        ("shape", lambda shape: shape.flip(0), "[44, 32]"),
        ("shape", lambda shape: -shape, "sizes"),
        ("bitmask", lambda bitmask: bitmask.int(), "uint8"),
    ],
)
def test_a_bad_part_of_sparse_bitmask_is_named(original, tmp_path, name, change, mention):
    state, name = as_sparse_bitmask(original.state_dict(), "0.9"), f"{DOWN}.{name}"
    tensor = state.pop(name)
    assert_refused(tmp_path, state | ({name: change(tensor)} if change else {}), name, mention)


TEXT = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def qwen_vl():
    """Its stored names differ from its modules'."""
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size"], 16)
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=sizes | {"depth": 1, "num_heads": 2, "patch_size": 2},
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def mixtral():
    """Its experts are stored apart. With eleven, the order of their names is not their own."""
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=11))


@pytest.mark.parametrize("saved", ["dense", "converted"])
@pytest.mark.parametrize("build", [qwen_vl, mixtral])
def test_what_save_pretrained_renames_or_splits_loads(tmp_path, build, saved):
    source, model = pruned_(build()), build()
    if saved == "dense":
        source.save_pretrained(tmp_path)
    converted = sparse24.convert(source).converted
    if saved == "converted":
        source.save_pretrained(tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert stored.keys() - source.state_dict().keys() - model.state_dict().keys()
    assert sparse24.load(model, tmp_path).converted == converted != []
    assert_same_tensors(model.state_dict(), source.state_dict())


def test_a_file_under_the_modules_own_names_is_taken_as_it_is(tmp_path):
    source, model = pruned_(mixtral()), mixtral()
    state = as_portable(source.state_dict(), projections(source))
    sparse24.load(model, save(tmp_path, state))
    assert_same_tensors(model.state_dict(), state)


@pytest.mark.parametrize("lost", ["3.w1", "3.w2"])
def test_a_missing_expert_is_named(tmp_path, lost):
    mixtral().save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del state[f"model.layers.0.block_sparse_moe.experts.{lost}.weight"]
    with pytest.raises(ValueError, match=r"model\.safetensors: tensor '.*experts\.0\.w"):
        sparse24.load(mixtral(), save(tmp_path / "damaged", state))


def test_one_tensor_under_two_names_is_refused(original, tmp_path):
    state = original.state_dict() | {"norm.weight": torch.zeros(32)}
    assert_refused(tmp_path, state, "'norm.weight'", "both", "'model.norm.weight'")
