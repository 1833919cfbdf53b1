"""video.half_width, video.profile and video.attention."""

from fractions import Fraction

import numpy as np
import pytest
from attention_helpers import (
    HALVES,
    HEAD_DIMS,
    assert_attends,
    counting_qkv,
    dtypes_on,
    inputs_in,
    logit_bound,
    memchecked_on_every_kernel,
    on_every_kernel,
    on_one_cpu_and_both_gpu_kernels,
    poison_text,
    random_qkv,
    with_magnitudes,
)
from example_calls import planted
from helpers import (
    INDICES,
    READABLE,
    WRITABLE,
    Arena,
    arrangements,
    assert_same_bits,
    numpy_dtype,
    raises,
    tight_arena,
    to_numpy,
    to_torch,
)
from hypothesis import given
from hypothesis import strategies as st

from skiptile import reference, video
from skiptile.video import Layout

each_tuned_size = pytest.mark.parametrize("head_dim", [64, 128])
text_at_each_end = pytest.mark.parametrize("text_first", [False, True], ids=["last", "first"])


def mixed_kinds(batch, heads):
    return np.random.permutation(np.arange(1, batch * heads + 1) % 2).reshape(batch, heads)


def video_qkv(layout, batch, heads, kv_heads, head_dim, dtype="float16"):
    return random_qkv(batch, layout.tokens, layout.tokens, heads, kv_heads, head_dim, dtype)


def check_attention(arena, q, k, v, layout, head_kinds, text_lengths=None, **options):
    tensors, arrays = inputs_in(
        arena, q=q, k=k, v=v, head_kinds=head_kinds, text_lengths=text_lengths
    )
    out = arena.output("out", q.shape, q.dtype.name)
    video.attention(layout=layout, **tensors, **options, out=out)
    arrays["v"] = with_magnitudes(arrays["v"])
    exact = reference.video.attention(layout=layout, **arrays, **options)
    assert_attends(out, exact, logit_bound(q, k, options.get("scale")))
    arena.assert_only_outputs_changed()


def check_profile(arena, q, k, v, layout, text_lengths=None, **options):
    """Compares the heads whose two errors differ clearly, and returns their kinds."""
    tensors, arrays = inputs_in(arena, q=q, k=k, v=v, text_lengths=text_lengths)
    out = arena.output("out", (q.shape[0], q.shape[2]), "int32")
    kinds = to_numpy(video.profile(layout=layout, **tensors, **options, out=out))
    errors = reference.video.profile_errors(layout=layout, **arrays, **options)
    clear = np.ptp(errors, axis=-1) > 0.02 * errors.max(axis=-1) + 1e-4
    assert np.isin(kinds, [0, 1]).all()
    np.testing.assert_array_equal(kinds[clear], errors.argmin(axis=-1)[clear])
    arena.assert_only_outputs_changed()
    return kinds[clear]


@pytest.mark.parametrize("half_width", [video.half_width, reference.video.half_width])
@pytest.mark.parametrize(
    ("layout", "density", "sink", "expected"),
    [
        (Layout(33, 3600, 256), 0.249, 0, 15616),
        (Layout(21, 3600), 0.34, 3600, 12416),
        (Layout(11, 4080, 226, text_first=True), 0.25, 0, 5760),
        (Layout(3, 35, 22), 1, 0, 105),
        (Layout(33, 3600, 256), 1e-9, 0, 128),
        (Layout(4, 256), 0.9, 5000, 128),  # the sink covers everything, so all widths tie
        (Layout(4, 256), (244_864 + 457_984) / 2**21, 0, 128),  # halfway from 128 to 256
    ],
)
def test_known_widths(half_width, layout, density, sink, expected):
    assert half_width(layout, density, sink=sink) == expected


@given(
    layout=st.builds(
        Layout, st.integers(1, 5), st.integers(1, 170), st.integers(0, 60), st.booleans()
    ),
    percent=st.integers(1, 99),
    sink=st.just(0) | st.integers(0, 900),
)
def test_the_width_is_the_nearest_by_a_count_of_the_mask(layout, percent, sink):
    def miss(width):
        mask = reference.video.mask(layout, temporal=False, half_width=width, sink=sink)
        return abs(Fraction(int(mask.sum()), mask.size) - Fraction(percent / 100))

    nearest = min(range(128, layout.tokens + 129, 128), key=miss)
    assert video.half_width(layout, percent / 100, sink=sink) == nearest
    assert reference.video.half_width(layout, percent / 100, sink=sink) == nearest


