"""Inputs that trip clustering, and arguments that are refused."""

import numpy as np
import pytest
import torch
from adaptive_helpers import clustered, errors_of, moved, with_choice, worth_choosing
from helpers import assert_same_bits, on, on_each_device, raises

import skiptile
from skiptile import adaptive, attention

OPERATION = "adaptive.attention"
BUDGETS = [{"density": 0.1}, {"tolerance": 0.05}]


@on_each_device
def test_a_budget_that_rounds_to_no_block_takes_one_for_each_tile(device):
    q, k, v = moved(device, clustered(300, 2048))
    out, densities, (_, _, taken) = with_choice(q, k, v, 1e-9)
    assert (taken.sum(axis=-1) == 1).all()
    assert densities.item() == 64 / 2048
    assert errors_of(out, q, k, v)[0] < 0.5


@on_each_device
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("value", [0, 1.5])
def test_all_keys_equal(device, budget, value):
    q, k, v = worth_choosing(device)
    k.fill_(value)
    out, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert errors_of(out, q, k, v)[0] < max(1e-4, torch.finfo(q.dtype).eps)
    assert report.density.item() == pytest.approx(budget.get("density", 64 / k.shape[1]), rel=0.01)


@on_each_device
def test_a_hundred_distinct_keys_repeated(device):
    q, k, v = worth_choosing(device)
    picks = np.random.randint(100, size=k.shape[1])
    k, v = k[:, picks], v[:, picks]
    out, report = adaptive.attention(q, k, v, tolerance=0.02, return_report=True)
    assert errors_of(out, q, k, v)[0] <= 1.25 * 0.02  # a tolerance is an estimate
    assert report.density.item() < 0.5


@on_each_device
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("text_tokens", [1, 5, 77])
def test_a_few_text_tokens_that_every_query_attends_to(device, budget, text_tokens):
    q, k, v = worth_choosing(device)
    q[..., 0], k[..., 0] = q.shape[-1] ** 0.5, 0
    k[:, -text_tokens:, :, 0] = 12
    v[:, -text_tokens:] += 3
    out, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert errors_of(out, q, k, v)[0] <= 0.05
    assert report.density.item() <= 0.2


@on_each_device
@pytest.mark.parametrize("budget", BUDGETS)
def test_queries_that_are_not_finite_spoil_only_their_rows(device, budget):
    q, k, v = worth_choosing(device)
    q[:, :200:2], q[:, 1:200:2] = torch.nan, torch.inf
    out, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert out[:, :200].isnan().all()
    (error,) = errors_of(out[:, 200:], q[:, 200:], k, v)
    assert error < 0.1
    assert report.density.item() < 0.9
    assert report.error.item() == pytest.approx(error, rel=0.25)


@on_each_device
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_real_nan_reaches_what_it_does_in_dense_attention(device, budget, name):
    q, k, v = worth_choosing(device, heads=2)
    {"k": k, "v": v}[name][0, 77, 0, 3] = torch.nan
    out = adaptive.attention(q, k, v, **budget)
    assert torch.equal(out.isnan(), attention.dense(q, k, v).isnan())
    assert errors_of(*(x[:, :, 1:] for x in (out, q, k, v)))[0] < 0.1


@on_each_device
@pytest.mark.parametrize(("keys", "values", "scale"), [(1, 1, 3e7), (1e15, 1, 1), (1, 1e25, None)])
def test_a_tolerance_holds_at_extreme_sizes(device, keys, values, scale):
    q, k, v = worth_choosing(device)
    k, v = k * keys, v * values
    out = adaptive.attention(q, k, v, scale=scale)
    assert errors_of(out, q, k, v, scale=scale)[0] <= 0.05


@on_each_device
@pytest.mark.parametrize("shape", [(0, 9, 2), (2, 0, 2), (2, 9, 0)])
def test_empty_queries(device, shape):
    k = torch.zeros(shape[0], 2048, 2, 8, device=device, dtype=torch.float16)
    out, report = adaptive.attention(k.new_zeros(*shape, 8), k, k, density=0.5, return_report=True)
    assert out.shape == (*shape, 8)
    assert report.density.tolist() == [1] * shape[0]


@pytest.mark.parametrize(
    ("arguments", "kind", "mentions"),
    [
        ({"tolerance": 0.1, "density": 0.1}, ValueError, ["tolerance", "density"]),
        ({"tolerance": 0}, ValueError, ["tolerance", 0]),
        ({"tolerance": float("nan")}, ValueError, ["tolerance", "nan"]),
        ({"density": 1.5}, ValueError, ["density", 1.5]),
        ({"density": -1}, ValueError, ["density", -1]),
        ({"density": "0.1"}, TypeError, ["density"]),
        ({"scale": float("inf")}, ValueError, ["scale"]),
        ({"mask": torch.ones(2, 1, 5, 2048, dtype=torch.bool)}, ValueError, ["mask"]),
        ({"mask": torch.ones(2, 1, 1, 2048)}, TypeError, ["mask"]),
        ({"key_lengths": torch.tensor([2048, 2049])}, ValueError, ["key_lengths", 2049]),
    ],
)
def test_bad_arguments_write_nothing(arguments, kind, mentions):
    q, k, v = clustered(5, 2048, batch=2)
    out = torch.full_like(q, 7)
    budget = {} if {"tolerance", "density"} & set(arguments) else {"density": 0.2}
    with raises(kind, OPERATION, *mentions):
        adaptive.attention(q, k, v, **budget, **arguments, out=out)
    assert (out == 7).all()


def test_the_output_may_not_overlap_an_input():
    q, k, v = clustered(5, 2048)
    with raises(ValueError, OPERATION, "out", "q"):
        adaptive.attention(q, k, v, density=0.2, out=q)


@on("cuda")
@pytest.mark.memcheck
@pytest.mark.parametrize("length", [-1, 2049])
def test_a_bad_length_on_a_gpu_is_reported(device, length):
    q, k, v = moved(device, clustered(5, 2048, batch=2))
    lengths = torch.tensor([2048, length], device=device)
    out = adaptive.attention(q, k, v, density=0.2, key_lengths=lengths)
    with raises(ValueError, OPERATION, "key_lengths[1]", length):
        skiptile.check()
    assert_same_bits(out[:1], adaptive.attention(q[:1], k[:1], v[:1], density=0.2))
    assert (out[1] == 0).all()


@pytest.mark.compile
def test_compiles_whole():
    q, k, v = clustered(200, 2048)

    def call(q, k, v):
        out, report = adaptive.attention(q, k, v, density=0.2, return_report=True)
        return out, report.density, report.error

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for result, expected in zip(compiled(q, k, v), call(q, k, v), strict=True):
        assert_same_bits(result, expected)
    written = torch.empty_like(q), torch.empty(1), torch.empty(1)
    arguments = (q, k, v, None, None, *written, None, 0.2, None)
    torch.library.opcheck(torch.ops.skiptile.adaptive_attention.default, arguments)
