"""Lengths, offsets and page numbers out of range: the CPU refuses, the GPU skips that sequence."""

from dataclasses import dataclass

import numpy as np
import pytest
from attention_helpers import inputs_in
from attention_problems import PACKED_FORMS, PADDED_FORMS, PAGED_FORMS, Problem, out_shape
from helpers import CPU_BACK_ENDS, GPU_BACK_ENDS, Arena, assert_same_bits, on, raises, to_numpy

import skiptile

PAGE_SIZE = 16
# The queries and keys of three sequences. The longest are last. Decoding splits its keys.
PHASES = {"prefill": ((40, 3, 70), (90, 208, 208)), "decode": ((1, 1, 2), (90, 2048, 2048))}


@dataclass
class Fault:
    forms: list
    argument: str
    at: int | tuple
    value: object  # or a function of the good arrays
    sequence: int | None  # the one that is skipped; None if the others' rows are in doubt too


def capacity(arrays):
    return arrays["page_table"].shape[1] * PAGE_SIZE


def last_offset(name, step):
    return lambda arrays: arrays[name][-1] + step


def below_the_one_before(name):
    return lambda arrays: arrays[name][-2] - 1


FAULTS = {
    "key_length_too_long": Fault(PADDED_FORMS, "key_lengths", 1, lambda a: a["k"].shape[1] + 1, 1),
    "key_length_negative": Fault(PADDED_FORMS, "key_lengths", 1, -1, 1),
    "length_past_the_table": Fault(PAGED_FORMS, "lengths", 1, lambda a: capacity(a) + 1, 1),
    "length_negative": Fault(PAGED_FORMS, "lengths", 1, -1, 1),
    "length_past_32_bits": Fault(PAGED_FORMS, "lengths", 1, 2**32 + 5, 1),
    "first_page_negative": Fault(PAGED_FORMS, "page_table", (1, 0), -1, 1),
    "last_page_absent": Fault(PAGED_FORMS, "page_table", (2, -1), lambda a: len(a["k_pages"]), 2),
    "page_past_32_bits": Fault(PAGED_FORMS, "page_table", (1, 9), 2**32 + 1, 1),
    "query_offsets_negative": Fault(PACKED_FORMS, "cu_seqlens_q", 0, -1, 0),
    "query_offsets_overrun": Fault(
        PACKED_FORMS, "cu_seqlens_q", 3, last_offset("cu_seqlens_q", 1), 2
    ),
    "query_offsets_past_32_bits": Fault(
        PACKED_FORMS, "cu_seqlens_q", 3, last_offset("cu_seqlens_q", 2**32), 2
    ),
    "query_offsets_fall": Fault(PACKED_FORMS, "cu_seqlens_q", 2, 0, None),
    "key_offsets_negative": Fault(["varlen"], "cu_seqlens_k", 0, -1, 0),
    "key_offsets_overrun": Fault(["varlen"], "cu_seqlens_k", 3, last_offset("cu_seqlens_k", 1), 2),
    "key_offsets_fall": Fault(
        ["varlen"], "cu_seqlens_k", 3, below_the_one_before("cu_seqlens_k"), 2
    ),
}
each_fault = pytest.mark.parametrize(
    ("form", "name"), [(form, name) for name, fault in FAULTS.items() for form in fault.forms]
)
each_bound = pytest.mark.parametrize(
    ("form", "bound"),
    [("varlen", "max_seqlen_q"), ("varlen", "max_seqlen_k"), ("packed_paged", "max_seqlen_q")],
)
on_gpus = on(*(pytest.param(name, marks=pytest.mark.memcheck) for name in GPU_BACK_ENDS))


def spoilt(arrays, fault):
    bad = arrays[fault.argument].copy()
    bad[fault.at] = fault.value(arrays) if callable(fault.value) else fault.value
    return {**arrays, fault.argument: bad}


def problem_of(form, phase):
    return Problem(form, *PHASES[phase], indices="int64", page_size=PAGE_SIZE, causal=True)


def assert_refused(problem, arrays, device, mention, **changed):
    arena = Arena(device)
    tensors, _ = inputs_in(arena, **arrays)
    out = arena.output("out", out_shape(arrays), problem.dtype)
    before = to_numpy(out)
    with raises(ValueError, f"attention.{problem.operation}", mention):
        problem.call(tensors, out=out, **changed)
    assert_same_bits(out, before)
    arena.assert_only_outputs_changed()
    skiptile.check()  # nothing is left for later


def assert_skipped(problem, good, bad, device, mention, sequence, **changed):
    arena = Arena(device, guard_bytes=0)
    tensors, _ = inputs_in(arena, **bad)
    out = arena.output("out", out_shape(bad), problem.dtype)
    _, lse = problem.call(tensors, out=out, return_lse=True, **changed)
    with raises(ValueError, f"attention.{problem.operation}", mention):
        skiptile.check()
    skiptile.check()
    arena.assert_only_outputs_changed()
    if sequence is None:
        return
    exact = problem.exact(good)
    if problem.form in PACKED_FORMS:
        rows = slice(*good["cu_seqlens_q"][sequence : sequence + 2])
        exact.out[rows], exact.lse[:, rows] = 0, -np.inf
    else:
        exact.out[sequence], exact.lse[sequence] = 0, -np.inf
    problem.assert_solved(good, out, lse, exact)


@on(*CPU_BACK_ENDS)
@each_fault
def test_refused_before_any_write(device, form, name):
    problem, fault = problem_of(form, "prefill"), FAULTS[name]
    assert_refused(problem, spoilt(problem.arrays(), fault), device, fault.argument)


@on_gpus
@each_fault
@pytest.mark.parametrize("phase", PHASES)
def test_only_its_own_sequence_is_skipped(device, form, name, phase):
    problem, fault = problem_of(form, phase), FAULTS[name]
    good = problem.arrays()
    assert_skipped(problem, good, spoilt(good, fault), device, fault.argument, fault.sequence)


@on("cpu", *GPU_BACK_ENDS)
@each_bound
def test_a_sequence_above_its_bound(device, form, bound):
    problem = Problem(form, (40, 300, 3), (90, 400, 17))
    arrays, changed = problem.arrays(), {bound: problem.options[bound] - 1}
    if device == "cpu":
        assert_refused(problem, arrays, device, bound, **changed)
    else:
        assert_skipped(problem, arrays, arrays, device, bound, 1, **changed)
