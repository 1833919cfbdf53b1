"""The attention reference itself, against PyTorch and the definitions written out longhand."""

import itertools

import numpy as np
import pytest
import torch
from attention_helpers import random_qkv
from attention_problems import FORMS, on_device, random_problem

from skiptile import reference
from skiptile.video import Layout


def test_block_sparse_matches_pytorch():
    q, k, v = random_qkv(2, 70, 150, 4, 2, 8, "float64")
    blocks = np.random.random((2, 4, 2, 3)) < 0.5
    visible = torch.from_numpy(blocks.repeat(64, 2).repeat(64, 3)[..., :70, :150]).tril(80)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(x).transpose(1, 2) for x in (q, k, v)), visible, enable_gqa=True
    ).transpose(1, 2)
    for rows in (np.arange(70), [69, 3]):
        result = reference.attention.block_sparse(
            q, k, v, blocks, block_size=64, causal=True, rows=rows
        )
        np.testing.assert_allclose(result.out, expected[:, rows], atol=1e-12)


@pytest.mark.parametrize("floating", [False, True], ids=["bool", "float"])
def test_a_mask_a_window_and_a_scale_match_pytorch(floating):
    q, k, _ = random_qkv(2, 7, 15, 6, 2, 8, "float64")
    v = np.random.standard_normal((2, 15, 2, 5))
    mask = np.random.random((6, 1, 15)) < 0.8
    band = torch.ones(7, 15, dtype=torch.bool).tril(8 + 1).triu(8 - 3)
    combined = torch.from_numpy(mask) & band
    if floating:
        mask = np.where(mask, np.random.standard_normal(mask.shape), -np.inf)
        combined = torch.from_numpy(mask).where(band, -torch.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(x).transpose(1, 2) for x in (q, k, v)),
        combined[None],
        scale=-0.4,
        enable_gqa=True,
    )
    result = reference.attention.dense(q, k, v, mask=mask, window=(3, 1), scale=-0.4)
    np.testing.assert_allclose(result.out, expected.transpose(1, 2), atol=1e-12)


def test_the_cap_comes_before_the_mask_and_spares_the_sink():
    q, k = np.ones((1, 2, 1, 1)), np.reshape([1e3, -1e3], (1, 2, 1, 1))
    v = np.reshape([10, 20], k.shape)
    mask = [[0, np.log(12)], [-np.inf, -np.inf]]
    out, lse = reference.attention.dense(q, k, v, mask=mask, softcap=np.log(2), sinks=[np.log(32)])
    # The weights are 2, 12 / 2 and the sink's 32.
    assert out.ravel().tolist() == pytest.approx([(2 * 10 + 6 * 20) / 40, 0])
    assert np.exp(lse).ravel().tolist() == pytest.approx([40, 32])


@pytest.mark.parametrize("form", FORMS)
def test_every_option_matches_float64_pytorch(form):
    for _ in range(20):
        problem = random_problem(form, ["float32"])
        arrays = problem.arrays()
        results = problem.exact(arrays), problem.exact_on_device(on_device(arrays, "cpu"))
        for ours, theirs in zip(*results, strict=True):
            assert not np.isnan(ours).any(), problem
            np.testing.assert_allclose(ours, theirs, atol=1e-10, err_msg=repr(problem), strict=True)


def test_merging_gives_the_result_over_all_keys():
    q, k, v = random_qkv(2, 5, 12, 4, 2, 8, "float64")
    mask = np.random.random((5, 12)) < [[0], [0.1], [0.3], [0.6], [1]]
    whole = reference.attention.dense(q, k, v, mask=mask)
    parts = [
        reference.attention.dense(q, k[:, own], v[:, own], mask=mask[:, own])
        for own in np.split(np.arange(12), [3, 3, 10])
    ]
    outs, lses = zip(*parts, strict=True)
    packed = reference.attention.merge([x[1] for x in outs], [x[1] for x in lses])
    for batched, alone, wanted in zip(
        reference.attention.merge(outs, lses), packed, whole, strict=True
    ):
        np.testing.assert_allclose(batched, wanted, atol=1e-12)
        np.testing.assert_allclose(alone, wanted[1], atol=1e-12)


@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize("temporal", [False, True])
def test_the_video_mask_is_a_band_after_placement(text_first, temporal):
    layout = Layout(3, 5, 4, text_first)
    text, frames = [("text", slot) for slot in range(4)], [("video", i) for i in range(15)]
    placed = text + frames if text_first else frames + text
    source = reference.video.place(np.arange(19).reshape(1, 19, 1, 1), layout, [[temporal]]).ravel()
    expected = np.zeros((19, 19), bool)
    for (row, (query, i)), (column, (key, j)) in itertools.product(
        zip(source, placed, strict=True), repeat=2
    ):
        if key == "text":
            expected[row, column] = j < 3
        else:
            expected[row, column] = query == "text" or abs(i - j) < 4 or j < 2
    mask = reference.video.mask(layout, temporal=temporal, half_width=4, sink=2, text_length=3)
    np.testing.assert_array_equal(mask, expected)


def test_the_samples_follow_splitmix64():
    outputs = 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F  # its first, from seed 0
    starts, lengths = (0, 333, 666), (333, 333, 334)
    expected = [7 + s + bits % n for s, bits, n in zip(starts, outputs, lengths, strict=True)]
    assert reference.video.sample_rows(Layout(10, 100, 7, True), 3).tolist() == expected
