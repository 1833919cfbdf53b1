"""Given its choice of blocks, the result is the reference's; and the choice keeps its promises."""

import numpy as np
import pytest
import torch
from adaptive_helpers import (
    clustered,
    errors_of,
    moved,
    on_every_kernel,
    with_choice,
    worth_choosing,
)
from helpers import (
    CPU_BACK_ENDS,
    FLOATS,
    GPU_BACK_ENDS,
    assert_same_bits,
    on,
    on_each_device,
    to_numpy,
)

from skiptile import adaptive, attention, reference


def assert_matches_reference(q, k, v, density, real=None, tile=128, **options):
    out, densities, choice = with_choice(q, k, v, density, tile=tile, **options)
    for entry, (query_order, key_order, taken) in enumerate(zip(*choice, strict=True)):
        keys = np.arange(k.shape[1]) if real is None else np.flatnonzero(real[entry])
        key_order = key_order[:, : len(keys)]
        assert (np.sort(query_order) == np.arange(q.shape[1])).all()
        assert (np.sort(key_order) == keys).all()
        assert taken.any(axis=-1).all()
        rows = np.bincount(np.arange(q.shape[1]) // tile)
        columns = np.bincount(np.arange(len(keys)) // 64, minlength=taken.shape[-1])
        ran = (taken @ columns @ rows).mean() / q.shape[1] / len(keys)
        assert densities[entry].item() == pytest.approx(ran, rel=1e-6)
        assert density - 2 / taken.size < ran <= density + 1e-6

        inputs = (to_numpy(x[entry]) for x in (q, k, v))
        expected = reference.adaptive.attention(
            *inputs, query_order, key_order, taken, tile=tile, scale=options.get("scale")
        )
        error = np.linalg.norm(out[entry].double().cpu().numpy() - expected, axis=-1)
        allowed = max(2 * torch.finfo(q.dtype).eps, 2e-5) * np.linalg.norm(expected, axis=-1)
        np.testing.assert_array_less(error, allowed)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        *((back_end, dtype) for back_end in (*CPU_BACK_ENDS, "cpu") for dtype in FLOATS),
        *(
            pytest.param(back_end, dtype, marks=pytest.mark.memcheck)
            for back_end in GPU_BACK_ENDS
            for dtype in ("bfloat16", "float16")
        ),
    ],
    indirect=["device"],
)
def test_matches_the_reference_on_counts_that_no_tile_divides(device, dtype):
    tensors = clustered(333, 2101, heads=4, head_dim=40, value_dim=24, batch=2)
    assert_matches_reference(*moved(device, tensors, dtype), 0.2)


@on_every_kernel
@pytest.mark.parametrize(
    ("queries", "head_dim", "scale"),
    [(1, 8, None), (129, 256, None), (200, 64, -0.2), (200, 64, 0.0), (200, 16, 2.0)],
)
def test_matches_the_reference_at_any_size_and_scale(device, queries, head_dim, scale):
    tensors = clustered(queries, 2048, head_dim=head_dim, value_dim=head_dim)
    assert_matches_reference(*moved(device, tensors), 0.3, scale=scale)


@on(*GPU_BACK_ENDS)
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "head_dim", "value_dim"),
    [(4500, 6200, 6, 128, 128), (2049, 4097, 2, 72, 136), (700, 12_345, 2, 192, 128)],
)
def test_matches_the_reference_over_many_jobs(device, queries, keys, heads, head_dim, value_dim):
    tensors = clustered(queries, keys, heads, 2, head_dim, value_dim)
    assert_matches_reference(*moved(device, tensors), 0.15)


@on_every_kernel
def test_very_many_queries_share_larger_tiles(device):
    tensors = clustered(131_100, 2048, heads=1, kv_heads=1, head_dim=8, value_dim=8)
    assert_matches_reference(*moved(device, tensors), 0.1, tile=256)


@on_every_kernel
@pytest.mark.memcheck
@pytest.mark.parametrize("keys", [2600, 9000])
def test_padding_that_holds_nan_is_never_read(device, keys):
    q, k, v = clustered(300, keys, batch=2)
    mask, lengths = torch.from_numpy(np.random.rand(2, keys) < 0.95), torch.tensor([keys, 2400])
    real = mask & (torch.arange(keys) < lengths[:, None])
    k[~real] = v[~real] = torch.nan
    options = {"mask": mask[:, None, None].to(device), "key_lengths": lengths.to(device)}
    assert_matches_reference(*moved(device, (q, k, v)), 0.25, real.numpy(), **options)


@on_every_kernel
@pytest.mark.memcheck
def test_strides_do_not_change_the_bits(device):
    q, k, v = moved(device, clustered(300, 2100, batch=2))
    expected, report = adaptive.attention(q, k, v, density=0.2, return_report=True)
    views = [x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for x in (q, k, v)]
    buffer = q.new_full((2, 2, 300, 70), 7.0)
    out = buffer[..., 3:67:2].transpose(1, 2)
    result, its_report = adaptive.attention(*views, density=0.2, out=out, return_report=True)
    assert result is out
    assert_same_bits(out, expected)
    torch.testing.assert_close(its_report.error, report.error, rtol=0.01, atol=0)
    out.fill_(7)
    assert (buffer == 7).all()


