PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 5
PARALLEL ?= -n 2 --dist worksteal

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# One at a time, with what each prints shown as it comes, so that a run that is cut short still tells where it was.
GPU_TESTS := $(BIN)/python -u -m pytest tests/workers/test_cuda.py -m gpu -v --capture=tee-sys --durations=0
DEMO := demo_$(shell date +%Y%m%d_%H%M%S)

.PHONY: demo test test-full test-gpu gpu lint bench bench-faults docs

demo: $(INSTALLED)
	$(BIN)/python -m asyncrl.train --algo appo --env doom_battle --experiment $(DEMO) \
		--train_for_seconds $$(awk -v minutes="$(MINUTES)" 'BEGIN { print 60 * minutes }')
	$(BIN)/python -m asyncrl.enjoy train_dir/$(DEMO) --video train_dir/$(DEMO)/demo.mp4

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) -m "not full"

test-full: $(INSTALLED)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[ray,wandb]'
	$(BIN)/python -m pytest $(PARALLEL)

test-gpu: $(INSTALLED)
	$(GPU_TESTS)

gpu: $(INSTALLED)
	$(BIN)/python -u benchmarks/gpu_report.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	status=0; for name in doom_battle pong cartpole tensor_env update_modes ceiling many_workers neighbours ranks dqn memory replay replay_saves commands start_up; do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

bench-faults: $(INSTALLED)
	status=0; for name in faults stops soak; do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

docs: $(INSTALLED)
	$(BIN)/python docs/make_settings.py
	$(BIN)/mkdocs build --strict

$(INSTALLED): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
