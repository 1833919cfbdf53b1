"""Video attention over several processes, under torchrun on gloo."""

import distributed_ranks
import pytest
from helpers import on, raises

from skiptile import video
from skiptile.integrations import distributed


@on("cpu")
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_its_part_of_one_process_result(device, ranks, tmp_path):
    distributed_ranks.torchrun(ranks, distributed_ranks.__file__, tmp_path)
    names = [check.__name__ for check in distributed_ranks.CHECKS]
    for rank in range(ranks):
        assert (tmp_path / f"rank{rank}.txt").read_text().split() == names


def test_it_asks_for_a_process_group():
    with raises(RuntimeError, "distributed.token_slice", "init_process_group"):
        distributed.token_slice(video.Layout(2, 3))
