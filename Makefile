VENV := .venv
BIN := $(VENV)/bin
LOCK := $(BIN)/uv pip compile pyproject.toml --quiet --upgrade --generate-hashes \
	--only-binary :all: --system-certs --custom-compile-command 'make lock'

.PHONY: demo test unit bench soak fuzz dist lock manifest lint clean

demo: $(VENV)/.run
	@scripts/apt-install nftables iproute2 util-linux
	@$(BIN)/pyflannel demo $(ARGS)

test: $(VENV)/.dev
	@scripts/install-tools test
	$(BIN)/pytest --numprocesses=3 --dist=loadgroup $(ARGS)

unit: $(VENV)/.dev
	$(BIN)/pytest tests/unit $(ARGS)

bench: $(VENV)/.dev
	@scripts/install-tools test
	$(BIN)/pytest bench --benchmark-columns=median,min,max,rounds $(ARGS)

soak: $(VENV)/.dev
	@scripts/install-tools test
	$(BIN)/pytest -s bench/soak.py $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

dist: $(VENV)/.run
	@scripts/install-tools dist
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/python scripts/make-windows-zip dist/*.whl dist

# The Python versions are those of deploy/linux.Dockerfile and of the zip.
lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(LOCK) --python-platform linux --python-version 3.13 -o deploy/requirements-linux.txt
	$(LOCK) --python-platform windows --python-version 3.11 -o deploy/requirements-windows.txt

manifest: $(VENV)/.dev
	@scripts/install-tools test
	.tools/helm/bin/helm template pyflannel deploy/chart --namespace kube-flannel \
		--values deploy/manifest-values.yaml >deploy/pyflannel.yaml

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict --platform linux
	$(BIN)/mypy --strict --platform win32
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf $(VENV) .tools dist

$(BIN)/pip:
	@scripts/make-venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.run
