"""The sketch, and decode on the keys that it picks."""

import numpy as np
import pytest
import torch
from adaptive_helpers import moved, on_every_kernel
from helpers import CPU_BACK_ENDS, GPU_BACK_ENDS, assert_same_bits, on, on_each_device, raises

import skiptile
from skiptile import adaptive, attention, reference


def random(*shape):
    return torch.from_numpy(np.random.randn(*shape)).float()


class Paged:
    """Sequences [batch, tokens, heads, channels] on shuffled pages, with NaN after their ends."""

    def __init__(self, k, v, lengths, page_size=64):
        batch, tokens = k.shape[:2]
        width = tokens // page_size
        order = torch.from_numpy(np.random.permutation(batch * width)).to(k.device)
        self.table = order.view(batch, width).int()
        self.lengths = torch.tensor(lengths, device=k.device)
        unused = torch.arange(tokens, device=k.device) >= self.lengths[:, None]
        k, v = (
            x.masked_fill(unused[..., None, None], torch.nan).view(-1, page_size, *x.shape[2:])[
                order.argsort()
            ]
            for x in (k, v)
        )
        self.cache = adaptive.PagedCache(k, v, adaptive.new_sketch(k).zero_())
        self.update(torch.zeros_like(self.lengths))

    def update(self, starts):
        adaptive.update_sketch_(self.cache, self.table, starts, self.lengths)

    def decode(self, q, **options):
        return adaptive.decode(q, self.cache, self.table, self.lengths, **options)


