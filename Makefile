# Needs Python 3.11 or later and a C++20 compiler. Everything else for `make demo` goes into .venv.
# `make test` also needs GoogleTest, and `make lint` clang-format and clang-tidy 14.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo ON || echo OFF)
WERROR ?= OFF

bin := $(abspath $(VENV))/bin
installed := $(VENV)/.installed
# The system's certificates serve behind a company proxy too.
install := UV_SYSTEM_CERTS=1 $(bin)/uv pip install --quiet --python $(bin)/python
configure := $(bin)/cmake -S . --log-level=WARNING -DPython_EXECUTABLE=$(bin)/python \
	-DMINITE_WERROR=$(WERROR) -DCMAKE_RULE_MESSAGES=OFF
sanitizers := -fsanitize=address,undefined -fno-sanitize-recover=all -O1
MAKEFLAGS += --no-print-directory
# Without cached bytecode, every Python process spends seconds compiling torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build configure other-cards demo test test-cpp test-arm test-python test-megatron test-verl lint tidy format reference clean

build: configure
	$(bin)/cmake --build build/release --parallel $(JOBS)

configure: $(installed)
	$(configure) -B build/release -DMINITE_CUDA=$(CUDA)

# Shows that the portable kernels assemble for GPUs that this build is not for.
other-cards: configure
	$(bin)/cmake --build build/release --parallel $(JOBS) --target other_cards

demo: build
	$(bin)/minite demo

test: test-cpp test-python

test-cpp: $(installed)
	$(configure) -B build/sanitize -DMINITE_CUDA=OFF -DMINITE_TESTS=ON \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(sanitizers)"
	$(bin)/cmake --build build/sanitize --parallel $(JOBS) --target minite_tests
	build/sanitize/minite_tests --gtest_brief=1

# The kernel tests for 64-bit Arm, emulated. Needs g++-aarch64-linux-gnu and qemu-user.
test-arm: $(installed)
	$(configure) -B build/arm -DMINITE_CUDA=OFF -DMINITE_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(bin)/cmake --build build/arm --parallel $(JOBS) --target minite_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/minite_tests --gtest_brief=1

test-python: build
	$(bin)/pytest

# One launch of two CPU ranks, which both run every case.
test-megatron: build
	$(install) $$(grep -o 'megatron-core~=[0-9.]*' pyproject.toml)
	GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 $(bin)/torchrun --nproc-per-node 2 \
		--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		-m pytest -qx --disable-warnings --show-capture=no tests/adapters/megatron_ranks

# verl holds transformers back, so it gets an environment of its own.
test-verl: build
	$(bin)/uv venv --quiet --allow-existing --python $(bin)/python build/verl
	UV_SYSTEM_CERTS=1 $(bin)/uv pip install --quiet --python build/verl/bin/python \
		--requirements pyproject.toml --extra verl pytest
	PYTHONPATH=src build/verl/bin/pytest tests/adapters/test_verl.py

cpp_files = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

lint: tidy
	$(bin)/ruff check
	$(bin)/ruff format --check
	$(bin)/mypy
	$(bin)/lint-imports --no-cache
	@clang-format --dry-run --Werror $(cpp_files)

tidy: configure
	run-clang-tidy -p build/release -j $(JOBS) -quiet '\.(cpp|cxx)$$'

format: $(installed)
	$(bin)/ruff check --fix-only
	$(bin)/ruff format
	@clang-format -i $(cpp_files)

reference: build
	$(bin)/python docs/reference/generate.py

clean:
	rm -rf build src/minite/lib

# The package is installed without its C++, which `make build` puts into src/minite/lib.
$(installed): pyproject.toml
	test -x $(bin)/python || $(PYTHON) -m venv $(VENV)
	$(bin)/python -m pip install --quiet uv
	$(install) cmake scikit-build-core $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	$(install) --no-build-isolation-package minite -C wheel.cmake=false -C editable.mode=inplace \
		--editable '.[dev]'
	touch $@
