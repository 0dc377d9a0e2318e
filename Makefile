PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SGLANG := .venv-sglang/bin/sglang-on-cpu
NEWEST := .venv-newest/.installed

.PHONY: run test test-scenarios test-models test-simulated-gpu test-compiler test-cluster test-sglang test-newest-python gpu-bundle docs model-types lint bench setup

run: $(INSTALLED)
	$(BIN)/python train.py experiment=demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

# Whole jobs, as users start them, that check a default or a fault.
test-scenarios: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m 'scenario and not gpu' tests/scenarios

# The model families in every layout, their checkpoints as released, and the table of model types.
test-models: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m 'models and not gpu' tests/models

# The GPU tests, on a simulated device.
test-simulated-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -p tests.simulated_gpu.plugin -m 'gpu and not cluster'

# The fused kernels under the real torch.compile. Needs a C++ compiler.
test-compiler: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m 'compiler and not gpu'

# Needs root, and the programs that .ci/install installs.
test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'cluster and not gpu' tests/cluster

# Real SGLang servers on the CPU, in a network namespace that has only loopback. Needs root.
test-sglang: $(INSTALLED) $(SGLANG)
	unshare --net sh -c 'ip link set lo up && $(BIN)/python -m pytest -n 2 --dist loadfile -m sglang tests/servers'

# The demo on the newest Python, and runs that go on there. Needs micromamba.
test-newest-python: $(INSTALLED) $(NEWEST)
	$(BIN)/python -m pytest -m newest_python tests/test_newest_python.py

# For a GPU host without a network; see docs/gpu-host.md.
gpu-bundle: $(INSTALLED)
	$(BIN)/python scripts/gpu_host/make_bundle.py

# DATA=rows.jsonl replaces GSM8K from the hub with a file of question/answer rows.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/compare_trl.py $(if $(DATA),--data="$(DATA)")

# Writes docs/keys.md from the schema. A test fails while that page is out of date.
docs: $(INSTALLED)
	$(BIN)/python scripts/make_keys_page.py

# Tries every type of model, and writes docs/model-types.md. A test fails while it is out of date.
model-types: $(INSTALLED)
	$(BIN)/python scripts/make_models_page.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,bench]'
	touch $@

# SGLang pins its own torch and transformers, so it gets an environment of its own, of 6 GB.
$(SGLANG): tests/servers/requirements.txt tests/servers/sglang_on_cpu.py
	test -x $(@D)/python || $(PYTHON) -m venv .venv-sglang
	$(@D)/python -m pip install --quiet --no-compile --no-warn-conflicts -r $<
	$(@D)/python -m pip install --quiet --no-compile --no-deps sglang==1.0.1
	{ echo '#!$(abspath $(@D))/python'; cat tests/servers/sglang_on_cpu.py; } >$@
	chmod +x $@

# The newest Python that GPU images ship, with no more than a user installs. It takes 6 GB.
$(NEWEST): pyproject.toml constraints.txt
	test -x $(@D)/bin/python || micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python=3.13 pip
	$(@D)/bin/python -m pip install --quiet --no-compile -c constraints.txt -e .
	touch $@
