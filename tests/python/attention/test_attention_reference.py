"""The attention reference itself, against PyTorch and the definitions written out longhand."""

import itertools

import numpy as np
import pytest
import torch
from attention_helpers import random_qkv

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
