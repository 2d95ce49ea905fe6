PYTHON ?= python3
PYTEST = -m pytest -n 2 --dist worksteal -q

# The Python of each environment that needs another one.
PYTHON_oldest ?= python3.10
PYTHON_middle ?= python3.12
PYTHON_recent ?= python3.13
PYTHON_newest ?= python3.14

.PHONY: demo test test-long lint test-range test-peers test-strategies test-deepspeed test-xla test-loggers
.PHONY: benchmarks docs pictures

demo: .venv/.runtime
	.venv/bin/lightning-sched train schedule=cosine lr=2e-3 warmup=5% optimizer=rmsprop optimizer.centered=true

test: .venv/.dev
	.venv/bin/python $(PYTEST)

# The property test of whole runs, on many more cases.
test-long: .venv/.dev
	DRAWN_RUNS=5000 .venv/bin/python $(PYTEST) tests/callback/test_any_run.py tests/scheduler/test_any_loop.py

# What mypy infers can depend on the hash seed.
lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PYTHONHASHSEED=0 .venv/bin/mypy
	.venv/bin/lint-imports

# All tests at both ends of the supported versions, and those that start no other process in between.
test-range: .venv-oldest/.ready .venv-middle/.ready .venv-recent/.ready .venv-newest/.ready
	.venv-oldest/bin/python $(PYTEST)
	.venv-middle/bin/python $(PYTEST) $(IN_PROCESS)
	.venv-recent/bin/python $(PYTEST) $(IN_PROCESS)
	.venv-newest/bin/python $(PYTEST)

IN_PROCESS = tests/schedules tests/config tests/engine tests/callback tests/optim -k "not compile and not distributed"

# The conformance suite, for each family of strategies.
test-strategies: .venv/.dev
	.venv/bin/python -m pytest -q tests/conformance -k "not deepspeed and not xla"

test-deepspeed: .venv-deepspeed/.built
	.venv-deepspeed/bin/python -m pytest -q tests/conformance -k deepspeed

# It needs micromamba, since torch_xla's CPU runtime needs conda-forge's build of torch.
test-xla: .venv-xla/.ready
	LD_LIBRARY_PATH=$(CURDIR)/.venv-xla/lib .venv-xla/bin/python -m pytest -q tests/conformance -k xla

test-loggers: .venv-loggers/.ready
	.venv-loggers/bin/python -m pytest -q tests/loggers

# The comparisons with timm, and Triton's kernels. They need another build of torch, and would be skipped without it.
test-peers: .venv-peers/.ready
	.venv-peers/bin/python -c "import timm.optim, timm.scheduler, triton"
	.venv-peers/bin/python -m pytest -q -k "timm or triton"

benchmarks: .venv-peers/.ready
	.venv-peers/bin/python benchmarks/callback.py
	.venv-peers/bin/python benchmarks/scheduler.py
	.venv-peers/bin/python benchmarks/guard.py
	.venv-peers/bin/python benchmarks/preview.py
	.venv-peers/bin/python benchmarks/optimizers.py
	.venv-peers/bin/python benchmarks/kernels.py
	.venv-peers/bin/python benchmarks/sparse.py
	.venv-peers/bin/python benchmarks/bfloat16.py

docs: .venv/.dev
	.venv/bin/sphinx-build -q --fail-on-warning --fresh-env docs build/docs

pictures: .venv/.dev
	.venv/bin/python docs/make_pictures.py

.venv/.runtime: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -c requirements/pins.txt -e ".[fast]"
	touch $@

.venv/.dev: .venv/.runtime requirements/dev.txt requirements/tools.txt
	.venv/bin/python -m pip install -q -r requirements/dev.txt
	touch $@

.venv-deepspeed/.built: .venv-deepspeed/.ready
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu .venv-deepspeed/bin/python -m pip install -q --no-deps --no-build-isolation deepspeed==0.20.3
	touch $@

.venv-xla/.ready: pyproject.toml requirements/xla.txt
	test -d .venv-xla || micromamba create -q -y -p $(CURDIR)/.venv-xla -c conda-forge python=3.12 'pytorch=2.8.0=cpu_generic*' pip
	.venv-xla/bin/python -m pip install -q -r requirements/xla.txt -e .
	touch $@

.venv-%/.ready: pyproject.toml requirements/%.txt requirements/tools.txt
	$(or $(PYTHON_$*),$(PYTHON)) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q -r requirements/$*.txt -e .
	touch $@
