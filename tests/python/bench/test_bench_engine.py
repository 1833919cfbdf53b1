"""The benchmark's twelve attention shapes, and its cases for what each option costs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import on_each_device

from skiptile import bench
from skiptile.bench import attention_options as options
from skiptile.bench import attention_shapes as shapes
from skiptile.bench.attention_shapes import Shape
from skiptile.bench.case import OWN_DENSE, OWN_DENSE_RATE, Case, Method, Workload

SMALL = Shape(2, 128, 128, 4, 2, 64)
CAUSAL = replace(SMALL, causal=True)
assert_close = partial(torch.testing.assert_close, rtol=0.02, atol=0.03)


@pytest.fixture(autouse=True)
def seeded_with_few_layers(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(shapes, "_MAX_LAYERS", 3)


def flops_seen(workload):
    """With equal logits, a row's log-sum-exp is the logarithm of its number of keys."""
    q, *others = workload.run.args
    _, lse = workload.run.func(0 * q, *others, **workload.run.keywords, return_lse=True)
    return 4 * q.shape[-1] * int(lse.exp().round().sum())


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_each_shapes_baselines_compute_what_skiptile_does(name):
    full = shapes.SHAPES[name]
    shape = replace(full, batch=2, queries=-(-full.queries // 256), keys=full.keys // 256)
    workload = shapes.dense("cpu", shape)
    expected = workload.run()
    assert_close(workload.baselines["SDPA"](), expected)
    if full.queries == 1:
        folded = workload.baselines["SDPA, folded heads"]()
        assert_close([out.transpose(1, 2).reshape(expected[0].shape) for out in folded], expected)
    else:
        assert workload.flops == flops_seen(workload)


def test_the_twelve_shapes_are_one_group():
    cases = bench.select("cuda", ["dense shape"])
    assert len(cases) == 12
    (group,) = {case.group for case in cases}
    assert [case.name for case in bench.select("cuda", []) if case.group == group] == [
        case.name for case in cases
    ]
    rotated = [case.variant for case in cases if case.method is Method.ROTATED]
    assert rotated == ["shape decode one", "shape decode many"]


def test_decoding_reads_more_than_the_cache_holds(monkeypatch):
    shape = replace(SMALL, queries=1)
    kv_bytes = sum(x.nbytes for x in shape.inputs("cpu")[1:])
    monkeypatch.setattr(bench.data, "beyond_cpu_cache", lambda: kv_bytes)
    workload = shapes.dense("cpu", shape)
    first, second = workload.run()
    assert workload.calls == 2
    assert not torch.allclose(first, second)


@on_each_device
@pytest.mark.parametrize(
    "build",
    [
        partial(options.paged, shape=CAUSAL),
        partial(options.paged, shape=replace(SMALL, queries=1)),
        partial(options.padding_mask, shape=SMALL, real_keys=70),
        partial(options.low_logits, shape=SMALL),
    ],
    ids=["paged prefill", "paged decode", "padding", "low logits"],
)
def test_plain_dense_computes_the_same(device, build):
    workload = build(device)
    assert_close(workload.baselines[OWN_DENSE](), workload.run())


@pytest.mark.parametrize(
    "build",
    [
        partial(options.paged, shape=CAUSAL),
        partial(options.varlen, shape=CAUSAL, lengths=[300, 1, 40, 170]),
        partial(options.window, shape=CAUSAL, size=20),
        partial(options.padding_mask, shape=SMALL, real_keys=70),
        partial(options.causal_chunk, shape=replace(SMALL, queries=30)),
        partial(options.block_sparse, shape=SMALL, block_size=64, density=0.3),
    ],
    ids=lambda build: build.func.__name__,
)
def test_flops_count_the_pairs_that_are_seen(build):
    workload = build("cpu")
    assert workload.flops == flops_seen(workload)
    if workload.dense_flops:
        dense = replace(workload, run=workload.baselines[OWN_DENSE])
        assert workload.dense_flops == flops_seen(dense)


def test_pages_are_shuffled():
    table = options.paged("cpu", CAUSAL).run.args[3]
    assert (table.diff() == 1).sum() < table.numel() // 4


@pytest.mark.parametrize(
    ("build", "mean", "deviation"), [(options.low_logits, -25, 1), (options.large_logits, 0, 16)]
)
def test_the_logits_are_as_the_names_say(build, mean, deviation):
    q, k, _ = build("cpu", SMALL).run.args
    logits = q[0, :, 0] @ k[0, :, 0].T / SMALL.head_dim**0.5
    assert float(logits.mean()) == pytest.approx(mean, abs=0.1 * deviation)
    assert float(logits.std()) == pytest.approx(deviation, rel=0.1)


def test_every_option_builds_on_the_cpu_beside_dense():
    cases = bench.select("cpu", ["option"])
    assert [case.name for case in cases] == [case.name for case in bench.select("cuda", ["option"])]
    for case in cases:
        assert list(case.build().baselines) == [OWN_DENSE]


def test_less_work_is_also_compared_by_rate(monkeypatch):
    workload = Workload("4", "out=", lambda: 1.0, {OWN_DENSE: lambda: 9.0}, flops=1, dense_flops=10)
    monkeypatch.setattr(bench.Timer, "_times", lambda _, call, *arguments: [call()])
    case = Case("a", "case", lambda: workload, Method.ALTERNATING)
    result = bench.measure(case, bench.Timer("cpu"))
    assert result.speed_over_baselines == {OWN_DENSE: 9, OWN_DENSE_RATE: 0.9}
    assert result.speed_over_pytorch is None
    assert bench.measure(case, bench.Timer("cpu"), ["skiptile"]).baselines == {}


@on_each_device
def test_the_merge_baseline_computes_what_skiptile_does(device):
    workload = bench.attention.merge(device, 50, 2, 64)
    assert_close(workload.baselines["lerp"](), tuple(workload.run()))
