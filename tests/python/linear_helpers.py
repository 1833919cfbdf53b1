"""Problems for sparse24.linear, made and judged with PyTorch so that large ones stay on the GPU."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from helpers import BF16_BACK_ENDS, CPU_BACK_ENDS, GPU_BACK_ENDS

from skiptile import sparse24

FP8 = torch.float8_e4m3fn
HALVES = [torch.bfloat16, torch.float16]
RESULT_DTYPES = [*HALVES, torch.float32]
_DTYPES = {
    **dict.fromkeys(("cpu", *CPU_BACK_ENDS), (*RESULT_DTYPES, FP8)),
    **dict.fromkeys(BF16_BACK_ENDS, (torch.bfloat16,)),
    "cuda": (*HALVES, FP8),
    "cuda-sm80": HALVES,
}
# On both sides of each size at which a GPU takes another tile.
TOKEN_COUNTS = [1, 8, 16, 17, 33, 64, 90, 100, 128, 150, 185, 200, 256, 257, 500, 600, 1024, 2100]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def with_dtypes(*back_ends, only=None):
    """Run a test on these back ends, with each `dtype` that the back end multiplies."""
    pairs = [
        pytest.param(back_end, dtype, id=f"{back_end}-{name_of(dtype)}")
        for back_end in back_ends
        for dtype in _DTYPES[back_end]
        if only is None or dtype in only
    ]
    return pytest.mark.parametrize(("device", "dtype"), pairs, indirect=["device"])


each_kernel = with_dtypes(*CPU_BACK_ENDS, *BF16_BACK_ENDS, *GPU_BACK_ENDS)
each_gpu_kernel = with_dtypes(*GPU_BACK_ENDS)


@dataclass(frozen=True)
class Problem:
    x: torch.Tensor
    weight: torch.Tensor  # dense
    bias: torch.Tensor | None
    scale: torch.Tensor | None
    x_scale: torch.Tensor | None

    @property
    def result_dtype(self):
        return torch.bfloat16 if self.x.dtype == FP8 else self.x.dtype

    def changed(self, change, *names):
        """With `change(name, tensor)` in place of the named tensors, by default all."""
        present = [name for name in names or vars(self) if getattr(self, name) is not None]
        return replace(self, **{name: change(name, getattr(self, name)) for name in present})

    def to(self, device):
        return self.changed(lambda _, tensor: tensor.to(device))

    def first(self, tokens):
        """The first tokens, in memory of their own, so that a memory checker sees an overrun."""
        return self.changed(lambda _, tensor: tensor[:tokens].clone(), "x", "x_scale")

    def pack(self):
        if self.weight.is_cuda and self.weight.dtype == FP8 and not has_hopper():
            pytest.skip("fp8 needs a Hopper GPU")
        return sparse24.pack(self.weight, scale=self.scale)

    def run(self, packed=None, **options):
        packed = packed or self.pack()
        return sparse24.linear(self.x, packed, self.bias, x_scale=self.x_scale, **options)

    def in_dtype(self, dtype):
        """What plain PyTorch gives."""
        result = self.x.to(dtype) @ self.weight.to(dtype).T
        if self.x_scale is not None:
            result = result * self.x_scale[..., None]
        if self.scale is not None:
            result = result * self.scale
        return (result if self.bias is None else result + self.bias).to(dtype)

    def exact(self):
        return self.in_dtype(torch.float64)

    def magnitude(self):
        return self.changed(lambda _, tensor: tensor.double().abs()).exact()


def has_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


def _problem(draw, draw_scale, dtype, tokens, rows, columns):
    torch.manual_seed(np.random.randint(2**31))
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    dense = draw((rows, columns))
    # Random scores give all six pairs of columns, and some groups with fewer than two non-zeros.
    weight = sparse24.prune(dense, torch.rand_like(dense)).to(dtype)
    x, bias = draw((*tokens, columns)).to(dtype), draw((rows,))
    if dtype == FP8:
        return Problem(x, weight, bias.bfloat16(), draw_scale((rows,)), draw_scale(tokens))
    return Problem(x, weight, bias.to(dtype), None, None)


def integer_problem(device, dtype, tokens, rows, columns):
    """Small integers, and scales that are powers of two, so that fp32 holds every result."""

    def draw(shape):
        return torch.randint(-3, 4, shape, device=device, dtype=torch.float32)

    def draw_scale(shape):
        return (1 << torch.randint(0, 3, shape, device=device)).float() / 2

    return _problem(draw, draw_scale, dtype, tokens, rows, columns)


def normal_problem(device, dtype, tokens, rows, columns):
    def draw(shape):
        return torch.randn(shape, device=device)

    def draw_scale(shape):
        return torch.rand(shape, device=device) + 0.25

    return _problem(draw, draw_scale, dtype, tokens, rows, columns)


def mismatch(result, exact):
    """Where `result` is not `exact` rounded once, in words; empty if nowhere."""
    assert result.shape == exact.shape
    result = result.to(exact.device)
    wrong = result != exact.to(result.dtype)
    if not wrong.any():
        return ""
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    return (
        f"{len(places)} of {list(result.shape)} are wrong, from {places.amin(0).tolist()} to "
        f"{places.amax(0).tolist()}; {list(first)} is {result[first].item()}, "
        f"not {exact[first].item()}"
    )


def assert_exact(result, exact):
    assert not (words := mismatch(result, exact)), words


def assert_exact_for_each(token_counts, problem, exact, spare_tokens=256):
    """Each count's result is exact, and the memory after it untouched. Names every failure."""
    packed, failures = problem.pack(), []
    for tokens in token_counts:
        shape = (tokens + spare_tokens, len(problem.weight))
        buffer = torch.full(shape, torch.nan, dtype=problem.result_dtype, device=problem.x.device)
        problem.first(tokens).run(packed, out=buffer[:tokens])
        if words := mismatch(buffer[:tokens], exact[:tokens]):
            failures.append(words)
        if not buffer[tokens:].isnan().all():
            failures.append(f"{tokens} tokens: wrote past the last")
    assert not failures, "\n".join(failures)


def assert_accurate(result, problem):
    """Each element is an fp32 sum rounded once, and the worst is within twice PyTorch's error."""
    exact, info = problem.exact(), torch.finfo(result.dtype)
    error = (result.double() - exact).abs()
    # Tensor cores truncate as they add, and with fp8 they keep 14 bits.
    summing = 2.0**-21 if not result.is_cuda else 2.0**-11 if problem.x.dtype == FP8 else 2.0**-17
    allowed = info.eps / 2 * (exact.abs() + info.tiny) + summing * problem.magnitude()
    assert (error / allowed).max().item() <= 1
    plain_error = (problem.in_dtype(problem.result_dtype).double() - exact).abs().max().item()
    few_ulp = 4 * torch.finfo(problem.result_dtype).eps * exact.abs().max().item()
    assert error.max().item() <= max(2 * plain_error, few_ulp)
