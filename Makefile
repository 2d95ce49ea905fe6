PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
PYTEST = -m pytest -n 2 -q

.PHONY: demo test test-long lint test-range test-peers benchmarks pictures

demo: .venv/.runtime
	.venv/bin/lightning-sched train schedule=cosine lr=2e-3 warmup=5% optimizer=rmsprop optimizer.centered=true

test: .venv/.dev
	.venv/bin/python $(PYTEST)

# The property test of whole runs, on many more cases.
test-long: .venv/.dev
	DRAWN_RUNS=5000 .venv/bin/python $(PYTEST) tests/callback/test_any_run.py

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The oldest Python, torch, Lightning and Hydra that we declare, and Hydra's pre-release.
test-range: .venv-oldest/.ready .venv-next/.ready
	.venv-oldest/bin/python $(PYTEST)
	.venv-next/bin/python $(PYTEST)

# With timm, and on the newest torch.
test-peers: .venv-peers/.ready
	.venv-peers/bin/python $(PYTEST)

benchmarks: .venv-peers/.ready
	.venv-peers/bin/python benchmarks/callback.py
	.venv-peers/bin/python benchmarks/scheduler.py
	.venv-peers/bin/python benchmarks/preview.py
	.venv-peers/bin/python benchmarks/optimizers.py
	.venv-peers/bin/python benchmarks/compiled.py
	.venv-peers/bin/python benchmarks/sparse.py
	.venv-peers/bin/python benchmarks/bfloat16.py

pictures: .venv/.dev
	.venv/bin/python docs/make_pictures.py

.venv/.runtime: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -c requirements/pins.txt -e .
	touch $@

.venv/.dev: .venv/.runtime requirements/dev.txt requirements/tools.txt
	.venv/bin/python -m pip install -q -r requirements/dev.txt
	touch $@

.venv-%/.ready: pyproject.toml requirements/%.txt requirements/tools.txt
	$(if $(filter oldest,$*),$(OLDEST_PYTHON),$(PYTHON)) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q -r requirements/$*.txt -e .
	touch $@