def assert_picks_the_best(device, dtype, tokens, heads, kv_heads, head_dim, page_size, **options):
    """Each run of 16 keys has a channel of v to itself, so the output shows what was picked."""
    lengths, capacity, keys = [2048, 1237, 500, 0, 90], 2048, 500
    q, k = moved(
        device,
        (1.5 * random(5, tokens, heads, head_dim), random(5, capacity, kv_heads, head_dim)),
        dtype,
    )
    v = torch.eye(128).repeat_interleave(16, 0)[None, :, None].expand(5, -1, kv_heads, -1).to(k)
    out, lse = Paged(k, v, lengths, page_size).decode(q, keys=keys, return_lse=True, **options)
    shown = options.get("mask", torch.ones(5, 1, 1, capacity, dtype=torch.bool)).cpu().numpy()
    q, k, v, out = (x.double().cpu().numpy() for x in (q, k, v, out))
    assert not out[3].any()
    for row in 0, 1, 2, 4:
        length, real = lengths[row], shown[row, 0, 0, : lengths[row]]
        scale = options.get("scale")
        scores = reference.adaptive.decode_scores(q[row], k[row, :length], real, scale=scale)
        runs = scores.shape[1]
        picked = out[row, -1].reshape(kv_heads, -1, 128).any(axis=1)[:, :runs]
        always = np.arange(runs) >= (length - 128) // 16
        always[real.argmax() // 16] = True
        for own, score in zip(picked, scores, strict=True):
            assert own[always & (score > 0)].all()
            assert (own | always).sum() == min(32, runs) or own.sum() == (score > 0).sum()
            assert score[own & ~always].min(initial=np.inf) > 0.95 * score[~own].max(initial=0)
        seen = picked.repeat(16, axis=1)[:, :length].repeat(heads // kv_heads, axis=0) & real
        own_keys = (x[row : row + 1, :length] for x in (k, v))
        expected = reference.attention.dense(
            q[row : row + 1], *own_keys, causal=True, mask=seen[None, :, None], scale=scale
        )
        np.testing.assert_allclose(out[row], expected.out[0], rtol=0.02, atol=1e-4)
        np.testing.assert_allclose(lse[row].cpu(), expected.lse[0], rtol=1e-3, atol=1e-3)


@on(*CPU_BACK_ENDS, *GPU_BACK_ENDS)
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("dtype", "tokens", "heads", "kv_heads", "head_dim", "page_size"),
    [
        ("bfloat16", 1, 8, 2, 128, 64),
        ("float16", 1, 9, 3, 64, 256),
        ("bfloat16", 5, 14, 2, 72, 2048),
        ("float16", 2, 2, 2, 256, 128),
        ("bfloat16", 1, 1, 1, 136, 64),
    ],
)
def test_it_attends_to_the_runs_that_the_sketch_ranks_highest(
    device, dtype, tokens, heads, kv_heads, head_dim, page_size
):
    assert_picks_the_best(device, dtype, tokens, heads, kv_heads, head_dim, page_size)


@on_every_kernel
@pytest.mark.memcheck
def test_a_mask_hides_padding_and_moves_the_first_run(device):
    mask = torch.from_numpy(np.random.rand(5, 1, 1, 2048) < 0.9)
    mask[0, ..., :333] = mask[1, ..., 600:900] = False
    assert_picks_the_best(device, None, 2, 4, 2, 32, 64, mask=mask.to(device), scale=-0.2)


@on_every_kernel
@pytest.mark.parametrize("keys", [1000, 1 << 40])
def test_a_sequence_no_longer_than_keys_gets_exact_attention(device, keys):
    q, k, v = moved(device, (random(2, 3, 4, 32), random(2, 1280, 2, 32), random(2, 1280, 2, 48)))
    paged = Paged(k, v, [1000, 2])
    expected = attention.paged(q, *paged.cache[:2], paged.table, paged.lengths)
    torch.testing.assert_close(paged.decode(q, keys=keys), expected, rtol=0.01, atol=0.004)


@on_each_device
@pytest.mark.parametrize("tokens", [8192, 160_000])
def test_one_key_that_matters_is_found(device, tokens):
    q, k, v = moved(
        device, (random(1, 1, 4, 32), random(1, tokens, 1, 32), random(1, tokens, 1, 8))
    )
    k[0, tokens - 5000, 0] = 6 * q[0, 0, 2]
    out = Paged(k, v, [tokens - 7]).decode(q, keys=176)
    torch.testing.assert_close(out[0, 0, 2], v[0, tokens - 5000, 0], rtol=0.02, atol=0.02)


@on_each_device
@pytest.mark.memcheck
def test_a_roll_back_across_the_edge_of_a_run_and_then_new_tokens(device):
    k, other = moved(device, random(2, 2, 384, 2, 40))
    paged = Paged(k, k, [200, 330], page_size=128)
    starts = torch.tensor([187, 320], device=device)
    k = torch.where((torch.arange(384, device=device) < starts[:, None])[..., None, None], k, other)
    paged.cache.k[paged.table.flatten()] = k.view(-1, 128, 2, 40)
    paged.lengths += 1
    paged.update(starts)
    sketch = paged.cache.sketch.clone()
    paged.cache.sketch.zero_()
    paged.update(0 * starts)
    assert_same_bits(sketch, paged.cache.sketch)


@on("cuda")
def test_both_devices_make_the_same_sketch(device):
    k = random(1, 640, 3, 72).half()
    sketches = []
    for place in "cpu", device:
        np.random.seed(1)
        sketches.append(Paged(k.to(place), k.to(place), [601]).cache.sketch)
    assert_same_bits(*sketches)


@on_each_device
@pytest.mark.memcheck
@pytest.mark.parametrize("strided", [False, True])
def test_appending_writes_the_tokens_and_their_sketch(device, strided):
    k, v = moved(device, (random(2, 256, 3, 72), random(2, 256, 3, 200)))
    if strided:
        k, v = (x.transpose(1, 3).contiguous().transpose(1, 3) for x in (k, v))
    cache = adaptive.PagedCache(
        torch.zeros_like(k), torch.zeros_like(v), adaptive.new_sketch(k).zero_()
    )
    lengths = torch.zeros(2, dtype=torch.int64, device=device)
    new_k, new_v = k.transpose(1, 2), v.transpose(1, 2)
    for start, end in (0, 127), (127, 128), (128, 129), (120, 131):
        first = torch.tensor(start, device=device) if strided else start
        adaptive._append_(cache, new_k[:, :, start:end], new_v[:, :, start:end], first, lengths)
        assert lengths.tolist() == [end] * 2
    k[:, 131:] = v[:, 131:] = 0
    expected = adaptive.PagedCache(k, v, torch.zeros_like(cache.sketch))
    adaptive.update_sketch_(expected, torch.arange(2, device=device)[:, None], 0 * lengths, lengths)
    for written, wanted in zip(cache, expected, strict=True):
        assert_same_bits(written.contiguous(), wanted.contiguous())
    with raises(ValueError, "adaptive.append", 250, 249):
        adaptive._append_(cache, new_k[:, :, :7], new_v[:, :, :7], 250, lengths)
        skiptile.check()


def small(device):
    q, k = moved(device, (random(2, 1, 2, 16), random(2, 512, 1, 16)))
    return q, Paged(k, k, [400, 300])


@on_each_device
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("lengths", 1, 513), ("lengths", 1, -1), ("table", (1, 2), 16), ("table", (1, 0), -1)],
)
def test_a_bad_value_is_named_and_spoils_only_its_sequence(device, name, index, value):
    q, paged = small(device)
    expected, out = paged.decode(q, keys=160), torch.full_like(q, 7)
    getattr(paged, name)[index] = value
    for operation, call in {
        "adaptive.update_sketch_": lambda: paged.update(0 * paged.lengths),
        "adaptive.decode": lambda: paged.decode(q, keys=160, out=out),
    }.items():
        with raises(ValueError, operation, value):
            call()
            skiptile.check()
    expected[1] = 0
    assert_same_bits(out, expected if device == "cuda" else torch.full_like(q, 7))


