"""Inputs that trip clustering, and arguments that are refused."""

import numpy as np
import pytest
import torch
from adaptive_helpers import clustered, errors_of, with_choice
from helpers import assert_same_bits, on, raises

from skiptile import adaptive, attention

OPERATION = "adaptive.attention"
BUDGETS = [{"density": 0.1}, {"tolerance": 0.05}]


def small():
    return clustered(2048, 8192, heads=1, kv_heads=1, head_dim=16, value_dim=8)


def test_a_budget_that_rounds_to_no_block_takes_one_for_each_tile():
    q, k, v = clustered(300, 2048)
    out, densities, (_, _, taken) = with_choice(q, k, v, 1e-9)
    assert (taken.sum(axis=-1) == 1).all()
    assert densities.item() == 64 / 2048
    assert errors_of(out, q, k, v)[0] < 0.5


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("value", [0, 1.5])
def test_all_keys_equal(budget, value):
    q, k, v = small()
    k.fill_(value)
    out, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert errors_of(out, q, k, v)[0] < 1e-4
    assert report.density.item() == pytest.approx(budget.get("density", 64 / 8192), rel=0.01)


def test_a_hundred_distinct_keys_repeated():
    q, k, v = small()
    picks = np.random.randint(100, size=8192)
    k, v = k[:, picks], v[:, picks]
    out, report = adaptive.attention(q, k, v, tolerance=0.02, return_report=True)
    assert errors_of(out, q, k, v)[0] <= 0.02
    assert report.density.item() < 0.5


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("text_tokens", [1, 5, 77])
def test_a_few_text_tokens_that_every_query_attends_to(budget, text_tokens):
    q, k, v = small()
    q[..., 0], k[..., 0] = 4, 0
    k[:, -text_tokens:, :, 0] = 12
    v[:, -text_tokens:] += 3
    out, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert errors_of(out, q, k, v)[0] <= 0.05
    assert report.density.item() <= 0.2


@pytest.mark.parametrize("budget", BUDGETS)
def test_queries_that_are_not_finite_spoil_only_their_rows(budget):
    q, k, v = small()
    q[:, :200:2], q[:, 1:200:2] = torch.nan, torch.inf
    out, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert out[:, :200].isnan().all()
    (error,) = errors_of(out[:, 200:], q[:, 200:], k, v)
    assert error < 0.1
    assert report.density.item() < 0.9
    assert report.error.item() == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_real_nan_reaches_what_it_does_in_dense_attention(budget, name):
    q, k, v = clustered(2048, 8192, head_dim=16, value_dim=8)
    {"k": k, "v": v}[name][0, 77, 0, 3] = torch.nan
    out = adaptive.attention(q, k, v, **budget)
    assert torch.equal(out.isnan(), attention.dense(q, k, v).isnan())
    assert errors_of(*(x[:, :, 1:] for x in (out, q, k, v)))[0] < 0.1


@pytest.mark.parametrize(("keys", "values", "scale"), [(1, 1, 3e7), (1e15, 1, 1), (1, 1e25, None)])
def test_a_tolerance_holds_at_extreme_sizes(keys, values, scale):
    q, k, v = small()
    k, v = k * keys, v * values
    out = adaptive.attention(q, k, v, scale=scale)
    assert errors_of(out, q, k, v, scale=scale)[0] <= 0.05


@pytest.mark.parametrize("shape", [(0, 9, 2), (2, 0, 2), (2, 9, 0)])
def test_empty_queries(shape):
    k = torch.zeros(shape[0], 2048, 2, 8)
    out, report = adaptive.attention(torch.zeros(*shape, 8), k, k, density=0.5, return_report=True)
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
def test_a_gpu_is_refused(device):
    q, k, v = (x.to(device, torch.bfloat16) for x in clustered(5, 64))
    with raises(ValueError, OPERATION, "CPU"):
        adaptive.attention(q, k, v)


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
