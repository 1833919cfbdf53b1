"""Video attention over several processes, under torchrun on gloo."""

import os
import subprocess
import sys

import distributed_ranks
import pytest
from helpers import on, raises

from skiptile import video
from skiptile.integrations import distributed


@on("cpu")
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_its_part_of_one_process_result(device, ranks, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, *loopback, distributed_ranks.__file__, tmp_path],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    names = [check.__name__ for check in distributed_ranks.CHECKS]
    for rank in range(ranks):
        assert (tmp_path / f"rank{rank}.txt").read_text().split() == names


def test_it_asks_for_a_process_group():
    with raises(RuntimeError, "distributed.token_slice", "init_process_group"):
        distributed.token_slice(video.Layout(2, 3))