@on_each_device
@pytest.mark.parametrize("start", [-1, 301])
def test_a_bad_start_is_named(device, start):
    _, paged = small(device)
    with raises(ValueError, "adaptive.update_sketch_", "starts[1]", start):
        paged.update(torch.tensor([0, start], device=device))
        skiptile.check()


@pytest.mark.parametrize(
    ("change", "kind", "mentions"),
    [
        (lambda cache: {"keys": 0}, ValueError, ["keys", 0]),
        (lambda cache: {"keys": 1.5}, TypeError, ["keys"]),
        (lambda cache: {"q": torch.zeros(2, 65, 2, 16)}, ValueError, ["new tokens", 65]),
        (lambda cache: {"mask": torch.ones(2, 1, 1, 512)}, TypeError, ["mask"]),
        (lambda cache: {"mask": torch.ones(2, 2, 1, 512) > 0}, ValueError, ["mask"]),
        (lambda cache: {"cache": tuple(cache)}, TypeError, ["cache"]),
        (lambda cache: {"cache": cache._replace(sketch=cache.sketch[1:])}, ValueError, ["sketch"]),
        (
            lambda cache: {"cache": cache._replace(k=cache.k[:, :48], v=cache.v[:, :48])},
            ValueError,
            ["page size", 48],
        ),
    ],
)
def test_bad_arguments_write_nothing(change, kind, mentions):
    q, paged = small("cpu")
    out = torch.full_like(q, 7)
    arguments = {"q": q, "cache": paged.cache, "page_table": paged.table, "lengths": paged.lengths}
    with raises(kind, "adaptive.decode", *mentions):
        adaptive.decode(**arguments | change(paged.cache), out=out)
    assert (out == 7).all()


def test_a_page_size_that_cannot_be_sketched_is_refused():
    with raises(ValueError, "adaptive.new_sketch", 16, 64):
        adaptive.new_sketch(torch.zeros(4, 16, 2, 64))


def test_the_sketch_takes_40_bytes_a_key_at_head_size_128():
    assert adaptive.new_sketch(np.zeros((3, 256, 2, 128), np.float16)).nbytes == 3 * 256 * 2 * 40


@on_each_device
@pytest.mark.compile
def test_a_step_compiles_whole(device):
    q, paged = small(device)
    expected, starts = paged.decode(q, keys=200), 0 * paged.lengths

    def step(q):
        paged.update(starts)
        return paged.decode(q, keys=200)

    paged.cache.sketch.zero_()
    assert_same_bits(torch.compile(step, fullgraph=True, backend="aot_eager")(q), expected)
    cache = [x.nan_to_num() for x in paged.cache]
    new = cache[0][:, :2].transpose(1, 2).clone()
    lengths = torch.zeros(len(new), dtype=torch.int32, device=device)
    operations = torch.ops.skiptile
    torch.library.opcheck(
        operations.adaptive_update_sketch.default, (*cache, paged.table, starts, paged.lengths)
    )
    torch.library.opcheck(operations.adaptive_append.default, (*cache, new, new, None, lengths, 5))


@on("cuda")
def test_a_replayed_step_follows_its_inputs(device):
    q, paged = small(device)
    starts = 0 * paged.lengths
    paged.decode(q, keys=200)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        paged.update(starts)
        out = paged.decode(q, keys=200)
    paged.cache.k.neg_()
    paged.lengths -= 30
    graph.replay()
    paged.update(starts)
    assert_same_bits(out, paged.decode(q, keys=200))
