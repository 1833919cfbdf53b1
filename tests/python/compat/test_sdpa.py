"""scaled_dot_product_attention, against PyTorch's in float64."""

import numpy as np
import pytest
import torch
from attention_helpers import assert_attends
from drop_in_helpers import LARGEST_LOGIT, captured, randn
from helpers import assert_same_bits, on, on_each_device, raises, to_torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from skiptile.compat import scaled_dot_product_attention as sdpa

OPERATION = "scaled_dot_product_attention"


def assert_as_pytorch(out, q, k, v, mask=None, **options):
    q, k, v = (x.cpu().double() for x in (q, k, v))
    if mask is not None:
        mask = mask.cpu() if mask.dtype == torch.bool else mask.cpu().double()
    with sdpa_kernel(SDPBackend.MATH):
        exact = torch.nn.functional.scaled_dot_product_attention(
            q, k, torch.cat([v, v.abs()], -1), mask, **options
        )
    assert_attends(out, exact.numpy(), LARGEST_LOGIT)


def qkv(device, queries, keys, leading=(2, 3), head_dim=64):
    return randn(device, *leading, queries, head_dim), *randn(device, 2, *leading, keys, head_dim)


def random_mask(device, shape, dtype="bool"):
    seen = to_torch(np.asarray(np.random.random(shape) < 0.7)[None], device)[0]
    if dtype == "bool":
        return seen
    return randn(device, 1, *shape, dtype=dtype)[0].masked_fill(~seen, -torch.inf)


@on_each_device
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (1, 40), (33, 150), (150, 33), (5, 1)])
def test_the_causal_mask_starts_at_the_first_key(device, queries, keys, is_causal):
    inputs = qkv(device, queries, keys)
    out = sdpa(*inputs, None, 0.0, is_causal, scale=0.2)
    assert_as_pytorch(out, *inputs, is_causal=is_causal, scale=0.2)


@on_each_device
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q_shape", "k_shape", "v_shape", "enable_gqa"),
    [
        ((9, 64), (20, 64), (20, 64), False),
        ((5, 9, 13), (5, 20, 13), (5, 20, 3), False),
        ((2, 3, 2, 4, 9, 64), (2, 3, 2, 4, 20, 64), (2, 3, 2, 4, 20, 128), False),
        ((2, 4, 9, 64), (2, 1, 20, 64), (2, 1, 20, 64), False),
        ((2, 4, 9, 64), (20, 64), (4, 20, 64), False),
        ((1, 1, 9, 64), (2, 4, 20, 64), (2, 4, 20, 64), False),
        ((3, 1, 4, 9, 64), (2, 4, 20, 64), (1, 2, 1, 20, 64), False),
        ((2, 6, 9, 64), (2, 2, 20, 64), (2, 2, 20, 64), True),
        ((2, 3, 6, 9, 64), (3, 2, 20, 64), (2, 1, 3, 20, 64), True),
    ],
)
def test_shapes_broadcast(device, q_shape, k_shape, v_shape, enable_gqa, is_causal):
    inputs = [randn(device, *shape) for shape in (q_shape, k_shape, v_shape)]
    options = {"enable_gqa": enable_gqa, "is_causal": is_causal}
    assert_as_pytorch(sdpa(*inputs, **options), *inputs, **options)


@on_each_device
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 3), (2, 3, 9, 20)),
        ((2, 3), (2, 1, 1, 20)),
        ((2, 3), (9, 1)),  # some rows see nothing
        ((3,), (3, 1, 20)),
        ((), (9, 20)),
        ((2, 2, 3), (3, 9, 20)),
        ((2, 2, 3), (2, 1, 9, 20)),
        ((2, 2, 3), (2, 1, 1, 1, 20)),
    ],
)
def test_masks(device, leading, shape, dtype):
    inputs, mask = qkv(device, 9, 20, leading), random_mask(device, shape, dtype)
    assert_as_pytorch(sdpa(*inputs, mask), *inputs, mask)


@on_each_device
def test_an_expanded_padding_mask_hides_nan(device):
    q, k, v = qkv(device, 9, 20)
    mask = random_mask(device, (2, 1, 1, 20))
    poisoned = (x.masked_fill(~mask.mT, torch.nan) for x in (k, v))
    assert_as_pytorch(sdpa(q, *poisoned, mask.expand(2, 3, 9, 20)), q, k, v, mask)


