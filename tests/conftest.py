import contextlib
import functools
import os

import pytest

from teco.dispatch.plan import Widening
from teco.evaluation.machine import choose_device, read_environment
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import WorkerPool
from teco.evaluation.verification.verifier import Verifier
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.finishing.replacement import Replacement
from teco.orchestration.optimize import Services
from teco.records.run.journal import RunSettings
from tests.dispatch.child import Child
from tests.rewrites import kernel_path


@functools.cache
def _shared_pool():
    return WorkerPool(os.environ.get("WORKER_PYTHON"))  # CI also points it at the newest Triton


@pytest.fixture(scope="session")
def pool():
    """One warm worker for all tests, since starting one takes seconds."""
    with _shared_pool() as workers:
        yield workers


@pytest.fixture(scope="session")
def child(tmp_path_factory):
    process = Child(tmp_path_factory.mktemp("emitted"))
    yield process
    process.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@functools.cache
def _has_gpu():
    return read_environment(_shared_pool()).gpu is not None


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """No test may read the developer's settings, or reach their endpoint."""
    for name in list(os.environ):
        if name.startswith(("TECO_", "OPENAI_")) and name != "TECO_NCU":
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def virtual_gpu(pool):
    """An A100 that is not the installed card."""
    return "a100-pcie-40gb" if choose_device("a100-sxm4-80gb", read_environment(pool))[1].real else "a100-sxm4-80gb"


@pytest.fixture(scope="session", params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request, virtual_gpu):
    """The value of --gpu. A test that takes it runs on the virtual GPU, and again under `-m gpu` on a real one."""
    return virtual_gpu if request.param == "virtual" else None


@pytest.fixture(scope="session")
def evaluator_for(pool):
    """Evaluators of the shared kernels. Each learns about its original once."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened(kernel, gpu, **options):
            return stack.enter_context(
                open_evaluator(EvaluatorSetup(kernel_path(kernel), gpu=gpu, **options), pool=pool)
            )

        yield opened


@pytest.fixture
def around(tmp_path, pool, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Services(KnowledgeStore(tmp_path / "store"), pool=pool)


@pytest.fixture
def small(virtual_gpu):
    return RunSettings(gpu=virtual_gpu, iterations=1, beam=1, trials=3, revisions=0)


@pytest.fixture
def unwidened(monkeypatch):
    """Guards stay at the calls that ran. Widening them takes a third of a run, and has tests of its own."""

    def widening_of(evaluator, *_, same_code):
        tensors = evaluator.workload.cases[0].call.tensors()
        return Widening(free=frozenset(("one kind", path) for path in tensors), same_code=same_code)  # as tables need

    monkeypatch.setattr("teco.orchestration.finishing.finisher.widening_of", widening_of)


@pytest.fixture
def quickly_checked(monkeypatch, unwidened):
    """For tests of a run's course. The full checks take almost half of a small run, and have tests of their own."""
    verify = Verifier.verify
    monkeypatch.setattr(
        Verifier, "verify", lambda self, source, domain, _, *extra: verify(self, source, domain, "quick", *extra)
    )
    monkeypatch.setattr(Replacement, "_needs_no_guard", lambda self, source: False)  # it widens, too