@on_each_device
@pytest.mark.parametrize(
    ("queries", "keys", "budget"),
    [(200, 2100, {"density": 1}), (200, 2047, {"density": 0.1}), (2048, 8191, {}), (9, 8192, {})],
)
def test_exact_calls_are_dense_attention(device, queries, keys, budget):
    q, k, v = moved(device, clustered(queries, keys, heads=1, kv_heads=1, batch=2))
    options = {"key_lengths": torch.tensor([keys, 1000], device=device), "scale": 0.1}
    out, report = adaptive.attention(q, k, v, **budget, **options, return_report=True)
    assert_same_bits(out, attention.dense(q, k, v, **options))
    assert (report.density.tolist(), report.error.tolist()) == ([1, 1], [0, 0])


@on_every_kernel
@pytest.mark.memcheck
def test_an_entry_with_few_real_keys_runs_exactly(device):
    q, k, v = moved(device, clustered(200, 2100, batch=3))
    lengths = torch.tensor([0, 2100, 70], device=device)
    out, report = adaptive.attention(q, k, v, density=0.2, key_lengths=lengths, return_report=True)
    assert report.density.tolist() == pytest.approx([1, 0.2, 1], abs=0.01)
    torch.testing.assert_close(out[::2], attention.dense(q, k, v, key_lengths=lengths)[::2])
    assert_same_bits(out[1:2], adaptive.attention(q[1:2], k[1:2], v[1:2], density=0.2))


@on_each_device
@pytest.mark.parametrize("budget", [{"density": 0.1}, {"tolerance": 0.05}])
def test_a_result_depends_on_its_own_inputs_alone(device, budget):
    q, k, v = worth_choosing(device, batch=2)
    both, report = adaptive.attention(q, k, v, **budget, return_report=True)
    assert (report.density < 0.9).all()
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert_same_bits(adaptive.attention(q[1:], k[1:], v[1:], **budget), both[1:])
    finally:
        torch.set_num_threads(threads)


@on_each_device
def test_regrouping_finds_what_matters(device):
    q, k, v = moved(device, clustered(2048, 4096))
    sparse, denser = (
        errors_of(adaptive.attention(q, k, v, density=density), q, k, v)[0]
        for density in (0.1, 0.3)
    )
    assert denser < sparse / 2 < 0.04


def assert_met_with_little_to_spare(q, k, v, tolerance, **options):
    out, report = adaptive.attention(q, k, v, tolerance=tolerance, return_report=True, **options)
    (error,) = errors_of(out, q, k, v, **options)
    assert 0.85 < error / (tolerance or 0.05) <= 1
    assert report.error.item() == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize("tolerance", [0.02, None, 0.1])
def test_a_tolerance_is_met_with_little_to_spare(device, tolerance):
    tensors = worth_choosing(device, heads=2, head_dim=24, value_dim=16, spread=0.6)
    assert_met_with_little_to_spare(*tensors, tolerance)


@on("cuda")
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("heads", "head_dim", "value_dim", "dtype"),
    [(12, 56, 40, "float16"), (6, 128, 128, "bfloat16"), (4, 256, 200, "float16")],
)
def test_a_tolerance_is_met_at_any_size(device, heads, head_dim, value_dim, dtype):
    tensors = clustered(15_001, 17_000, heads, 2, head_dim, value_dim, spread=0.6)
    q, k, v = moved(device, tensors, dtype)
    k[:, 16_001:] = v[:, 16_001:] = torch.nan
    lengths = torch.tensor([16_001], device=device)
    assert_met_with_little_to_spare(q, k, v, 0.05, key_lengths=lengths, scale=-(head_dim**-0.5))


@on_every_kernel
def test_noise_gets_everything(device):
    shapes = (x.shape for x in worth_choosing(device, head_dim=64, value_dim=64))
    q, k, v = moved(device, (torch.from_numpy(np.random.randn(*shape)) for shape in shapes))
    out, report = adaptive.attention(q, k, v, return_report=True)
    assert (report.density.item(), report.error.item()) == (1, 0)
    assert_same_bits(out, attention.dense(q, k, v))


@on_each_device
def test_a_tolerance_below_the_rounding_gets_everything(device):
    q, k, v = (x.bfloat16() for x in worth_choosing(device, spread=0.01))
    densities = [
        adaptive.attention(q, k, v, tolerance=tolerance, return_report=True)[1].density.item()
        for tolerance in (0.001, 0.02)
    ]
    assert densities[0] == 1 > densities[1]


@on("cuda")
def test_a_replayed_graph_chooses_anew(device):
    q, k, v = worth_choosing(device)
    adaptive.attention(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, report = adaptive.attention(q, k, v, return_report=True)
    densities = []
    for inputs in ([torch.randn_like(x) for x in (q, k, v)], worth_choosing(device)):
        for tensor, values in zip((q, k, v), inputs, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_same_bits(out, adaptive.attention(q, k, v))
        densities.append(report.density.item())
    assert densities[0] == 1 > densities[1]


def test_numpy_arrays_give_numpy_arrays():
    q, k, v = clustered(100, 2048)
    out, report = adaptive.attention(
        q.numpy(), k.numpy(), v.numpy(), density=0.2, return_report=True
    )
    assert all(isinstance(x, np.ndarray) for x in (out, *report))
    assert_same_bits(out, adaptive.attention(q, k, v, density=0.2))
