"""What an operation owes the process around it: signals, threads and memory."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import on_each_device, raises

from skiptile import adaptive, attention, compat, sparse24, topk, video


class Stop(Exception):
    pass


def endless(*shape):
    return torch.randn(shape[-1]).expand(shape)


def long_linear():
    sparse24.linear(endless(2**22, 2**16), sparse24.pack(torch.zeros(64, 2**16)))


def long_product():
    values, meta = (x.expand(2**12, -1) for x in sparse24.compress(torch.zeros(1, 2**20)))
    sparse24.add_product_(torch.zeros(2**12, 2**14), values, meta, endless(2**14, 2**20))


TOKENS = 2**20
LONG_CALLS = {
    "dense": lambda: attention.dense(*[endless(1, TOKENS, 1, 64)] * 3),
    "adaptive": lambda: adaptive.attention(*[endless(1, TOKENS // 2, 1, 64)] * 3, density=0.9),
    "numpy": lambda: attention.dense(*[endless(1, TOKENS, 1, 64).numpy()] * 3),
    "select": lambda: topk.select(endless(TOKENS, 64, 64), endless(TOKENS, 1, 64), topk.Config()),
    "video": lambda: video.attention(
        *[endless(1, TOKENS, 1, 64)] * 3, video.Layout(64, TOKENS // 64), half_width=TOKENS
    ),
    "linear": long_linear,
    "product": long_product,
}


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize("call", LONG_CALLS.values(), ids=LONG_CALLS)
def test_a_signal_ends_a_call_that_would_take_many_minutes(call, threads):
    def stop(*_):
        raise Stop

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    before = signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(Stop):
            call()
    finally:
        signal.signal(signal.SIGALRM, before)
    ones = torch.ones(1, 300, 2, 8)
    assert torch.allclose(attention.dense(ones, ones, ones), ones)


IN_A_NEW_THREAD = """
import os, threading, numpy, torch
from skiptile import attention
torch.set_num_threads(1)
x = {array}((1, 2048, 4, 64), dtype={dtype})
def count():
    before = len(os.listdir("/proc/self/task"))
    attention.dense(x, x, x)
    print(len(os.listdir("/proc/self/task")) - before)
threading.Thread(target=count).start()
"""


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_new_thread_keeps_to_pytorchs_number_of_threads(library):
    program = IN_A_NEW_THREAD.format(array=f"{library}.ones", dtype=f"{library}.float32")
    environment = {**os.environ, "OMP_NUM_THREADS": "4"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"0\n"


AFTER_A_FORK = """
import os, signal, torch
from skiptile import attention
x = torch.ones(1, 512, 4, 64)
attention.dense(x, x, x)
if os.fork() == 0:
    signal.alarm(120)  # ends a child that hangs; its work takes milliseconds
    torch.set_num_threads(1)
    print(attention.dense(x, x, x).mean().item(), flush=True)
else:
    os.wait()
os._exit(0)
"""


def test_a_forked_child_works_on_one_thread_as_the_docs_say():
    command, environment = [sys.executable, "-c", AFTER_A_FORK], {"OMP_NUM_THREADS": "2"}
    assert subprocess.check_output(command, env=os.environ | environment) == b"1.0\n"


def repeated(device, *shape):
    """A view of one element. No machine has room for a result of these sizes."""
    if device == "numpy":
        return np.broadcast_to(np.float16(0), shape)
    return torch.zeros((), dtype=torch.float16, device=device).expand(shape)


def past_each_limit(device):
    q, k = repeated(device, 2_000_001, 32768, 128), repeated(device, 2_000_001, 512, 128)
    long, layout = repeated(device, 1, 2**31, 4096, 64), video.Layout(2, 2**30)
    wide = repeated(device, 2**31, 2**20)
    kinds = repeated(device, 1, 4096)
    return {
        "topk.attention": (lambda: topk.attention(q, k, k, topk.Config()), 2_000_000),
        "attention.dense": (lambda: attention.dense(long, long, long, return_lse=True), 2**29),
        "video.attention": (lambda: video.attention(*[long] * 3, layout, half_width=1), 2**29),
        "video.place": (lambda: video.place(long, layout, kinds), 2**30),
        "sparse24.prune": (lambda: sparse24.prune(wide), 2**30),
        "sparse24.compress": (lambda: sparse24.compress(wide), 2**30),
    }


@on_each_device
@pytest.mark.parametrize("operation", past_each_limit("numpy"))
def test_a_limit_is_named_even_if_the_result_would_not_fit(device, operation):
    for framework in (device, "numpy"):
        call, limit = past_each_limit(framework)[operation]
        with raises(ValueError, operation, limit):
            call()


def test_linear_and_the_drop_ins_name_their_limits_too():
    packed = sparse24.pack(torch.zeros(2**14, 4, dtype=torch.float16))
    with raises(ValueError, "sparse24.linear", 2**30):
        sparse24.linear(repeated("cpu", 2**32, 4), packed)
    x = repeated("cpu", 1, 4096, 2**31, 64)
    with raises(ValueError, "video.place", 2**30):
        compat.ref_hunyuan_sparse_head_placement(x, x, x, torch.zeros(1, 4096).int(), 0, 2, 2**30)


@on_each_device
def test_within_the_limits_the_allocators_own_error_is_raised(device):
    error = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    for framework, kind in ((device, error), ("numpy", MemoryError)):
        with pytest.raises(kind, match="allocate"):
            sparse24.prune(repeated(framework, 2**28, 2**20))
