"""A pytest plugin that logs each outcome at once, so that those of a run that is stopped are kept."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.gpu_run.record import Tests

LOG_VARIABLE = "GPU_RUN_OUTCOMES"
PASSED_FILE = "passed.json"  # beside the log: the tests that an earlier run has passed
_MOST_TEXT = 3000
_SHARED_FOLDER, _NCU = tempfile.gettempdir(), os.environ.get("TECO_NCU", "")
_TESTS_OF_NCU = ("test_live.py", "test_doctor.py")


def pytest_collection_modifyitems(items: list[Any]) -> None:
    passed = json.loads(Path(os.environ[LOG_VARIABLE]).with_name(PASSED_FILE).read_text())
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_collection_finish(session: Any) -> None:
    for item in session.items:
        _log(item.nodeid, "not run")


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _log(report.nodeid, "not collected", report.longreprtext)


def pytest_runtest_protocol(item: Any) -> None:
    """The lock on the GPU is a temporary file. Only ncu cannot share the GPU, so other tests go without both."""
    folder, ncu = _SHARED_FOLDER, _NCU
    if item.path.name not in _TESTS_OF_NCU:
        folder, ncu = str(Path(os.environ[LOG_VARIABLE]).with_name(str(os.getpid()))), os.devnull
        Path(folder).mkdir(exist_ok=True)
    tempfile.tempdir = folder
    os.environ.update(TMPDIR=folder, TECO_NCU=ncu)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _log(report.nodeid, report.outcome, report.longreprtext)


def _log(test: str, outcome: str, text: str = "") -> None:
    with Path(os.environ[LOG_VARIABLE]).open("a") as log:
        log.write(json.dumps([test, outcome, text[-_MOST_TEXT:]]) + "\n")


def read_outcomes(log: Path) -> Tests:
    outcomes = dict.fromkeys(json.loads(log.with_name(PASSED_FILE).read_text()), ("passed", ""))
    for line in log.read_text().split("\n")[:-1]:  # the last is empty, or was cut short
        test, outcome, text = json.loads(line)
        if outcome != "not run" or test not in outcomes:  # a process that replaces a crashed one collects again
            outcomes[test] = outcome, text
    return Tests(
        counts=dict(Counter(outcome for outcome, _ in outcomes.values())),
        failures={test: text for test, (outcome, text) in outcomes.items() if outcome in ("failed", "not collected")},
        not_run=tuple(test for test, (outcome, _) in outcomes.items() if outcome == "not run"),
        passed=tuple(test for test, (outcome, _) in outcomes.items() if outcome == "passed"),
    )
