PYTHON ?= python3
# Debian keeps mosquitto there.
export PATH := $(PATH):/usr/sbin

.PHONY: demo test test-lowest test-newest lint bench docs

demo: .venv-demo/ready
	@.venv-demo/bin/crewwatch demo

test: .venv-test/ready
	@scripts/need mosquitto
	.venv-test/bin/pytest -n 4 $(ARGS)

# Tests that exercise every dependency, in under a minute.
QUICK = tests/test_dependencies.py tests/config tests/core/test_redaction.py tests/procs/test_sampler.py \
	tests/scenarios/test_hostile_files.py::test_a_sloppy_line_reads_as_a_clean_one \
	tests/scenarios/test_hostile_files.py::test_deep_nesting_inside_a_valid_line \
	tests/cli/test_reports.py::test_what_a_report_holds tests/cli/test_reports.py::test_text_from_runs_stays_text \
	tests/delivery/test_metrics.py::test_metrics tests/delivery/test_notify.py::test_a_central_subscriber_notifies \
	tests/delivery/test_notify.py::test_a_long_burst_fits_discord \
	tests/delivery/test_notify.py::test_only_the_target_that_failed_is_tried_again \
	tests/delivery/test_together.py::test_doctor_sends_a_test_through_every_output

test-lowest test-newest: test-%: .venv-%/ready
	@scripts/need mosquitto
	.venv-$*/bin/pytest $(QUICK) $(ARGS)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

bench: .venv-test/ready
	@scripts/need mosquitto prometheus-process-exporter npm time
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

.venv-uv/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check uv
	@touch $@

.venv-lowest/ready: pyproject.toml .venv-uv/ready
	$(PYTHON) -m venv --clear $(@D)
	.venv-uv/bin/uv pip install --quiet --compile-bytecode --python $(@D) --resolution lowest-direct --editable '.[test]'
	@touch $@

.venv-newest/ready: pyproject.toml .venv-uv/ready
	scripts/newest-python .venv-python .venv-uv/bin/uv
	.venv-python/bin/python3 -m venv --clear $(@D)
	.venv-uv/bin/uv pip install --quiet --compile-bytecode --python $(@D) --editable '.[test]'
	@touch $@