@pytest.mark.parametrize(
    ("changed", "kind"),
    [
        *(({"density": density}, ValueError) for density in (0, -0.5, 1.01, np.nan, np.inf)),
        ({"density": "half"}, TypeError),
        ({"sink": -1}, ValueError),
        ({"sink": 1.5}, TypeError),
        ({"layout": (2, 3)}, TypeError),
    ],
    ids=str,
)
def test_half_width_refuses(changed, kind):
    with raises(kind, "video.half_width", *changed):
        video.half_width(**{"layout": Layout(2, 300), "density": 0.5, **changed})


@st.composite
def problems(draw, device):
    """The arguments that video.profile and video.attention share."""
    text_tokens = draw(st.sampled_from([0, 1, 64, 130]) | st.integers(0, 40))
    layout = Layout(
        draw(st.integers(1, 6)), draw(st.integers(1, 70)), text_tokens, draw(st.booleans())
    )
    batch, kv_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    dtype = draw(st.sampled_from(dtypes_on(device)))
    q, k, v = video_qkv(layout, batch, kv_heads * group, kv_heads, draw(HEAD_DIMS), dtype)
    lengths = None
    if length_dtype := draw(st.sampled_from([None, *INDICES])):
        drawn = [draw(st.integers(0, text_tokens)) for _ in range(batch)]
        # The longest comes first, because a broadcast k repeats that entry's padding.
        lengths = np.array(sorted(drawn, reverse=True), length_dtype)
        poison_text(k, v, layout, lengths)
    options = {
        "text_lengths": lengths,
        "half_width": draw(st.integers(1, 30) | st.integers(1, 450)),
        "sink": draw(st.just(0) | st.integers(0, 20) | st.integers(0, 450)),
        "scale": draw(st.sampled_from([None, None, 0.3, -0.1, 0.0])),
    }
    return (q, k, v, layout), options


ARRANGED = {"q": READABLE, "k": READABLE, "v": READABLE, "text_lengths": WRITABLE, "out": WRITABLE}


@on_every_kernel
@given(
    data=st.data(),
    kind_dtype=st.sampled_from(["bool", "int8", *INDICES]),
    arranged=arrangements(**ARRANGED, head_kinds=READABLE),
)
def test_attention_of_any_shape_stride_and_dtype(device, data, kind_dtype, arranged):
    arguments, options = data.draw(problems(device))
    kinds = np.random.randint(0, 2, arguments[0].shape[::2]).astype(kind_dtype)
    check_attention(Arena(device, **arranged), *arguments, kinds, **options)


@on_every_kernel
@given(
    data=st.data(),
    samples=st.sampled_from([1, 64, 65, 4096]) | st.integers(1, 200),
    seed=st.integers(0, 2**63 - 1),
    arranged=arrangements(**ARRANGED),
)
def test_profile_of_any_shape_stride_and_dtype(device, data, samples, seed, arranged):
    arguments, options = data.draw(problems(device))
    check_profile(Arena(device, **arranged), *arguments, **options, samples=samples, seed=seed)


@memchecked_on_every_kernel
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128, 160, 256])
def test_each_kernel_variant(device, dtype, head_dim):
    kinds = np.array([[1, 0]])
    options = {"text_lengths": np.array([7]), "half_width": 41, "sink": 3}
    for arrangement, text_first in (("contiguous", False), ("misaligned", True)):
        layout = Layout(5, 41, 10, text_first)
        q, k, v = planted(layout, kinds, 1, head_dim, numpy_dtype(dtype))
        arena = tight_arena(device, arrangement, "q", "k", "v", "out")
        assert check_profile(arena, q, k, v, layout, **options).tolist() == [1, 0]
        arena = tight_arena(device, arrangement, "q", "k", "v", "out")
        check_attention(arena, q, k, v, layout, None, **options)


