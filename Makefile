# Every target sets up what it needs, in $(VENV) or under build/.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
DEMO := build/demo
OLDEST := build/oldest
OTHER_PYTHON := build/$(notdir $(PYTHON))
SANITIZED := build/sanitized
KERNEL := shardio/kernels/_compiled.abi3.so
KERNEL_SOURCES := $(wildcard shardio/kernels/*.[ch])

.PHONY: demo test integration test-reference test-sanitized test-oldest test-python gpu-check lint benchmark benchmark-peers benchmark-release clean

# torch goes in first and by its exact version, so that no other package chooses a larger build of it.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

# pip hides a failed build of the optional kernel, so the old one is removed first. test-sanitized insists on a build.
$(VENV)/.kernel: $(VENV)/.installed setup.py $(KERNEL_SOURCES)
	rm -f $(KERNEL)
	$(PIP) --no-deps --editable .
	@test -e $(KERNEL) || echo "The kernel was not built, so its tests will skip. pip install -v -e . says why." >&2
	touch $@

$(VENV)/.dev: $(VENV)/.installed | $(VENV)/.kernel
	$(PIP) --editable '.[dev]'
	touch $@

$(VENV)/.integration: $(VENV)/.dev
	$(PIP) --editable '.[integration]'
	touch $@

# Each lower bound of pyproject.toml becomes a pin. These releases need Python 3.11, and their torch takes 5 GB.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n '/^dependencies/,$$p' $< | grep -oE '[A-Za-z0-9_.-]+>=[0-9.]+' | sed 's/>=/==/' > $(OLDEST)/pins.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/pins.txt \
		--editable '.[arrow,dask,http,s3,subwords,dev]' 'aiobotocore[boto3]' build 'moto[s3,server]'
	touch $@

demo: $(VENV)/.kernel
	mkdir -p $(DEMO)
ifndef CORPUS
	$(BIN)/python tools/make_corpus.py $(DEMO)/corpus.jsonl
endif
	$(BIN)/shardio write "$(or $(CORPUS),$(DEMO)/corpus.jsonl)" $(DEMO)/shards --overwrite
	$(BIN)/shardio inspect $(DEMO)/shards --batch-size 24
	$(BIN)/python tools/run_epoch.py $(DEMO)/shards
	rm -rf $(DEMO)/tagger
	$(BIN)/python tools/train_tagger.py train $(DEMO)/shards $(DEMO)/tagger --tokens 40000 --epochs 2 || test $$? = 3

test: $(VENV)/.dev
	$(BIN)/python -m pytest -m 'not integration' --numprocesses 2 --dist loadfile

integration: $(VENV)/.integration test-sanitized test-reference
	$(BIN)/python -m pytest -m integration

# The quick tests of all that the kernel takes part in, without the kernel.
test-reference: $(VENV)/.dev
	SHARDIO_KERNEL=off $(BIN)/python -m pytest -m 'not integration' --numprocesses 2 --dist loadfile \
		tests/loading tests/epochs/test_quality.py tests/release tests/sources/test_json.py \
		tests/storage/test_damage.py tests/storage/test_round_trip.py

# The kernel's tests on a copy that is built with AddressSanitizer and UBSan, and with warnings as errors. Needs gcc.
test-sanitized: $(VENV)/.dev
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	cp -R shardio tests tools pyproject.toml $(SANITIZED)
	gcc -std=c11 -O2 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all -shared -fPIC \
		-I "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(filter %.c,$(KERNEL_SOURCES)) -o $(SANITIZED)/$(KERNEL)
	cd $(SANITIZED) && LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		SHARDIO_KERNEL=on $(abspath $(BIN))/python -m pytest --capture=sys tests/kernels

# Every test but those of the training frameworks, which are no dependencies.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest $(patsubst %,--ignore tests/distributed/test_%.py,accelerate lightning torchdata trainer)

# The quick tests on another Python, with the kernel and without, as in `make test-python PYTHON=python3.14`.
test-python:
	$(MAKE) test VENV=$(OTHER_PYTHON)
	SHARDIO_KERNEL=off $(MAKE) test VENV=$(OTHER_PYTHON)

gpu-check: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.integration
	$(BIN)/python -m benchmarks.loading $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.limits $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.planning $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.pipeline $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.writing $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.scaling $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.remote $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.sources
	$(BIN)/python -m benchmarks.indexed $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.tokenizing $(if $(CORPUS),"$(CORPUS)")
	$(BIN)/python -m benchmarks.language_models

benchmark-peers: $(VENV)/.kernel
	$(BIN)/python -m benchmarks.peers $(if $(CORPUS),"$(CORPUS)")

benchmark-release: $(VENV)/.kernel
	$(BIN)/python -m benchmarks.release $(if $(CORPUS),"$(CORPUS)") $(if $(COMMIT),--commit "$(COMMIT)")

clean:
	rm -rf build
