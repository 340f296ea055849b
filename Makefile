# The front door. CMake does the building, and scripts/toolchain.py fetches the tools that are missing.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BUILD := build/c
VENV := .venv/bin
CTEST = $(dir $(CMAKE))ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $(JOBS)
C_FILES = $(shell git ls-files -co --exclude-standard '*.c' '*.h' '*.cu' '*.cuh' '*.cpp')
# CI installs with uv, which is faster. Elsewhere pip does, since it knows the user's settings.
INSTALL = $(if $(CI),$(VENV)/uv pip install --python $(VENV)/python,$(VENV)/pip install --no-compile) --quiet

# $(call build,targets,CMake options)
build = $(CMAKE) -S . -B $(BUILD) --log-level=WARNING \
	  $(if $(NVCC),-DTHINMAT_CUDA=ON -DTHINMAT_NVCC=$(NVCC),-DTHINMAT_CUDA=OFF) $(if $(CI),-DTHINMAT_WERROR=ON) $(2) \
	&& $(CMAKE) --build $(BUILD) -j $(JOBS) --target $(1)

.PHONY: all run test test-c test-sim test-python test-gpu test-arm test-package test-vllm dist docs fit-costs fuzz lint format clean

all:
	$(call build,thinmat thinmat_static thinmat-bench)

run:
	$(call build,thinmat-bench)
	$(BUILD)/thinmat-bench $(ARGS)

test: test-c $(if $(filter OFF,$(THINMAT_CUDA)),,test-sim) test-python

# With REUSE_WHEEL=1, these two take the kernels that `dist` compiled, but for a sample that NVCC compiles itself.
ifdef REUSE_WHEEL
SAMPLE_KERNELS := *_hopper_sm90_linear_bf16_cu.c *_attention_gpu_sm90_backward_cu.c *_gpu_sm80_linear_cu.c
test-c test-sim: BUILD := build/reusing
test-c test-sim: REUSING := -DTHINMAT_PREBUILT_IMAGES=$(CURDIR)/build/dist/images
test-c test-sim: wheel-kernels
.PHONY: wheel-kernels
wheel-kernels: dist
	rm -f $(addprefix build/dist/images/,$(SAMPLE_KERNELS))
endif

test-c:
	$(call build,all,-DTHINMAT_TESTS=ON $(REUSING))
	$(CTEST) -L cpu

# The two share a build folder, so under `make -j test` they take turns.
test-sim: $(if $(filter test test-c,$(MAKECMDGOALS)),test-c)
	$(call build,sim-tests,-DTHINMAT_TESTS=ON $(REUSING))
	$(CTEST) -L sim

# CI tests the wheel that users get. Installing the checkout instead rebuilds only what has changed.
test-python: $(VENV)/clang-tidy $(if $(CI),dist)
	$(INSTALL) "$$(echo $(if $(CI),dist/*.whl,.))[test]"
	OMP_NUM_THREADS=1 $(VENV)/python -m pytest -m 'not gpu' -n $(JOBS) --maxprocesses 4 --dist loadfile --durations 20

# Offline: it needs nvcc, CMake, and a Python with PyTorch and pytest.
test-gpu: GPU_PYTHON = $(shell command -v $(if $(wildcard $(VENV)/pytest),$(abspath $(VENV)/python),$(PYTHON)))
test-gpu:
	$(call build,thinmat-tests python,-DTHINMAT_TESTS=ON -DTHINMAT_PYTHON=ON -DPython_EXECUTABLE=$(GPU_PYTHON))
	$(CTEST) -L gpu
	PYTHONPATH=$(CURDIR)/python $(GPU_PYTHON) -m pytest -m gpu --require-gpu

# Needs Debian's gcc-aarch64-linux-gnu and qemu-user.
test-arm: BUILD := build/aarch64
test-arm: NVCC :=
test-arm:
	$(call build,thinmat-tests,-DTHINMAT_TESTS=ON --toolchain cmake/aarch64.cmake)
	$(CTEST) -L cpu

# ARGS names the results to fit to (docs/internals/developing.md).
fit-costs:
	$(call build,thinmat-estimate)
	$(PYTHON) scripts/fit_costs.py $(BUILD)/libthinmat-estimate.so $(ARGS)

# Needs clang and libFuzzer.
fuzz: BUILD := build/fuzz
fuzz: NVCC :=
fuzz:
	$(call build,thinmat-fuzz,-DTHINMAT_TESTS=ON -DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS=-fsanitize=fuzzer-no-link)
	$(BUILD)/tests/thinmat-fuzz -artifact_prefix=$(BUILD)/ $(or $(ARGS),-max_total_time=60)

test-package: dist $(VENV)/clang-tidy
	tests/install/check_package.sh $(abspath $(VENV)/python)

# The newest vLLM, in an environment of its own, since it pins PyTorch. The tests need no GPU.
test-vllm: dist
	$(VENV)/uv venv --quiet --clear --python $(VENV)/python build/vllm
	$(VENV)/uv pip install --quiet --python build/vllm/bin/python --excludes tests/vllm/gpu-only.txt \
	  vllm pytest "$$(echo dist/*.whl)[models]"
	OMP_NUM_THREADS=1 build/vllm/bin/python -m pytest -m 'not gpu' tests/vllm

# An sdist, and a wheel built from it with the nvcc from PyPI.
dist: $(VENV)/uv
	rm -rf dist build/dist
	THINMAT_CUDA=$(if $(NVCC),WHEELS,OFF) $(VENV)/python -m build -Cbuild-dir=$(CURDIR)/build/dist \
	  $(if $(CI),--installer uv -Ccmake.define.THINMAT_WERROR=ON)

# The manual as a site, in build/site. A broken link fails it.
docs: $(VENV)/clang-tidy
	$(VENV)/mkdocs build --strict

lint: BUILD := build/lint
lint: $(VENV)/clang-tidy
	$(VENV)/clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(call build,help,-DTHINMAT_TESTS=ON -DTHINMAT_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV)/python)) >/dev/null
	$(VENV)/python scripts/tidy.py $(VENV)/clang-tidy $(BUILD)

format: $(VENV)/clang-tidy
	$(VENV)/clang-format -i $(C_FILES)
	$(VENV)/ruff check --fix-only
	$(VENV)/ruff format

clean:
	rm -rf build dist python/thinmat/_backend/_native.abi3.so python/thinmat/thinmat-bench

$(VENV)/pip:
	$(PYTHON) -m venv .venv

# Apart from the rest, so that a wheel need not wait for PyTorch to download.
$(VENV)/uv: | $(VENV)/pip
	$(VENV)/pip install --quiet uv build

$(VENV)/clang-tidy: scripts/lint-requirements.txt | $(VENV)/uv
	$(INSTALL) -r $<
	@touch $@

# The name holds THINMAT_CUDA, so that one setting's tools do not outlast it.
build/%.mk: scripts/toolchain.py
	@mkdir -p build
	@$(PYTHON) $< $(basename $*) >$@.tmp && mv $@.tmp $@

ifneq ($(MAKECMDGOALS),clean)
include build/build$(addprefix .,$(THINMAT_CUDA)).mk
endif
ifneq ($(filter run test test-c,$(MAKECMDGOALS)),)
include build/baselines.mk
endif
