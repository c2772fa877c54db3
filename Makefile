# `make help` lists the targets. Each makes the environment that it needs.
# To keep a vendor's own torch, use its environment: make demo VENV=$VIRTUAL_ENV TORCH=torch

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ARGS ?=

BIN := $(VENV)/bin
ENVS := .envs
SUITE := -m pytest -n 2 --dist worksteal
AS_CUDA := -m placement simulate --as cuda --strict -m pytest -n 2 --dist loadfile -m stack \
	tests/simulator/as_cuda
BUILD_THE_SIMULATOR := from placement.testing import simulate; simulate()
CONDA_CREATE := micromamba create --quiet --yes -c conda-forge
# With no network, and told to ask no cloud metadata server.
ON_XLA := unshare -n env PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 CPU_NUM_DEVICES=2
ADD_PACKAGES := -m pip install --quiet --no-deps --no-compile --upgrade --target
VENDORS_PACKAGES := $(patsubst %,$(ENVS)/%/.ready,vulkan lavapipe torchada torchax broken npu)
# For time, these leave out torch's module_db and the sweeps of Ctrl-C.
STACK_MOVES := -m pytest -m "not slow" -k "not real_signals and not any_two_lines" \
	tests/move tests/place tests/prefetch/test_prefetch.py --ignore tests/move/test_against_to.py
ON_VULKAN := env PYTHONPATH=$(abspath $(ENVS)/vulkan) \
	LD_LIBRARY_PATH=$(abspath $(ENVS)/lavapipe/lib) \
	VK_DRIVER_FILES=$(abspath $(ENVS)/lavapipe)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
# With no folder to build in, torchada gives up on C++ that needs the real torch_musa.
ON_TORCHADA := env PYTHONPATH=tests/stacks/musa_stub:$(ENVS)/torchada TORCH_EXTENSIONS_DIR=/dev/null
ON_TORCHAX := unshare -n env PYTHONPATH=$(ENVS)/torchax JAX_PLATFORMS=cpu

WINDOWS_WHEELS := -m pip install --quiet --platform win_amd64 --python-version 3.12 \
	--only-binary=:all: --no-compile --upgrade --target $(ENVS)/windows/Lib/site-packages
# What can differ on another Python: processes, imports, the rewrite and frames.
ON_NEWEST := $(addprefix tests/,cli core diagnose job place prefetch redirect stored test_layout.py \
	doctor/test_causes.py::test_a_probe_that_crashes_or_hangs_is_reported)
# Each new process that imports torch takes seconds under Wine, so these are few. After an error
# from torch's C++, Wine 8 may crash and hang, with plain Python too.
ON_WINDOWS := -k 'not inside_a_move' $(addprefix tests/,core job stored redirect/test_like_python.py \
	doctor/test_causes.py::test_a_probe_may_leave_a_process_that_has_its_log_open \
	prefetch/test_workers.py::test_the_batches_are_the_loaders_own_in_every_way \
	prefetch/test_workers.py::test_a_workers_error_comes_in_its_turn)

.PHONY: help demo test test-programs lint lint-workflows coverage bench notebooks environments
.PHONY: test-hardware test-rehearsal test-simulator test-cuda test-cuda-build test-cuda-runtime
.PHONY: test-oldest test-newest test-windows test-xla test-vendors test-libraries test-install

help: ## list the targets
	@awk -F ':.* ## ' '/^[a-z-]+:.* ## / { printf "make %-16s%s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.has-placement ## train a small transformer on this machine's device
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/.has-tools ## run the quick tests, on the CPU and the simulator
	OMP_NUM_THREADS=1 $(BIN)/python $(SUITE) $(ARGS)

test-programs: $(VENV)/.has-tools ## run the manual, the examples, the notebooks and other whole programs
	OMP_NUM_THREADS=1 $(BIN)/python $(SUITE) -m slow $(ARGS)