@on_each_device
@pytest.mark.parametrize(("queries", "keys"), [(9, 20), (20, 9)])
def test_a_mask_combines_with_is_causal(device, queries, keys):
    inputs, mask = qkv(device, queries, keys), random_mask(device, (queries, keys))
    assert_as_pytorch(sdpa(*inputs, mask, is_causal=True), *inputs, mask.tril())


def test_causal_biases():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    inputs, everything = qkv("cpu", 9, 20), torch.ones(9, 20, dtype=torch.bool)
    assert_as_pytorch(sdpa(*inputs, causal_upper_left(9, 20)), *inputs, everything.tril())
    assert_as_pytorch(sdpa(*inputs, causal_lower_right(9, 20)), *inputs, everything.tril(11))
    with raises(ValueError, OPERATION, "attn_mask", 21, 20):
        sdpa(*inputs, causal_lower_right(9, 21))


@pytest.mark.parametrize("head_dim", [16, 13])
def test_the_result_is_laid_out_as_the_query(head_dim):
    q, k, v = qkv("cpu", 9, 20, head_dim=head_dim)
    assert sdpa(q, k, v).is_contiguous()
    tokens_first = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert sdpa(tokens_first, k, v).stride() == tokens_first.stride()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_empty_inputs(batch, queries, keys, is_causal):
    q, k, v = qkv("cpu", queries, keys, (batch, 3))
    assert_same_bits(sdpa(q, k, v, is_causal=is_causal), torch.zeros_like(q))


@on_each_device
def test_autocast_narrows_the_inputs(device):
    (q, k, v), mask = qkv(device, 9, 20), random_mask(device, (9, 20), "float16")
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(q.float(), k.bfloat16(), v, mask)
    assert_same_bits(out, sdpa(*(x.bfloat16() for x in (q, k, v, mask))))


@on("cuda")
def test_a_graph_replays_with_another_mask(device):
    inputs, mask = qkv(device, 9, 20, head_dim=59), random_mask(device, (2, 1, 1, 20))
    graph, out = captured(lambda: sdpa(*inputs, mask))
    mask.logical_not_()
    graph.replay()
    assert_as_pytorch(out, *inputs, mask)


@pytest.mark.compile
def test_compiles_to_one_graph():
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    for queries, keys in [(9, 20), (12, 7)]:  # the second call makes the sizes symbolic
        q, (k, v) = randn("cpu", 2, 4, queries, 20), randn("cpu", 2, 1, 2, keys, 20)
        mask = random_mask("cpu", (queries, keys))
        out = compiled(q, k, v, mask, is_causal=True, enable_gqa=True)
        assert_as_pytorch(out, q, k, v, mask.tril(), enable_gqa=True)


@pytest.mark.parametrize(
    ("change", "kind", "mentions"),
    [
        (lambda x: {"dropout_p": 0.5}, ValueError, ["dropout_p", "not supported"]),
        (lambda x: {"query": x.clone().requires_grad_()}, ValueError, ["query", "gradient"]),
        (lambda x: {"attn_mask": torch.ones(5, requires_grad=True)}, ValueError, ["attn_mask"]),
        (lambda x: {"key": x[:, :2], "value": x[:, :2]}, ValueError, ["enable_gqa"]),
        (lambda x: {"key": x[:, :3], "enable_gqa": True}, ValueError, ["key", 3, 4]),
        (lambda x: {"value": x[:, :, :3]}, ValueError, ["value", 3, 5]),
        (lambda x: {"key": x[..., :7]}, ValueError, ["key", 7, 8]),
        (lambda x: {"value": x.repeat(1, 1, 1, 64)}, ValueError, ["value", 512, "not supported"]),
        (lambda x: {"query": x[0, 0, 0]}, ValueError, ["query", "shape"]),
        (lambda x: {"query": x.double()}, TypeError, ["query", "torch.float64"]),
        (lambda x: {"attn_mask": torch.ones(5, 6)}, ValueError, ["attn_mask", 6]),
        (lambda x: {"attn_mask": torch.ones(5, 5).long()}, TypeError, ["attn_mask", "bool"]),
        (
            lambda x: {"key": torch.nested.as_nested_tensor(list(x), layout=torch.jagged)},
            ValueError,
            ["key", "nested"],
        ),
    ],
)
def test_refusals(change, kind, mentions):
    x = randn("cpu", 2, 4, 5, 8)
    with raises(kind, OPERATION, *mentions):
        sdpa(**{"query": x, "key": x, "value": x, **change(x)})
