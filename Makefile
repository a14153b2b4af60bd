# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock
DEMO := runs/demo
BENCHES := startup sampling scoring attention data serving growth training objectives context lean recipe scaling soak

.PHONY: demo test test-slow test-oldest gpu-check bench lock

# Fine-tune GPT-2 for a minute, on DATA=path or on Python's language reference, and sample from it.
demo: .venv/has-core $(if $(DATA),,runs/python-reference.txt)
	rm -rf $(DEMO)
	$(BIN)/treadle train recipes/demo.toml --data "$(or $(DATA),runs/python-reference.txt)" --out $(DEMO)
	$(BIN)/treadle generate $(DEMO) "$(or $(PROMPT),$(if $(DATA),It was,A function definition))" \
		--temperature 0.8 --top-p 0.95 --repetition-penalty 1.1 --min-tokens 100

test: .venv/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q

# Needs the network for real checkpoints, Chromium on PATH, and a C++ compiler to build llama.cpp.
test-slow: .venv/has-test .venv/has-bench .venv/transformers-4
	$(BIN)/pytest -q -m slow

# The quick tests on the oldest PyTorch that we support, with torchax, which adds a run through XLA.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet torch==2.11.0 torchax==0.0.13 jax --editable ".[test]"
	.venv-oldest/bin/pytest -q -k "not xla"
	.venv-oldest/bin/pytest -q -k xla  # apart, since importing torchax makes it the default accelerator

# Installs nothing: it takes .venv if that is set up, else $(PYTHON). ROW=name runs one row; DEVICE=cpu runs all, small.
gpu-check:
	PYTHONPATH="src:$$PYTHONPATH" $(if $(wildcard .venv/has-test),$(BIN)/python,$(PYTHON)) bench/gpu.py \
		--device $(or $(DEVICE),cuda) $(if $(ROW),--rows $(ROW))

# DATA is a folder with train/ and valid/ text files. ONLY=name runs one script.
bench: .venv/has-bench
	$(if $(DATA),,$(error Give DATA=folder, with train/ and valid/ text files in it))
	rm -rf runs/bench
	set -e; for name in $(or $(ONLY),$(BENCHES)); do $(BIN)/python bench/$$name.py --data "$(DATA)"; done

lock: .venv/has-test .venv/has-bench
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

runs/python-reference.txt:
	mkdir -p runs
	$(PYTHON) -c "import pathlib, pydoc_data.topics as t; pathlib.Path('$@').write_text('<|endoftext|>'.join(dict.fromkeys(t.topics.values())), 'utf-8')"

# An export must also work in transformers 4, which cannot share a folder with version 5.
.venv/transformers-4: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ \
		transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
