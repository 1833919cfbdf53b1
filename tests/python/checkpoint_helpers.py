"""Small models, and checkpoints in each format, made without the code under test."""

import json

import safetensors.torch
import torch
import transformers

from skiptile import sparse24

FP8 = torch.float8_e4m3fn
WORDS = ["fog", "ferry", "pier", "horn", "café", "hen", "cliff", "noon"]


def pruned_(model):
    """The model, with each linear layer but the output head made 2:4."""
    with torch.no_grad():
        for name, layer in model.named_modules():
            is_linear = isinstance(layer, torch.nn.Linear) and layer.in_features % 4 == 0
            if is_linear and name != "lm_head":
                layer.weight.copy_(sparse24.prune(layer.weight))
    return model


def llama_config(**changes):
    return transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=44,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=64,
        initializer_range=0.2,
        attention_bias=True,
        **changes,
    )


def tiny_llama(seed=0, dtype=torch.float32, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(llama_config(**changes), dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model.eval()


def projections(model):
    return [name for name, _ in model.named_modules() if name.endswith("_proj")]


@torch.no_grad()
def logits(model):
    tokens = torch.arange(12, device=model.device) ** 2 % len(WORDS)
    return model(tokens[None]).logits.float().cpu()


def as_portable(state, layers):
    state = dict(state)
    for layer in layers:
        pair = sparse24.compress(state.pop(f"{layer}.weight"))
        state[f"{layer}.values"], state[f"{layer}.meta"] = pair
    return state


def as_bitmask(state, layers):
    state = dict(state)
    for layer in layers:
        weight = state.pop(f"{layer}.weight")
        rows, columns = weight.shape
        groups = weight.float().abs().view(rows, -1, 4)
        kept = torch.zeros_like(groups, dtype=torch.bool).scatter(2, groups.topk(2).indices, True)
        kept = kept.view(rows, columns)
        bitmask = torch.zeros(rows, (columns + 7) // 8, dtype=torch.uint8)
        for column in range(columns):
            bitmask[:, column // 8] |= kept[:, column].to(torch.uint8) << column % 8
        state[f"{layer}.shape"] = torch.tensor([[rows], [columns]])
        state[f"{layer}.compressed"] = weight.float()[kept].view(rows, -1).to(weight.dtype)
        state[f"{layer}.bitmask"] = bitmask
    return state


def as_dense(state, layers):
    """Pruned by a product with a mask, which leaves -0."""
    weights = {f"{layer}.weight": state[f"{layer}.weight"] for layer in layers}
    return state | {
        name: torch.where(weight.float() == 0, -0.0, weight.float()).to(weight.dtype)
        for name, weight in weights.items()
    }


FORMATS = {"portable": as_portable, "bitmask": as_bitmask, "dense": as_dense}


def in_fp8(state, layers):
    """As compressed-tensors quantises, with a scale for each row."""
    state = dict(state)
    for layer in layers:
        weight = state[f"{layer}.weight"].float()
        scale = weight.abs().amax(dim=1, keepdim=True) / 448
        state[f"{layer}.weight"], state[f"{layer}.weight_scale"] = (weight / scale).to(FP8), scale
    return state


def save(folder, state, shards=1, metadata=None):
    """Dealing the tensors out in turn parts those of one weight."""
    folder.mkdir(exist_ok=True)
    if shards == 1:
        safetensors.torch.save_file(state, folder / "model.safetensors", metadata)
        return folder
    shard_of = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(state)}
    for shard in set(shard_of.values()):
        part = {name: state[name] for name in state if shard_of[name] == shard}
        safetensors.torch.save_file(part, folder / shard, metadata)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


def assert_same_tensors(actual, expected):
    def described(state):
        return {
            name: (tensor.dtype, tensor.shape, tensor.cpu().flatten().view(torch.uint8).tolist())
            for name, tensor in state.items()
        }

    assert described(actual) == described(expected)
