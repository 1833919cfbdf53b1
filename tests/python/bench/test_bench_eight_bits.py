"""The benchmark's cases in 8 bits compute what their baselines do."""

import pytest
import torch

from skiptile import bench, video
from skiptile._tools.models import VideoModel
from skiptile.bench.attention_shapes import Shape
from skiptile.bench.case import OWN_16_BITS

CAUSAL = Shape(1, 2048, 2048, 2, 1, 32, causal=True)
MODEL = VideoModel("tiny", 1, 2, 32, video.Layout(4, 200, 20), density=0.5)


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (bench.eight_bits.dense, [CAUSAL]),
        (bench.eight_bits.at_density, [CAUSAL, 0.5]),
        (bench.eight_bits.video_step, [MODEL]),
        (bench.eight_bits.float8_pages, [Shape(2, 3, 160, 2, 1, 32, causal=True)]),
    ],
)
def test_only_rounding_sets_them_apart(build, arguments):
    torch.manual_seed(0)
    workload = build("cpu", *arguments)
    exact = workload.baselines[OWN_16_BITS]()
    assert 0.001 < (workload.run() - exact).norm() / exact.norm() < 0.06
