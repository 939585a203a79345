# Each target sets up what it needs in .venv. With VENV=no, it installs nothing: it builds the core
# in place, and uses the packages that $(PYTHON) already has.
PYTHON ?= python3
BIN := .venv/bin
C_FILES := $(wildcard csrc/*.c csrc/simd/*.c)
C_HEADERS := $(wildcard csrc/*.h csrc/simd/*.h csrc/simd/*.inc csrc/cuda/*.h)
C_OTHERS := $(wildcard csrc/cuda/*.cu* tests/c/*)

ifeq ($(VENV),no)
RUN := PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON)
READY := in-place
else
RUN := $(BIN)/python
READY := .venv/installed
READY_FOR_CUDA := .venv/installed-cuda
WORKERS := -n 2  # most tests keep only one core busy
endif
TWO_RANKS := OMP_NUM_THREADS=1 $(RUN) -m torch.distributed.run --standalone --nproc-per-node 2

.PHONY: demo test test-full test-cuda test-huge bench bench-gpu reproduce quality lint in-place

demo: $(READY)
	$(TWO_RANKS) examples/demo.py

test: $(READY)
	$(RUN) -m pytest -q $(WORKERS) -m "not slow and not cuda"

# Slower: frameworks, sanitizers, memory and packaging.
test-full: .venv/installed-full
	$(BIN)/pytest -q $(WORKERS) -m slow
	$(BIN)/pytest -q $(WORKERS) --dist loadfile tests/full

# The CUDA kernels: compiled, run on the host, and run on a GPU if there is one.
test-cuda: $(READY) $(READY_FOR_CUDA)
	$(RUN) -m pytest -q -m cuda $(patsubst %,tests/test_%.py,cuda devices kernels codec)

# Needs 16 GB of memory.
test-huge: $(READY)
	$(RUN) -m pytest -q tests/huge

# Needs Linux and 16 GB of memory. The slow links come last, because they need root.
bench: bench-gpu
	$(RUN) benchmarks/topk.py
	$(RUN) benchmarks/threads.py
	$(TWO_RANKS) benchmarks/hook.py $(if $(DATA),--data "$(DATA)")
	$(TWO_RANKS) benchmarks/catchup.py
	$(TWO_RANKS) benchmarks/preemption.py
	$(RUN) benchmarks/steps.py
	$(RUN) benchmarks/scaling.py
	$(RUN) benchmarks/wire.py

bench-gpu: $(READY)
	$(RUN) benchmarks/gpu.py

# With DATA=DIR they read the data sets there. Without, they download them into data/.
DATA_FLAGS = $(if $(DATA),--data "$(DATA)",--data data --download)

reproduce: $(READY)
	$(RUN) examples/reproduce.py papers $(DATA_FLAGS)

quality: $(READY)
	$(RUN) examples/reproduce.py quality $(DATA_FLAGS)

PYTHON_HEADERS = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
C_FLAGS = -std=c11 -Icsrc -isystem $(PYTHON_HEADERS) -DPy_LIMITED_API=0x030F0000

lint: .venv/installed-full
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(C_HEADERS) $(C_OTHERS)
	$(BIN)/clang-tidy --quiet $(C_FILES) -- $(C_FLAGS)
	$(CC) $(C_FLAGS) -O3 -Wall -Wextra -Werror -fPIC -shared $(C_FILES) -o /dev/null

in-place:
	$(PYTHON) setup.py --quiet build_ext --inplace

.venv/installed: pyproject.toml setup.py $(C_FILES) $(C_HEADERS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[examples,test]"
	touch $@

.venv/installed-full: .venv/installed
	$(BIN)/pip install --quiet --editable ".[lightning,accelerate,transformers,lint]" build
	touch $@

# A CPU build of PyTorch lacks NVRTC.
.venv/installed-cuda: .venv/installed
	$(BIN)/pip install --quiet nvidia-cuda-nvrtc
	touch $@