lint: $(VENV)/.has-tools ## run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-workflows: $(ENVS)/actionlint/.ready ## run actionlint
	$(ENVS)/actionlint/bin/actionlint .github/workflows/*.yml

coverage: $(VENV)/.has-tools ## list the lines and branches that the quick tests miss
	OMP_NUM_THREADS=1 $(BIN)/python $(SUITE) --cov --cov-report=term-missing:skip-covered $(ARGS)

bench: $(VENV)/.has-tools $(ENVS)/cuda/.ready ## measure the figures in docs/performance.md
	$(BIN)/python benchmarks/loaders.py
	$(BIN)/python benchmarks/frameworks.py
	$(ENVS)/cuda/bin/python -m tests.cuda.stand_ins runtime benchmarks/host_time.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/launches.py
	$(ENVS)/cuda/bin/python -m tests.cuda.stand_ins runtime benchmarks/launches.py
	$(BIN)/python benchmarks/transfers.py
	$(BIN)/python -m placement simulate benchmarks/simulator.py
	$(BIN)/python -m placement simulate --as cuda benchmarks/simulator.py
	$(BIN)/python benchmarks/redirect.py
	$(BIN)/python benchmarks/compare.py
	PLACEMENT_BACKEND=cpu $(BIN)/python -m placement run --provide flash_attn benchmarks/attention.py

notebooks: $(VENV)/.has-tools ## renew the notebooks' stored outputs
	$(BIN)/python notebooks/renew.py

# Installs nothing, so that it can check a vendor's own Python: make test-hardware PYTHON=...
test-hardware: ## check a real accelerator, with the Python at hand
	$(PYTHON) -m tests.hardware $(ARGS)

test-rehearsal: $(VENV)/.has-tools ## rehearse that check on the simulator
	$(BIN)/python -m pytest -m stack tests/stacks/test_rehearsal.py $(ARGS)

# As `cuda`, it runs on a CPU build, on the CUDA build and on the oldest torch that it takes.
test-simulator test-vendors: export OMP_NUM_THREADS = 1
test-simulator: $(VENV)/.has-tools $(ENVS)/cuda/.ready $(ENVS)/torch-2.9/.ready ## test the simulator on torch's samples, and as cuda
	$(BIN)/python $(SUITE) -m stack tests/stacks/test_operators.py $(ARGS)
	$(BIN)/python $(AS_CUDA) $(ARGS)
	$(ENVS)/cuda/bin/python $(AS_CUDA) $(ARGS)
	$(ENVS)/torch-2.9/bin/python $(AS_CUDA) $(ARGS)
	$(ENVS)/torch-2.9/bin/python -m pytest -m slow -k sim tests/redirect/test_two_ranks.py

# In two parts, since the first needs both cores and the second only one.
test-cuda: test-cuda-build test-cuda-runtime ## test on torch's real CUDA build, over a fake driver

# With no driver, only the finding of devices can differ. With NVML showing cards, so can the copies,
# and whatever leans on the private parts of this newer torch.
test-cuda-build: $(ENVS)/cuda/.ready
	OMP_NUM_THREADS=1 $(ENVS)/cuda/bin/python $(SUITE) -m "not stack" $(ARGS) \
		$(addprefix tests/,cli doctor manager select vendors)
	OMP_NUM_THREADS=1 $(ENVS)/cuda/bin/python -m tests.cuda.stand_ins nvml $(SUITE) $(ARGS) \
		$(addprefix tests/,manager select vendors stored move/transfer move/overrides place \
		diagnose/mismatch prefetch/test_slabs.py redirect/test_code_for_cuda.py)

# The oracle starts CUDA, and the others fork.
test-cuda-runtime: $(ENVS)/cuda/.ready $(ENVS)/hip/.ready
	$(ENVS)/cuda/bin/python -m tests.cuda.stand_ins runtime -m pytest -m stack tests/cuda \
		--ignore tests/cuda/test_oracle.py
	$(ENVS)/cuda/bin/python -m tests.cuda.stand_ins runtime -m pytest -m stack tests/cuda/test_oracle.py
	ROCM_PATH=$(abspath $(ENVS)/hip) $(ENVS)/cuda/bin/python -m pytest -m stack \
		tests/stacks/test_gpu_compilers.py $(ARGS)

# torch 2.6 is the first whose compiler sees function modes.
test-oldest: $(ENVS)/oldest/.ready $(ENVS)/torch-2.6/.ready ## test on Python 3.10 and torch 2.4, and on torch 2.6
	OMP_NUM_THREADS=1 $(ENVS)/oldest/bin/python -m pytest -n 2 $(ARGS)
	OMP_NUM_THREADS=1 $(ENVS)/torch-2.6/bin/python $(SUITE) $(ARGS) tests/kernels/test_programs.py \
		$(addprefix tests/redirect/,test_code_for_cuda.py test_two_ranks.py)

test-newest: $(ENVS)/newest/.ready ## test on Python 3.14
	OMP_NUM_THREADS=1 $(ENVS)/newest/bin/python $(SUITE) $(ON_NEWEST) $(ARGS)

test-windows: $(ENVS)/windows/.ready ## test on Windows' Python, under Wine
	OMP_NUM_THREADS=1 .ci/wine $(ENVS)/windows -m pytest $(ON_WINDOWS) $(ARGS)

test-xla: $(ENVS)/xla/.ready ## test on real torch_xla, on its CPU runtime
	$(ON_XLA) $(ENVS)/xla/bin/python -m pytest -m "" --on xla:0 $(ARGS) \
		tests/stacks/test_xla.py tests/place tests/prefetch/test_prefetch.py \
		$(addprefix tests/move/,overrides rollback test_data.py test_identity.py test_modules.py \
		test_owners.py test_properties.py test_state_dicts.py)

# torchax does not import on torch 2.13.
test-vendors: $(VENV)/.has-tools $(VENDORS_PACKAGES) ## test with torchvulkan, torchada, torchax and broken packages
	$(ON_VULKAN) $(BIN)/python $(STACK_MOVES) --on vulkan:0 --stack vulkan \
		tests/stacks/test_vulkan.py $(ARGS)
	for order in first last; do \
		$(ON_TORCHADA) $(BIN)/python $(STACK_MOVES) --on musa:0 --stack torchada \
			-p tests.stacks.torchada_$$order --ignore tests/move/transfer/test_packing.py \
			tests/stacks/test_torchada.py $(ARGS) || exit; \
	done
	$(ON_TORCHAX) $(ENVS)/torch-2.9/bin/python $(STACK_MOVES) --on jax:0 --stack torchax \
		tests/stacks/test_torchax.py $(ARGS)
	$(BIN)/python -m pytest -m stack tests/stacks/test_broken_packages.py $(ARGS)

# torchvision imports only beside the CUDA build. The pretrained models come from huggingface.co.
test-libraries: $(VENV)/.has-libraries $(ENVS)/cuda/.ready ## test moves of real libraries' objects and of pretrained models
	$(ENVS)/cuda/bin/python -m pytest -m stack tests/stacks/test_torchvision.py $(ARGS)
	$(BIN)/python -m pytest -m stack tests/stacks/test_libraries.py \
		tests/stacks/test_beside_the_simulator.py $(ARGS)
	$(BIN)/python -m pytest -m stack tests/stacks/test_pretrained.py $(ARGS)

test-install: $(VENV)/.has-tools ## test the wheel, the sdist and the example plug-in
	$(BIN)/python -m pytest -m stack tests/stacks/test_install.py $(ARGS)

# What the longer targets need, so that `make -j2` can install it side by side.
environments: $(ENVS)/cuda/.ready $(VENV)/.has-tools $(addprefix $(ENVS)/,$(addsuffix /.ready,\
	oldest torch-2.6 torch-2.9 xla newest windows))
	$(ENVS)/cuda/bin/python -c '$(BUILD_THE_SIMULATOR)' & \
		$(BIN)/python -c '$(BUILD_THE_SIMULATOR)'; wait

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-placement: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.has-tools: requirements-dev.txt $(VENV)/.has-placement
	$(BIN)/python -m pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

$(VENV)/.has-libraries: requirements-libraries.txt $(VENV)/.has-tools
	$(BIN)/python -m pip install --quiet '$(TORCH)' -r requirements-libraries.txt
	touch $@

# nvidia-cuda-crt has headers that the runtime's stand-in needs.
$(ENVS)/cuda/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 \
		'nvidia-cuda-crt==13.0.*' -r requirements-dev.txt -e .
	touch $@

# torch_xla needs a shared libpython, which conda's Python has.
$(ENVS)/xla/.ready: pyproject.toml
	$(CONDA_CREATE) -p $(abspath $(@D)) python=3.11 'pytorch=2.9.1=cpu_generic*' numpy pip
	$(@D)/bin/python -m pip install --quiet torch_xla==2.9.0 pytest -e .
	touch $@

$(ENVS)/torch-2.9/.ready: pyproject.toml
	$(CONDA_CREATE) -p $(abspath $(@D)) python=3.11 'pytorch=2.9.1=cpu_generic*' numpy pip
	$(@D)/bin/python -m pip install --quiet pytest pytest-xdist -e .
	touch $@

$(ENVS)/torch-2.6/.ready: pyproject.toml
	$(CONDA_CREATE) -p $(abspath $(@D)) python=3.11 'pytorch=2.6.0=cpu_generic*' numpy pip
	$(@D)/bin/python -m pip install --quiet pytest pytest-xdist -e .
	touch $@

$(ENVS)/oldest/.ready: pyproject.toml
	$(CONDA_CREATE) -p $(abspath $(@D)) python=3.10 'pytorch=2.4.1=cpu_generic*' 'numpy<2' pip
	$(@D)/bin/python -m pip install --quiet pytest pytest-xdist attrs pydantic -e .
	touch $@

$(ENVS)/newest/.ready: pyproject.toml
	$(CONDA_CREATE) -p $(abspath $(@D)) python=3.14 'pytorch=*=cpu_generic*' numpy pip
	$(@D)/bin/python -m pip install --quiet pytest pytest-xdist attrs pydantic debugpy -e .
	touch $@

# Wine 8 lacks what _wmi calls, which Python does without, and what getppid calls, which a loader's
# worker needs. pip would read torch's requirements as for Linux, so they are listed.
$(ENVS)/windows/.ready: pyproject.toml | $(BIN)/python
	command -v wine || { apt-get update -qq && \
		apt-get install -qq -y --no-install-recommends wine wine64 iproute2; }
	$(CONDA_CREATE) --no-pyc --platform win-64 -p $(abspath $(@D)) python=3.12
	rm -f $(@D)/DLLs/_wmi.pyd
	$(BIN)/python $(WINDOWS_WHEELS) numpy psutil filelock rich nvidia-ml-py pytest colorama \
		typing_extensions sympy networkx jinja2 fsspec
	$(BIN)/python $(WINDOWS_WHEELS) --no-deps torch==2.9.1
	cp placement/_job/startup/placement_job.pth $(@D)/Lib/site-packages
	echo 'import os; os.getppid = lambda: __import__("psutil").Process().ppid()' \
		> $(@D)/Lib/site-packages/wine.pth
	touch $@

$(ENVS)/actionlint/.ready:
	$(CONDA_CREATE) -p $(abspath $(@D)) actionlint
	touch $@

$(ENVS)/hip/.ready:
	$(CONDA_CREATE) -p $(abspath $(@D)) hip-runtime-amd=6.3.3
	touch $@

# Makes `import torch` call $(1), in child processes too. These two stacks have no such entry point.
define autoload
mkdir -p $(@D)/autoload-0.dist-info
printf 'Name: autoload\nVersion: 0\n' > $(@D)/autoload-0.dist-info/METADATA
printf '[torch.backends]\nstack = $(1)\n' > $(@D)/autoload-0.dist-info/entry_points.txt
endef

$(ENVS)/vulkan/.ready: | $(BIN)/python
	$(BIN)/python $(ADD_PACKAGES) $(@D) torchvulkan==0.2.1
	$(call autoload,torchvulkan:is_available)
	touch $@

$(ENVS)/torchax/.ready: | $(ENVS)/torch-2.9/.ready
	$(ENVS)/torch-2.9/bin/python $(ADD_PACKAGES) $(@D) torchax==0.0.13 jax==0.10.2 jaxlib==0.10.2 \
		ml_dtypes==0.7.0 opt_einsum==3.4.0 scipy==1.17.1
	$(call autoload,torchax:enable_globally)
	touch $@

$(ENVS)/lavapipe/.ready:
	$(CONDA_CREATE) -p $(abspath $(@D)) mesa-lavapipe=26.2.3 libvulkan-loader
	touch $@

$(ENVS)/torchada/.ready: | $(BIN)/python
	$(BIN)/python $(ADD_PACKAGES) $(@D) torchada==0.1.103
	touch $@

$(ENVS)/broken/.ready: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) \
		intel-extension-for-pytorch==2.8.0 torch-neuronx==1.0
	touch $@

$(ENVS)/npu/.ready: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) torch-npu==2.14.0 pyyaml
	touch $@
