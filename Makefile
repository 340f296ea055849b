# The front door. CMake does the building, and scripts/toolchain.py fetches the tools that are missing.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BUILD := build/c
VENV := .venv/bin
CTEST = $(dir $(CMAKE))ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $(JOBS)
C_FILES = $(shell git ls-files -co --exclude-standard '*.c' '*.h' '*.cu' '*.cuh' '*.cpp')

# $(call build,targets,CMake options)
build = $(CMAKE) -S . -B $(BUILD) --log-level=WARNING \
	  $(if $(NVCC),-DTHINMAT_CUDA=ON -DTHINMAT_NVCC=$(NVCC),-DTHINMAT_CUDA=OFF) $(if $(CI),-DTHINMAT_WERROR=ON) $(2) \
	&& $(CMAKE) --build $(BUILD) -j $(JOBS) --target $(1)

.PHONY: all run test test-c test-sim test-python test-gpu test-arm test-package test-vllm dist fit-costs fuzz lint format clean

all:
	$(call build,thinmat thinmat_static thinmat-bench)

run:
	$(call build,thinmat-bench)
	$(BUILD)/thinmat-bench $(ARGS)

test: test-c $(if $(filter OFF,$(THINMAT_CUDA)),,test-sim) test-python

test-c:
	$(call build,all,-DTHINMAT_TESTS=ON)
	$(CTEST) -L cpu

# The two share a build folder, so under `make -j test` they take turns.
test-sim: $(if $(filter test test-c,$(MAKECMDGOALS)),test-c)
	$(call build,sim-tests,-DTHINMAT_TESTS=ON)
	$(CTEST) -L sim

# CI tests the wheel that users get. Installing the checkout instead rebuilds only what has changed.
test-python: $(VENV)/clang-tidy $(if $(CI),dist)
	$(VENV)/pip install --quiet "$$(echo $(if $(CI),dist/*.whl,.))[test]"
	OMP_NUM_THREADS=1 $(VENV)/python -m pytest -m 'not gpu' -n $(JOBS) --maxprocesses 4 --dist loadfile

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

# ARGS names the results to fit to (docs/internals/architecture.md).
fit-costs:
	$(call build,thinmat-estimate)
	$(PYTHON) scripts/fit_costs.py $(BUILD)/libthinmat-estimate.so $(ARGS)

# Needs clang and libFuzzer.
fuzz: BUILD := build/fuzz
fuzz: NVCC :=
fuzz:
	$(call build,thinmat-fuzz,-DTHINMAT_TESTS=ON -DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS=-fsanitize=fuzzer-no-link)
	$(BUILD)/tests/thinmat-fuzz -artifact_prefix=$(BUILD)/ $(or $(ARGS),-max_total_time=60)

test-package: dist
	tests/install/check_package.sh $(abspath $(VENV)/python)

# The newest vLLM, in an environment of its own, since it pins PyTorch. The tests need no GPU.
test-vllm: dist
	$(VENV)/uv venv --quiet --clear --python $(VENV)/python build/vllm
	$(VENV)/uv pip install --quiet --python build/vllm/bin/python --excludes tests/vllm/gpu-only.txt \
	  vllm pytest "$$(echo dist/*.whl)[models]"
	OMP_NUM_THREADS=1 build/vllm/bin/python -m pytest -m 'not gpu' tests/vllm

# An sdist, and a wheel built from it with the nvcc from PyPI.
dist: $(VENV)/clang-tidy
	rm -rf dist
	THINMAT_CUDA=$(if $(NVCC),WHEELS,OFF) $(VENV)/python -m build $(if $(CI),-Ccmake.define.THINMAT_WERROR=ON)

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

$(VENV)/clang-tidy: scripts/lint-requirements.txt | $(VENV)/pip
	$(VENV)/pip install --quiet --no-compile -r $<
	@touch $@

build/%.mk: scripts/toolchain.py
	@mkdir -p build
	@$(PYTHON) $< $* >$@.tmp && mv $@.tmp $@

ifneq ($(MAKECMDGOALS),clean)
include build/build.mk
endif
ifneq ($(filter run test test-c,$(MAKECMDGOALS)),)
include build/baselines.mk
endif
