"""What each process of test_distributed.py runs. It lists the checks that passed in a file."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import raises

from skiptile import video
from skiptile.integrations import distributed

OPERATION = "distributed.video_attention"
LAYOUT = video.Layout(5, 37, 12)  # 197 tokens, a prime


def sequence(layout, batch=2, heads=5, kv_heads=None, head_dim=64, dtype=torch.float32):
    """The same q, k and v on every rank, as strided slices of one buffer."""
    counts = [heads, *[heads if kv_heads is None else kv_heads] * 2]
    generator = torch.Generator().manual_seed(0)
    packed = torch.randn(batch, layout.tokens, sum(counts), head_dim, generator=generator)
    return packed.to(dtype).split(counts, dim=2)


def assert_as_in_one_process(tensors, layout, group=None, **options):
    options = {"half_width": 20, **options}
    own = distributed.token_slice(layout, group=group)
    shards = [x[:, own] for x in tensors]
    actual = distributed.video_attention(*shards, layout, group=group, **options)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, video.attention(*tensors, layout, **options)[:, own])


def slices_are_those_of_tensor_split():
    for tokens in (0, 1, 2, 6, 7, 8):
        whole = torch.arange(tokens)
        expected = whole.tensor_split(dist.get_world_size())[dist.get_rank()]
        assert torch.equal(whole[distributed.token_slice(video.Layout(1, tokens))], expected)


def even_shares():
    layout = video.Layout(6, 30)
    assert_as_in_one_process(sequence(layout, batch=1, heads=6, head_dim=128), layout, sink=30)


def uneven_shares_with_profiled_heads():
    tensors = sequence(LAYOUT, heads=7)
    options = {"text_lengths": torch.tensor([3, 12]), "scale": 0.2, "samples": 9, "seed": 4}
    assert video.profile(*tensors, LAYOUT, half_width=20, **options).unique().tolist() == [0, 1]
    assert_as_in_one_process(tensors, LAYOUT, **options)


def given_head_kinds_and_leading_text():
    layout = video.Layout(5, 37, 12, text_first=True)
    kinds = torch.tensor([[0, 1, 1, 0, 1], [1, 0, 0, 0, 1]])
    assert_as_in_one_process(sequence(layout), layout, head_kinds=kinds, sink=7)


def half_precision():
    for dtype in (torch.bfloat16, torch.float16):
        assert_as_in_one_process(sequence(LAYOUT, dtype=dtype), LAYOUT)


def eight_bits():
    assert_as_in_one_process(sequence(LAYOUT), LAYOUT, precision="int8")


def grouped_heads():
    assert_as_in_one_process(sequence(LAYOUT, heads=10, kv_heads=5), LAYOUT)
    assert_as_in_one_process(sequence(LAYOUT, heads=4, kv_heads=1), LAYOUT)


def fewer_heads_or_tokens_than_ranks():
    assert_as_in_one_process(sequence(LAYOUT, heads=1), LAYOUT)
    for layout in (video.Layout(1, 1), video.Layout(0, 0)):
        assert_as_in_one_process(sequence(layout), layout)
    assert_as_in_one_process(sequence(LAYOUT, batch=0), LAYOUT)
    assert_as_in_one_process(sequence(LAYOUT, heads=0), LAYOUT)


def a_group_of_some_ranks():
    group = dist.new_group(list(range(1, dist.get_world_size())))
    if dist.get_rank() > 0:
        assert_as_in_one_process(sequence(LAYOUT), LAYOUT, group)
    else:
        with raises(ValueError, "distributed.token_slice", "group"):
            distributed.token_slice(LAYOUT, group=group)


def bad_arguments_raise_on_every_rank():
    whole = sequence(LAYOUT, heads=1)
    q, k, v = (x[:, distributed.token_slice(LAYOUT)] for x in whole)
    doubled = torch.cat([k, k], dim=2)
    for kind, operation, mention, change in (
        (ValueError, OPERATION, LAYOUT.tokens, {"q": whole[0]}),
        (ValueError, OPERATION, "v", {"v": v[:1]}),
        (ValueError, OPERATION, "dimensions", {"k": k[0]}),
        (ValueError, OPERATION, "divide", {"k": doubled, "v": doubled}),
        (TypeError, OPERATION, "torch.float16", {"k": k.half()}),
        (ValueError, OPERATION, "meta", {"v": v.to("meta")}),
        (TypeError, OPERATION, "ndarray", {"q": q.numpy()}),
        (ValueError, OPERATION, "gradient", {"q": q.clone().requires_grad_()}),
        (ValueError, OPERATION, "head_kinds", {"head_kinds": torch.zeros(2, 4, dtype=torch.int32)}),
        (ValueError, OPERATION, "precision", {"precision": "fp4"}),
        (ValueError, "video.attention", "half_width", {"half_width": 0}),
        (ValueError, "video.attention", "text_lengths", {"text_lengths": torch.tensor([1])}),
        (ValueError, "video.attention", 13, {"text_lengths": torch.tensor([1, 13])}),
    ):
        arguments = {"q": q, "k": k, "v": v, "layout": LAYOUT, "half_width": 20, **change}
        with raises(kind, operation, mention):
            distributed.video_attention(**arguments)
    assert_as_in_one_process(whole, LAYOUT)  # no message was left half sent


CHECKS = (
    slices_are_those_of_tensor_split,
    even_shares,
    uneven_shares_with_profiled_heads,
    given_head_kinds_and_leading_text,
    half_precision,
    eight_bits,
    grouped_heads,
    fewer_heads_or_tokens_than_ranks,
    a_group_of_some_ranks,
    bad_arguments_raise_on_every_rank,
)


def torchrun(ranks, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, *loopback, *program],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    with (Path(sys.argv[1]) / f"rank{dist.get_rank()}.txt").open("w") as passed:
        for check in CHECKS:
            check()
            print(check.__name__, file=passed)
    dist.barrier()
    dist.destroy_process_group()
