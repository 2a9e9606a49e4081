DEVICE ?= cpu
SUITE ?= main
ROWS ?=
BASE ?= HEAD
CPPRB_VERSION := 11.0.0

.PHONY: bench bench-compiled bench-compare bench-learning bench-own-code bench-pages gpu

# `set -f` keeps the shell from expanding the patterns in ROWS.
bench: $(VENV)/installed-bench .venv-peers/installed
	set -f; BENCH_DEVICE=$(DEVICE) $(BIN)/python -m benchmarks --suite $(SUITE) $(ROWS)

bench-compiled: $(VENV)/installed-bench
	set -f; BENCH_DEVICE=$(DEVICE) $(BIN)/python -m benchmarks --suite compiled $(ROWS)

bench-compare: $(VENV)/installed-dev
	set -f; BENCH_DEVICE=$(DEVICE) $(BIN)/python -m benchmarks.compare --suite $(SUITE) $(BASE) $(ROWS)

bench-pages: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks --pages

# The benchmarks run even if a test has failed, since time on a GPU is scarce.
GPU_ROWS := ppo_cartpole_frame ppo_native_1024_frame sac_pendulum_frame dqn_cartpole_frame \
	sac_speed[False-backward] ppo_speed[False-backward] gae_speed[*-False-32-512]
gpu: DEVICE = cuda
gpu: $(VENV)/installed-dev
	$(BIN)/python -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	set -f; $(BIN)/pytest -m cuda; tests=$$?; \
		BENCH_DEVICE=$(DEVICE) $(BIN)/python -m benchmarks $(GPU_ROWS) && exit $$tests

bench-learning: $(VENV)/installed-bench
	set -f; $(BIN)/python -m benchmarks.learning $(ROWS)

bench-own-code: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.own_code

# Two packages have no wheel for this Python. box2d-py needs swig on the PATH while it builds, and cpprb's
# generated C++ reads a field that NumPy 2 exposes only through a function.
$(VENV)/installed-bench: $(VENV)/installed-dev
	$(INSTALL) --no-warn-conflicts highway-env swig
	PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-warn-conflicts --no-build-isolation box2d-py
	$(BIN)/python -m pip download --quiet --no-deps --no-binary cpprb --dest $(VENV) cpprb==$(CPPRB_VERSION)
	tar --extract --file $(VENV)/cpprb-$(CPPRB_VERSION).tar.gz --directory $(VENV)
	sed --in-place 's/__pyx_v_d->subarray/PyDataType_SUBARRAY(__pyx_v_d)/' $(VENV)/cpprb-$(CPPRB_VERSION)/cpprb/*.cpp
	$(PIP_INSTALL) --no-deps $(abspath $(VENV))/cpprb-$(CPPRB_VERSION)
	touch $@

# SBX, rejax and RLtools bring JAX and an MKL of their own, so they get an environment without rollick.
.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@
