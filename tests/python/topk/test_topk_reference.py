"""The reference for top-k block attention, against cases worked out by hand and against PyTorch."""

import numpy as np
import pytest
import torch
from topk_helpers import SMALL, Batch, Pages, assert_selects

from skiptile import reference, topk

INF = np.inf


def test_windows_stay_inside_their_sequence():
    k = np.arange(14.0).reshape(14, 1, 1)
    config = topk.Config(kernel=4, stride=2, block=4)
    keys, offsets = reference.topk.compress_keys(k, config, cu_seqlens_k=[0, 7, 10, 14])
    assert keys.ravel().tolist() == [1.5, 3.5, 11.5, 0, 0, 0]
    assert offsets.tolist() == [0, 2, 2, 3]


@pytest.mark.parametrize(("pooling", "weights"), [("max", [1, 1, 1]), ("sum", [7, 8, 3])])
def test_scores_of_a_query_that_likes_every_key_alike(pooling, weights):
    # Position 159 sees compressed keys 0 to 8. Block 2 covers 7 to 11.
    config = topk.Config(topk=1, init_blocks=0, local_blocks=0, pooling=pooling)
    q, k = np.zeros((200, 3, 8)), np.ones((200, 1, 8))
    scores = reference.topk.selection_scores(q, k, config, rows=[159])
    np.testing.assert_allclose(scores[0, 0], [*(3 / 9 * np.array(weights)), -INF])


def test_choose_sorts_pads_and_breaks_ties():
    scores = [[1, 5, 1, INF, 1], [0, 0, -INF, -INF, -INF]]
    assert reference.topk.choose(scores, 3).tolist() == [[0, 1, 3], [0, 1, -1]]


def test_only_a_near_tie_across_the_cut_is_a_close_call():
    near = 1 + 1e-7
    scores = [[INF, 1, near, 0], [INF, 1, 1, 0], [near, 1, 0.5, 0], [INF, INF, 1, near]]
    assert reference.topk.close_calls(scores, 2, 1.0).tolist() == [True, False, False, False]


def test_few_rows_of_the_tests_are_close_calls():
    batch = Batch(SMALL, 600)
    scores = reference.topk.selection_scores(batch.q, batch.k, SMALL)
    assert reference.topk.close_calls(scores, SMALL.topk, 5.0).mean() < 0.01


def test_a_close_call_excuses_only_the_close_blocks():
    scores = np.array([[[INF, 1, 1 + 1e-7, 0.5]]])
    assert_selects(np.int32([[[0, 1]]]), scores, 1.0)
    for wrong in ([0, 3], [1, 2], [2, 0], [0, 0], [0, -1]):
        with pytest.raises(AssertionError):
            assert_selects(np.int32([[wrong]]), scores, 1.0)


def test_attend_is_masked_attention():
    batch = Batch(SMALL, (50, 200), group=3, dtype="float32")
    blocks = np.random.randint(-1, 7, (2, 50, 4))
    blocks[..., 2] = 1
    keys = np.arange(200)
    visible = (blocks[..., None] == keys // 32).any(axis=2) & (keys <= keys[150:, None])
    q, k, v = (torch.tensor(x).double().transpose(0, 1) for x in (batch.q, batch.k, batch.v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, torch.tensor(visible.repeat(3, axis=0)), enable_gqa=True
    )
    result = reference.topk.attend(batch.q, batch.k, batch.v, blocks, SMALL)
    np.testing.assert_allclose(result.out, expected.transpose(0, 1), atol=1e-12)


def test_chosen_rows_are_rows_of_the_whole():
    batch, rows = Batch(SMALL, (40, 300), 0, 170), [209, 3, 40, 39]
    arguments = batch.q, batch.k, batch.v, SMALL
    whole = reference.topk.attention(*arguments, **batch.offsets)
    part = reference.topk.attention(*arguments, **batch.offsets, rows=rows)
    np.testing.assert_allclose(part.out, whole.out[rows], atol=1e-12)
    np.testing.assert_allclose(part.lse, whole.lse[:, rows], atol=1e-12)


def test_a_compressed_key_stands_where_its_window_ends():
    k = np.arange(16.0).reshape(4, 4, 1, 1)
    cache, config = (k, k, np.zeros((4, 2, 1, 1))), topk.Config(kernel=4, stride=2, block=4)
    compressed = reference.topk.update_compressed(cache, [[2, 0, 3]], [4], [11], config)
    assert compressed.reshape(4, 2).tolist() == [[5.5, 1.5], [0, 0], [0, 0], [7.5, 0]]


def test_decode_is_prefill():
    pages = Pages(SMALL, 300, new_tokens=3)
    cache = pages.k, pages.v, pages.expected_compressed([0]).astype(np.float16)
    result = reference.topk.decode(pages.q, cache, pages.table, pages.lengths, SMALL)
    slots = pages.slots(0, 0, 300)
    expected = reference.topk.attention(pages.q[0], pages.k[slots], pages.v[slots], SMALL)
    np.testing.assert_array_equal(result.out[0], expected.out)
