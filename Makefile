# Each target first builds the environment in .conda/, which needs only python3.
BIN := .conda/bin
READY := .conda/.ready
# The test models are too small to gain from threads, so each core runs its own test files.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: env demo test test-quick lint bench gpu-check
env: $(READY)

demo: $(READY)
	$(BIN)/adapt demo --out output/demo

test: lint
	$(PYTEST) --durations 25

test-quick: $(READY)
	$(PYTEST) -m "not integration"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/adapt bench

gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py

$(READY): environment.yml requirements.txt pyproject.toml
	python3 -m venv .bootstrap
	.bootstrap/bin/pip install --quiet py-rattler pyyaml
	.bootstrap/bin/python tools/make_env.py .conda
	rm -r .bootstrap
	touch $@
