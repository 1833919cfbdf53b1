"""Run by torchrun: saves each rank's results of adaptive attention under diffusers' Ulysses."""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from diffusers_helpers import diffusers
from diffusers_long_models import long_model, result, sparse_layers

from skiptile.integrations.diffusers import enable_adaptive_attention

NAMES = "Wan", "Qwen-Image"


def results(name):
    """It enables once before the model is split, and once after."""
    model = long_model(name)
    enable_adaptive_attention(model, density=1, dense_steps=0, dense_layers=0)
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    config = diffusers.ContextParallelConfig(ulysses_degree=2, mesh=mesh)
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        model.enable_parallelism(config=config)
    exact = result(model, name)
    enable_adaptive_attention(model, density=0.25, dense_steps=0, dense_layers=0)
    sparse = result(model, name)
    densities = [row.density for row in sparse_layers(model)]
    return {"exact": exact, "sparse": sparse, "densities": densities}


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    for name in NAMES:
        torch.save(results(name), Path(sys.argv[1]) / f"{name}-{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
