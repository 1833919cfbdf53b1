"""Times each operation against a device copy and against PyTorch.

A family is a module with `cases(device)`, listed in `_FAMILIES`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from .._tools.errors import UsageError
from ..demo.inputs import Inputs
from . import (
    adaptive,
    adaptive_causal,
    attention,
    attention_options,
    attention_shapes,
    eight_bits,
    language_model,
    rope,
    rope_norm,
    sparse24,
    sparse24_linear,
    sparse24_model,
    topk,
    topk_attention,
    topk_models,
    video,
    video_attention,
    video_model,
)
from .case import Case, Method, matches
from .measure import Result, measure
from .timing import Timer

_FAMILIES = (
    rope,
    rope_norm,
    attention,
    attention_shapes,
    attention_options,
    adaptive,
    adaptive_causal,
    video,
    video_attention,
    eight_bits,
    topk,
    topk_attention,
    topk_models,
    sparse24,
    sparse24_linear,
    video_model,
    language_model,
    sparse24_model,
)


def select(device: str, patterns: Sequence[str], tensor_file: Path | None = None) -> list[Case]:
    cases: list[Case] = [case for family in _FAMILIES for case in family.cases(device)]
    if tensor_file:
        cases += topk_attention.captured_cases(device, Inputs.from_file(tensor_file))
    for pattern in patterns:
        if not any(matches(case.name, pattern) for case in cases):
            operations = ", ".join(dict.fromkeys(case.operation for case in cases))
            raise UsageError(
                f"no case on the {'CPU' if device == 'cpu' else 'GPU'} matches {pattern!r}; "
                f"--list names the cases, whose operations are {operations}"
            )
    wanted = patterns or ["*"]
    return [case for case in cases if any(matches(case.name, pattern) for pattern in wanted)]


def measure_all(
    cases: Sequence[Case],
    device: str,
    skipped_baselines: Sequence[str],
    announce: Callable[[int, Case], None],
) -> list[Result]:
    """Before each case, `announce` is told how many are done."""
    timer = Timer(device)
    results = {}
    # Once the profiler has run, every launch in the process costs more host time.
    order = sorted(range(len(cases)), key=lambda at: cases[at].method is Method.KERNELS_ONLY)
    for done, at in enumerate(order):
        announce(done, cases[at])
        results[at] = measure(cases[at], timer, skipped_baselines)
    return [results[at] for at in range(len(cases))]
