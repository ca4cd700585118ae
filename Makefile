PYTHON ?= python3
# Debian keeps mosquitto there.
export PATH := $(PATH):/usr/sbin

.PHONY: demo test lint bench docs

demo: .venv-demo/ready
	@.venv-demo/bin/crewwatch demo

test: .venv-test/ready
	@scripts/need mosquitto
	.venv-test/bin/pytest -n 4 $(ARGS)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

bench: .venv-test/ready
	@scripts/need mosquitto prometheus-process-exporter
	.venv-test/bin/python -m benchmarks $(ARGS)

# The pages that are generated from the code.
docs: .venv-test/ready
	.venv-test/bin/python -m scripts.generate_docs

EXTRAS_test = [test]
EXTRAS_lint = [lint,notify]

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS_$*)'
	@touch $@
