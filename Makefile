PYTHON ?= python3
BIN := .venv/bin
SEED ?= 0
DEMO := runs/demo-seed$(SEED)
PACKAGES := agent benchmarks cases configs delivery dose evaluation exports fmo game legacy mcts networks planning reports runtime scripts selfplay
LINKS := $(PACKAGES:%=beamzero/%)

.PHONY: install links demo test test-slow lint gpu-check tables peers

install: .venv/installed links

# Type checkers and editors find the directories under the package's name through these. Running needs none of them.
links: | $(LINKS)
$(LINKS):
	ln -s ../$(@F) $@

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps -e .
	touch $@

demo: install
	$(BIN)/beamzero train experiment=demo seed=$(SEED) run_dir=$(DEMO)
	$(BIN)/beamzero evaluate cases=synthetic count=10 checkpoint=$(DEMO)/checkpoints/best.pt out=$(DEMO)/evaluation \
		budget=64 'methods=[search,policy,untrained_policy,annealing,column_generation,equispaced]'
	@echo "See the training curves: $(BIN)/tensorboard --logdir $(DEMO)"

# Whole files go to each worker, as the Ray tests share a cluster. Those mostly wait, so there is a spare worker.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p beamzero
	$(BIN)/lint-imports

# The CUDA tests and the GPU's speed, in runs/gpu-check.json. For the options: make gpu-check OPTIONS=--help
gpu-check: install
	$(BIN)/python -m beamzero.benchmarks.gpu $(OPTIONS)

# Rewrites the result tables and the figure in the docs from the CSVs in docs/results.
tables: install
	$(BIN)/python -m beamzero.benchmarks.result_tables

# The baselines of `beamzero bench`, each in an environment of its own, but for our last release, which uses ours.
peers: .peers/beamzero-0.3.0
	$(PYTHON) -m venv .peers/mctx && .peers/mctx/bin/pip install --quiet mctx==0.0.71
	$(PYTHON) -m venv .peers/pyradplan && .peers/pyradplan/bin/pip install --quiet 'pyRadPlan[numba]==0.10.2' ipyopt==0.12.10
	$(PYTHON) -m venv .peers/ompmc && .peers/ompmc/bin/pip install --quiet ompmc==0.4.0
	$(PYTHON) -m venv .peers/pymedphys && .peers/pymedphys/bin/pip install --quiet pymedphys==0.41.0 numpy scipy pydicom matplotlib tqdm toml
	$(PYTHON) -m venv .peers/pydosert && .peers/pydosert/bin/pip install --quiet pydosert==1.5.0 torch==2.13.0

.peers/beamzero-0.3.0:
	mkdir -p $(@D) && git archive --prefix=$(@F)/ --output=$@.tar c0d2f8b
	tar -xf $@.tar -C $(@D) && rm $@.tar