@on_every_kernel
@each_tuned_size
@pytest.mark.parametrize(
    ("layout", "half_width", "sink"),
    [
        pytest.param(Layout(3, 35), 20, 0, id="no_text"),
        pytest.param(Layout(3, 35, 22), 1, 0, id="127_diagonal"),
        pytest.param(Layout(3, 35, 24, True), 2, 1, id="129"),
        pytest.param(Layout(7, 131, 26, True), 128, 0, id="text_first_shifts_the_tiles"),
        pytest.param(Layout(4, 192, 128), 129, 128, id="whole_tiles"),
        pytest.param(Layout(7, 131), 70, 131, id="sink_apart_from_the_window"),
        pytest.param(Layout(6, 150, 3), 300, 200, id="sink_inside_the_window"),
        pytest.param(Layout(3, 50, 400), 10, 0, id="mostly_text_last"),
        pytest.param(Layout(3, 50, 400, True), 10, 5, id="mostly_text_first"),
        pytest.param(Layout(3, 90, 9), 269, 0, id="all_but_the_corners"),
        pytest.param(Layout(3, 90, 9), 270, 0, id="dense"),
        pytest.param(Layout(3, 90, 9, True), 2**40, 0, id="huge_width"),
        pytest.param(Layout(3, 90, 9), 1, 2**40, id="huge_sink"),
        pytest.param(Layout(1, 200, 3), 30, 0, id="one_frame"),
        pytest.param(Layout(200, 1, 3), 30, 0, id="one_patch"),
        pytest.param(Layout(0, 35, 70), 30, 0, id="no_video"),
    ],
)
def test_the_mask_is_exact_to_the_token(device, head_dim, layout, half_width, sink):
    q, k, v = counting_qkv(1, layout.tokens, layout.tokens, 2, head_dim)
    kinds = np.array([[0, 1]])
    check_attention(Arena(device), q, k, v, layout, kinds, half_width=half_width, sink=sink)


@on_every_kernel
@each_tuned_size
@text_at_each_end
def test_prompts_of_different_lengths(device, head_dim, text_first):
    layout, lengths = Layout(3, 70, 200, text_first), np.array([0, 200, 1, 128, 77], np.int32)
    kinds = mixed_kinds(len(lengths), 2)
    q, k, v = planted(layout, kinds, 2, head_dim, np.float16)
    poison_text(k, v, layout, lengths)
    found = check_profile(Arena(device), q, k, v, layout, lengths, half_width=70)
    assert found.tolist() == kinds.ravel().tolist()
    # At this scale no key dominates, so each one shows.
    check_attention(Arena(device), q, k, v, layout, kinds, lengths, half_width=70, scale=0.01)


@on_every_kernel
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(12, 80), (4, 96), (4, 128), (1, 64)])
def test_twelve_heads_whose_groups_mix_both_kinds(device, kv_heads, head_dim):
    layout = Layout(3, 35, 24)
    q, k, v = video_qkv(layout, 2, 12, kv_heads, head_dim)
    kinds = mixed_kinds(2, 12) * np.random.choice([1, -1, 256, 2**32], (2, 12))
    check_attention(Arena(device), q, k, v, layout, kinds, half_width=20, sink=4)


@on_every_kernel
@pytest.mark.parametrize("kind", [0, 1], ids=["spatial", "temporal"])
def test_heads_first_views_with_heads_of_one_kind(device, kind):
    layout, kinds = Layout(5, 61, 7), np.full((2, 3), kind)
    q, k, v = video_qkv(layout, 2, 3, 3, 128)
    views = [to_torch(x.swapaxes(1, 2), device).transpose(1, 2) for x in (q, k, v)]
    out = video.attention(*views, layout, half_width=40, head_kinds=to_torch(kinds, device))
    exact = reference.video.attention(
        q, k, with_magnitudes(v), layout, half_width=40, head_kinds=kinds
    )
    assert_attends(out, exact, logit_bound(q, k, None))


