# Each target sets up what it needs in .venv first. Only Python 3.11 or later and make are required.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DIGITS := examples/digits

.PHONY: demo test test-tools test-large conformance lowest wheels lint bench clean

# Compile a small trained model to C++, run it on held-out digits, and compare it with ONNX's reference.
demo: $(VENV)/installed
	$(BIN)/tilewright compile $(DIGITS)/digits.onnx --dim batch=1 -o build/digits
	$(BIN)/tilewright run $(DIGITS)/digits.onnx --input $(DIGITS)/samples.npz --output build/digits.npz
	$(BIN)/python $(DIGITS)/show.py build/digits.npz
	$(BIN)/tilewright validate $(DIGITS)/digits.onnx --input $(DIGITS)/samples.npz
	@echo "The C++ is in build/digits/digits.cpp, and its report in build/digits/report.html."

# A test that lacks its outside data, simulator or compiler is skipped, and the summary says why.
test: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -q -rfEs -m "not conformance and not large and not tools" $(ARGS)

# Tests that build with further toolchains, or take long.
test-tools: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -q -rfEs -m tools $(ARGS)

# Slow tests of whole networks. CI leaves them out.
test-large: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -q -rfEs -m large $(ARGS)

# ONNX's own node tests, through compiled code.
conformance: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -q -rfEs -m conformance $(ARGS)

# The command line, on the lowest versions of the dependencies that pyproject.toml allows and that have wheels here.
lowest: $(VENV)/installed-lowest
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/lowest
	$(BIN)/uv pip install --quiet --python build/lowest --resolution lowest-direct --only-binary :all: -r pyproject.toml
	$(BIN)/uv pip install --quiet --python build/lowest --no-deps --reinstall .
	sh tests/every_command.sh build/lowest/bin/tilewright

# The dependencies have wheels for Windows and macOS. uv is used since pip reads markers as for the system that it runs on.
wheels: $(VENV)/installed-lowest
	for system in x86_64-pc-windows-msvc aarch64-apple-darwin x86_64-apple-darwin; do for version in 3.11 3.13; do \
		$(BIN)/uv pip compile --quiet --only-binary :all: --extra wasm --python-platform $$system \
			--python-version $$version pyproject.toml >/dev/null || exit 1; done; done

lint: $(VENV)/installed-lint
	! grep -rnE '^(<<<<<<<|>>>>>>>) ' README.md CHANGELOG.md docs
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python lint/structure.py

# Latency against ONNX Runtime and OpenVINO. For example: make bench ARGS="resnet18 --threads 1"
bench: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks.speed $(ARGS)

clean:
	rm -rf build

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/installed: pyproject.toml $(VENV)/created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/installed-%: pyproject.toml $(VENV)/created
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
