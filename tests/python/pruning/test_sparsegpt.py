"""One weight, then a chain of blocks."""

import itertools

import pytest
import torch
import transformers
from checkpoint_helpers import WORDS, projections, tiny_llama

from skiptile import sparse24
from skiptile._tools.errors import UsageError
from skiptile.pruning import blockwise, samples, sparsegpt
from skiptile.pruning.blocks import Chain

WINDOWS = torch.randint(len(WORDS), (6, 32), generator=torch.Generator().manual_seed(0))


def untracked(items, label):
    return items


def layer_and_inputs(columns):
    """The channels are correlated, and of very different sizes."""
    torch.manual_seed(0)
    x = torch.randn(400, 16) @ torch.randn(16, columns) + torch.randn(400, columns)
    return torch.randn(6, columns), x * torch.randn(columns).exp()


def damped(gram):
    return (gram + sparsegpt._DAMPING * gram.diag().diag()).double()


def least_squares(row, kept, hessian):
    best = torch.zeros_like(row)
    best[kept] = torch.linalg.solve(hessian[kept][:, kept], (hessian @ row)[kept])
    return best


def cost(change, hessian):
    return (change.double() @ hessian * change).sum().item()


def test_one_group_gets_the_best_of_its_six_pairs():
    weight, x = layer_and_inputs(4)
    hessian = damped(x.T @ x)
    pruned, _ = sparsegpt.prune(weight, x.T @ x)
    for row, found in zip(weight.double(), pruned.double(), strict=True):
        pairs = itertools.combinations(range(4), 2)
        options = [least_squares(row, list(pair), hessian) for pair in pairs]
        best = min(options, key=lambda option: cost(option - row, hessian))
        torch.testing.assert_close(found, best, rtol=1e-4, atol=1e-5)


def test_kept_weights_make_up_for_the_dropped(monkeypatch):
    weight, x = layer_and_inputs(140)  # a panel and a part of one
    hessian = damped(x.T @ x)
    pruned, kept = sparsegpt.prune(weight, x.T @ x)
    assert (kept.view(-1, 4).sum(dim=1) == 2).all()
    assert torch.equal(pruned != 0, kept)
    best = torch.stack(
        [least_squares(*row, hessian) for row in zip(weight.double(), kept, strict=True)]
    )
    assert cost(pruned - weight, hessian) < 1.01 * cost(best - weight, hessian)
    wanda = sparse24.prune(weight, weight.abs() * x.norm(dim=0))
    assert cost(pruned - weight, hessian) < 0.4 * cost(wanda - weight, hessian)

    monkeypatch.setattr(sparsegpt, "_PANEL", 4)
    torch.testing.assert_close(sparsegpt.prune(weight, x.T @ x), (pruned, kept))


@pytest.mark.parametrize("silent", [slice(0), slice(3, 9), slice(None)])
def test_a_sparse_weight_is_kept_whatever_the_inputs_lack(silent):
    weight, x = layer_and_inputs(16)
    weight, x = sparse24.prune(weight), x[:3]  # fewer tokens than channels
    x[:, silent] = 0
    torch.testing.assert_close(sparsegpt.prune(weight, x.T @ x)[0], weight)


def pruned_state(model, epochs):
    layers = projections(model)
    options = {"epochs": epochs, "dtype": torch.float32, "device": "cpu", "track": untracked}
    return dict(blockwise.prune(model, Chain(model, layers), layers, WINDOWS, **options))


@torch.no_grad()
def error(model, state):
    pruned = torch.func.functional_call(model, state, (WINDOWS,))
    return (pruned.logits - model(WINDOWS).logits).square().mean()


@torch.no_grad()
def test_a_block_is_pruned_on_the_outputs_of_the_pruned_blocks_before():
    model = tiny_llama()
    state = pruned_state(model, epochs=0)
    model.load_state_dict({name: state[name] for name in state if ".0." in name}, strict=False)
    name, inputs = "model.layers.1.mlp.down_proj", []
    layer = model.get_submodule(name)
    layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments[0]))
    model(WINDOWS)
    x = torch.cat(inputs)
    expected, _ = sparsegpt.prune(layer.weight, x.T @ x)
    torch.testing.assert_close(state[f"{name}.weight"], expected, rtol=1e-3, atol=1e-4)


def test_the_refit_lowers_the_error_and_leaves_the_model_alone():
    model = tiny_llama()
    one_shot, refitted = pruned_state(model, epochs=0), pruned_state(model, epochs=8)
    torch.testing.assert_close(model.state_dict(), tiny_llama().state_dict(), rtol=0, atol=0)
    assert error(model, refitted) < 0.7 * error(model, one_shot)
    first = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(refitted[first] == 0, one_shot[first] == 0)
    for name in ("model.layers.1.input_layernorm.weight", "model.layers.1.self_attn.o_proj.bias"):
        assert not torch.equal(refitted[name], model.get_parameter(name))


def tiny(kind, **changes):
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, **sizes, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, [name for name, one in model.named_modules() if type(one) is torch.nn.Linear]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"intermediate_size": 8, "num_key_value_heads": 1, "sliding_window": 4}),
        ("bloom", {}),  # its blocks return tuples
    ],
)
@torch.no_grad()
def test_blocks_run_alone_as_they_do_in_the_model(kind, changes):
    model, layers = tiny(kind, **changes)
    chain, outputs = Chain(model, layers), []
    window = chain.window(WINDOWS[0])
    hidden = window.hidden
    for block, call in zip(chain.blocks.values(), window.calls, strict=True):
        hidden = call.run(block, hidden)
    block.register_forward_hook(lambda block, inputs, output: outputs.append(output[0]))
    model(WINDOWS[:1])
    torch.testing.assert_close(hidden[0], outputs[0].squeeze(0))


def rescale_between(model):
    model.model.layers[0].register_forward_hook(lambda block, inputs, output: 2 * output)


def leave_aside(model):
    aside = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: aside.append(output))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: aside.pop() if aside else None)


def need_what_was_left_aside(model):
    aside = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: aside.append(output))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: aside.pop())


def stop_early(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (rescale_between, "the input of model.layers.1 is not the output of the block before"),
        (leave_aside, "model.layers.1 needs more than"),
        (need_what_was_left_aside, "model.layers.1 needs more than"),
        (stop_early, "does not call each block once"),
    ],
)
def test_what_is_no_chain_is_refused_by_name(change, message):
    model = tiny_llama()
    change(model)
    with pytest.raises(UsageError, match=f"LlamaForCausalLM.*{message}"):
        Chain(model, projections(model))


@torch.no_grad()
def test_samples_follow_the_model_whatever_its_settings():
    model = tiny_llama()
    model.generation_config.update(do_sample=True, temperature=0.01, suppress_tokens=[0, 1, 2, 3])
    tokens = samples.draw(model, 5, 1999, 2, untracked)
    assert len(tokens) == 1999
    assert (tokens[::2] == 5).all()
    shares = tokens[1::2].bincount(minlength=len(WORDS)) / 999
    expected = model(tokens[None, :1]).logits[0, 0].softmax(dim=0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.05)