@on_one_cpu_and_both_gpu_kernels
@each_tuned_size
@text_at_each_end
def test_many_more_query_tiles_than_multiprocessors(device, head_dim, text_first):
    layout, kinds = Layout(9, 201, 140, text_first), mixed_kinds(2, 24)
    q, k, v = video_qkv(layout, 2, 1, 1, head_dim)
    options = {"half_width": 128, "sink": 30}
    lengths = np.array([140, 9])
    repeated = [to_torch(x, device).repeat(1, 1, 24, 1) for x in (q, k, v)]
    arguments = {"head_kinds": to_torch(kinds, device), "text_lengths": to_torch(lengths, device)}
    out = video.attention(*repeated, layout, **arguments, **options)
    assert_same_bits(video.attention(*repeated, layout, **arguments, **options), out)

    rows = np.arange(0, layout.tokens, 13)  # several in every tile
    options |= {"head_kinds": [[0, 1]] * 2, "text_lengths": lengths, "rows": rows}
    both = reference.video.attention(q.repeat(2, 2), k, with_magnitudes(v), layout, **options)
    exact = np.take_along_axis(both, kinds[:, None, :, None], axis=2)
    assert_attends(out[:, rows.tolist()], exact, logit_bound(q, k, None))


@on_every_kernel
@text_at_each_end
@pytest.mark.parametrize("kv_heads", [6, 2])
def test_planted_heads_are_found_and_used(device, text_first, kv_heads):
    layout, kinds = Layout(9, 130, 26, text_first), mixed_kinds(2, 6)
    tensors = [to_torch(x, device) for x in planted(layout, kinds, kv_heads, 64, np.float16)]
    found = video.profile(*tensors, layout, half_width=130)
    assert_same_bits(found, kinds.astype(np.int32))
    assert_same_bits(
        video.attention(*tensors, layout, half_width=130),
        video.attention(*tensors, layout, half_width=130, head_kinds=found),
    )


@on_every_kernel
@each_tuned_size
# At the largest scale a mask's best logit is often too far below the row's for one shared maximum.
@pytest.mark.parametrize("scale", [0.25, -0.25, 16.0])
def test_profile_agrees_with_the_reference_on_random_heads(device, head_dim, scale):
    layout = Layout(6, 150, 20)
    q, k, v = video_qkv(layout, 2, 12, 2, head_dim)
    options = {"half_width": 100, "sink": 40, "scale": scale, "samples": 20, "seed": 5}
    compared = check_profile(Arena(device), q, k, v, layout, np.array([20, 3]), **options)
    assert len(compared) >= 12
    assert set(compared) == {0, 1}


@on_every_kernel
@text_at_each_end
@pytest.mark.parametrize(
    ("samples", "seed"), [(1, 0), (7, 1), (64, 0), (100, 2**32 + 5), (4096, 2**63 - 1)]
)
def test_the_samples_are_the_references(device, text_first, samples, seed):
    layout, options = Layout(9, 71, 2, text_first), {"samples": samples, "seed": seed}
    rows = reference.video.sample_rows(layout, **options)
    rows = rows[np.linspace(0, len(rows) - 1, 8).astype(int)]
    # In head h only query rows[h] is temporal. The others see nothing but a text key, so they tie.
    temporal, k, v = planted(layout, np.ones((1, 8)), 1, 64, np.float16)
    q = np.zeros_like(temporal)
    q[..., 0], k[..., 0], k[:, 0 if text_first else -1, :, 0] = 32, 0, 32
    q[0, rows, np.arange(8)] = temporal[0, rows, np.arange(8)]
    tensors = [to_torch(x, device) for x in (q, k, v)]
    found = video.profile(*tensors, layout, half_width=20, **options)
    assert found.tolist() == [[1] * 8]
    assert_same_bits(
        video.attention(*tensors, layout, half_width=20, **options),
        video.attention(*tensors, layout, half_width=20, head_kinds=found),
    )


@on_every_kernel
@pytest.mark.parametrize(
    ("layout", "half_width", "sink"),
    [
        pytest.param(Layout(5, 61, 7), 305, 0, id="dense"),
        pytest.param(Layout(5, 61, 7), 3, 305, id="all_sink"),
        pytest.param(Layout(5, 61, 7), 1, 0, id="diagonal"),
        pytest.param(Layout(1, 300, 7), 20, 4, id="one_frame"),
        pytest.param(Layout(300, 1), 20, 4, id="one_patch"),
        pytest.param(Layout(0, 61, 7), 20, 0, id="no_video"),
    ],
)
def test_a_tie_goes_to_spatial(device, layout, half_width, sink):
    """Both kinds have the same mask here."""
    tensors = [to_torch(x, device) for x in video_qkv(layout, 1, 12, 12, 64)]
    assert video.profile(*tensors, layout, half_width=half_width, sink=sink).tolist() == [[0] * 12]
