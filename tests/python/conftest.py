import functools

import hypothesis
import numpy as np
import pytest
import torch

pytest.register_assert_rewrite("helpers", "attention_helpers", "linear_helpers", "topk_helpers")
pytest.register_assert_rewrite("diffusers_helpers", "transformers_helpers")

from helpers import BACK_ENDS  # noqa: E402

import skiptile  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    # The device fixture holds no state that one example could leave for the next.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("seeded"), max_examples=1500
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "compile: slow, because it runs PyTorch's compiler")
    config.addinivalue_line(
        "markers",
        "memcheck: a small GPU subset that reaches every kernel; run it under compute-sanitizer "
        "with PYTORCH_NO_CUDA_MEMORY_CACHING=1",
    )


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on every back end, unless it names its own."""
    chosen = any(
        mark.args[0] == "device" or mark.args[0][0] == "device"
        for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "device" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("device", BACK_ENDS, indirect=True)


@pytest.fixture(autouse=True)
def seed_generators():
    """Test data comes from NumPy's global generator, which Hypothesis seeds too, and PyTorch's."""
    np.random.seed(0)
    torch.manual_seed(0)


@functools.cache
def why_unavailable(back_end):
    platform = skiptile._native.platform()
    kind, _, isa = back_end.partition("-")
    if kind == "cuda" and not (platform.gpus and torch.cuda.is_available()):
        return f"no GPU: {platform.gpu_problem or 'PyTorch sees none'}"
    if kind == "cpu" and isa and isa not in platform.cpu_isas:
        return f"this CPU has no {isa}"
    return None


def pytest_runtest_setup(item):
    # Skipping here, not in the fixture, gives one summary line for each missing back end.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "device" in parameters and (reason := why_unavailable(parameters["device"])):
        pytest.skip(reason)


@pytest.fixture
def device(request, monkeypatch):
    """PyTorch's name for the back end's device, with the back end's ISA forced."""
    kind, _, isa = request.param.partition("-")
    monkeypatch.delenv("SKIPTILE_CHECK", raising=False)
    monkeypatch.delenv("SKIPTILE_GPU_ISA", raising=False)
    if isa:
        monkeypatch.setenv("SKIPTILE_CPU_ISA" if kind == "cpu" else "SKIPTILE_GPU_ISA", isa)
    yield kind
    if kind == "cuda":
        skiptile.check()  # a stray fault belongs to this test, not to the next
        if torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()  # parallel workers share the GPU


@pytest.fixture(scope="session")
def smollm2():
    """The name of a small trained model, once it has been fetched."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        transformers.AutoModelForCausalLM.from_pretrained(name, use_safetensors=True)
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot fetch {name}")
    return name
