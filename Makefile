# Each target sets up what it needs. CMAKE_ARGS reaches CMake, and ARGS reaches the demo or pytest.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/make

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP := $(BIN)/python -m pip install
HAS_GPU = $(shell command -v nvcc >/dev/null && nvidia-smi -L >/dev/null 2>&1 && echo yes)
HAS_GTEST = $(shell $(CXX) -x c++ -E -include gtest/gtest.h /dev/null >/dev/null 2>&1 && echo yes)
GTEST := $(abspath $(BUILD))-gtest/usr
export CMAKE_PREFIX_PATH := $(CMAKE_PREFIX_PATH):$(GTEST)
CXX_SOURCES = $(shell find include src tests/cpp examples -regex '.*\.\(h\|cpp\|cu\|cuh\)')
TIDY_SOURCES ?= $(filter %.cpp,$(CXX_SOURCES))
JOBS ?= $(shell nproc)
# The tests that meet a dependency: the bindings, the integrations, files and the command.
LOWEST_TESTS = test_arrays or test_bad or test_pytorch or test_process or test_released \
  or test_transformers or test_diffusers or test_compat or test_checkpoint or test_sparse_linear \
  or test_cli or test_prune_command or test_bench_plot or test_docs or test_flash or test_sdpa
# Other instruction sets, and the compiling of whole video models, which takes minutes.
NOT_LOWEST = cpu-baseline or cpu-avx512 or (test_diffusers and compile)

PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses $(JOBS) --maxprocesses 8
CUDA_HEADERS = $(dir $(realpath $(shell command -v nvcc)))../include
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
endif

.PHONY: run test test-ptx test-lowest wheel lint format
.NOTPARALLEL:

# PyTorch is a large download, and the demo needs it only to hold GPU tensors.
run: $(VENV)/.has-base $(if $(HAS_GPU),$(VENV)/.has-torch)
	$(call build,OFF)
	$(BIN)/skiptile demo $(ARGS)

test: $(VENV)/.has-base $(VENV)/.has-test $(if $(HAS_GTEST),,$(GTEST))
	$(call build,ON)
	ctest --test-dir $(BUILD) --verbose --no-tests=error
	$(PYTEST) $(ARGS)

# The code that Ampere and later GPUs get, on any GPU: the driver compiles it from sm_80 PTX.
test-ptx: export CMAKE_ARGS += -DSKIPTILE_CUDA=ON -DSKIPTILE_CUDA_ARCHITECTURES=80-virtual
test-ptx: BUILD := $(BUILD)-ptx
test-ptx: $(VENV)/.has-base $(VENV)/.has-test
	$(call build,OFF)
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(PYTEST) -k cuda $(ARGS)

# A wheel that was built with the newest tools, beside the oldest dependencies that we declare.
test-lowest: $(VENV)/.has-base
	rm -f $(BUILD)-lowest/*.whl
	$(BIN)/python -m pip wheel --no-build-isolation --no-deps --wheel-dir $(BUILD)-lowest . \
	  --config-settings cmake.define.SKIPTILE_BOUNDED_WAITS=ON
	$(MAKE) VENV=$(VENV)-lowest $(VENV)-lowest/.has-lowest
	$(VENV)-lowest/bin/python -m pip install --force-reinstall --no-deps $(BUILD)-lowest/*.whl
	$(VENV)-lowest/bin/python -m pip check
	$(subst $(BIN),$(VENV)-lowest/bin,$(PYTEST)) -k '($(LOWEST_TESTS)) and not ($(NOT_LOWEST))' $(ARGS)

wheel: $(VENV)/.has-base
	$(BIN)/python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist . \
	  --config-settings cmake.define.SKIPTILE_CUDA=ON \
	  --config-settings cmake.define.SKIPTILE_CUDA_ARCHITECTURES=RELEASE

# clang-tidy sees the CPU kernels as AVX2 alone, which takes a third of the time.
lint: $(VENV)/.has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	clang-format --dry-run --Werror $(CXX_SOURCES)
	ffi=$$(echo $(VENV)/lib/python*/site-packages/tvm_ffi/include); \
	printf '%s\n' $(TIDY_SOURCES) | xargs -P $(JOBS) -I {} clang-tidy --quiet {} -- \
	  -std=c++20 -fopenmp -Iinclude -Isrc -Itests/cpp -isystem "$$ffi" -mavx2 -mfma -mf16c \
	  -DSKIPTILE_ISA=avx2 -DSKIPTILE_ISA_VALUE=kAvx2 -DSKIPTILE_WITH_CUDA=1 -isystem $(CUDA_HEADERS)

format: $(VENV)/.has-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	clang-format -i $(CXX_SOURCES)

# An editable install whose one CMake tree also holds the C++ tests, so nvcc runs once for both.
build = $(PIP) --verbose --no-build-isolation --no-deps --editable . \
  --config-settings build-dir=$(BUILD) --config-settings cmake.define.SKIPTILE_TESTS=$(1) \
  --config-settings cmake.define.SKIPTILE_BOUNDED_WAITS=ON

# Unpacked and not installed, which needs no root. If that fails, CMake says what to install.
$(GTEST):
	mkdir -p $(@D)
	-cd $(@D) && apt-get download libgtest-dev && dpkg --extract libgtest-dev_*.deb .

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --quiet 'pip>=23.1'

# A group is "base", "all", "lowest" or an extra of pyproject.toml. Most of its modules are never
# imported, so Python compiles the others on first use, and must be free to keep them.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -c "$$PRINT_GROUP" $* > $@.txt
	$(PIP) --no-compile --requirement $@.txt
	$(if $(filter base,$*),$(PIP) --quiet pip $$($(BIN)/python -c "$$PRINT_MISSING_TOOLS"))
	mv $@.txt $@

define PRINT_GROUP
import sys
try:
    import tomllib
except ImportError:
    from pip._vendor import tomli as tomllib
with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
project = settings["project"]
base = settings["build-system"]["requires"] + project["dependencies"]
extras = project["optional-dependencies"]
lowest = [line.replace(">=", "==") for line in project["dependencies"] + extras["test"]]
groups = {"base": base, "all": sum(extras.values(), base), "lowest": lowest, **extras}
print(*groups[sys.argv[1]], sep="\n")
endef

# CMake and Ninja, where the system's are missing or too old.
define PRINT_MISSING_TOOLS
from scikit_build_core.build import get_requires_for_build_editable
print(*get_requires_for_build_editable())
endef
export PRINT_GROUP PRINT_MISSING_TOOLS
