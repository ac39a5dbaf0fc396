"""Operators and modules, from the file to a patch that is applied and a test that passes."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from teco.dispatch.plan import Finalist
from teco.dispatch.regimes import plan_dispatch
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.timing.confirmation import confirm_gains
from teco.evaluation.verification.sizing import total_elements
from teco.orchestration.finishing.file_change import FileChange, apply_result
from teco.orchestration.optimize import optimize
from teco.records.domain import Domain
from teco.records.packages import place_of
from tests.dispatch.child import Child
from tests.rewrites import kernel_path

# In a fork, since several files register the same name. The interpreter cannot trace a kernel that torch has wrapped.
IN_USE = """
import importlib, os, sys, pytest, torch._dynamo

def forked(work):
    if not (pid := os.fork()):
        try:
            os._exit(int(work()))
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return os.waitpid(pid, 0)[1]

def opcheck():
    sys.path.insert(0, root)
    torch.library.wrap_triton = lambda kernel: kernel
    names = vars(importlib.import_module(module))
    op, arguments = getattr(getattr(torch.ops, library), name).default, names["inputs"](2000)
    if not op.has_kernel_for_dispatch_key("CompositeExplicitAutograd"):
        cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        torch.library.impl(op.name(), "cpu", lambda *args: op.redispatch(cuda, *args))
    choose = names.get(f"_choose_{name}") or names[f"_{name}_config"]
    choice = choose(*names["inputs"](1 << 24))
    assert choice
    choose.__globals__[choose.__name__] = lambda *_: choice  # also at a size that the interpreter can afford
    torch.library.opcheck(op, arguments, test_utils=checks)
    return 0

options = ["-q", "-p", "no:cacheprovider", "-k", "routed or ragged"]
result = [forked(lambda: pytest.main([test, *options])), checks and forked(opcheck)]
"""
EAGER = ["test_schema", "test_autograd_registration"]
TRACED = [*EAGER, "test_faketensor", "test_aot_dispatch_dynamic"]


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    """One that has started no threads, since it forks."""
    process = Child(tmp_path_factory.mktemp("child"))
    yield process
    process.close()


@pytest.fixture
def kernels(tmp_path):
    return Path(shutil.copytree(kernel_path("mode_leak").parent, tmp_path / "kernels"))


def assert_works(child, file, test, operator, checks):
    """The emitted test passes, and so does `opcheck` on the patched file."""
    library, _, name = operator.partition("::")
    place = place_of(file)
    given = dict(root=str(place.root), module=place.module, test=test, library=library, name=name, checks=checks)
    assert child.run("", f"globals().update({given!r}){IN_USE}") == [0, 0]


@pytest.mark.parametrize(("kernel", "checks"), [("custom_op", TRACED), ("triton_op", EAGER), ("oplib/op", EAGER)])
@pytest.mark.slow
def test_an_operator_is_optimised_and_works_after_the_patch(kernel, checks, kernels, around, small, child):
    file = kernels / "registered" / f"{kernel}.py"
    result = apply_result(optimize(file, dataclasses.replace(small, trials=1), around))
    assert result.speedup > 1.25 and result.applied, result.notes
    assert_works(child, file, result.test, "demo::double", checks)


def test_a_file_with_a_variable_named_like_a_specs_is_optimised(kernels, around, small):
    assert optimize(kernels / "mode_leak.py", dataclasses.replace(small, trials=1), around).trials == 1


@pytest.mark.parametrize(
    ("kernel", "block", "checks"),
    [
        ("registered/add_scaled", "32", TRACED),
        ("registered/square", "32", TRACED),
        ("gated_scale", "16", 0),
    ],
)
def test_a_gain_holds_as_emitted(kernel, block, checks, kernels, pool, virtual_gpu, child):
    file = kernels / f"{kernel}.py"
    if file.stem == "add_scaled":  # in a package that imports it, so that its own copy registers the operator too
        file.write_text(file.read_text().replace("from serving_library", "from .serving_library"))
        file.with_name("__init__.py").write_text("from .add_scaled import accumulate\n")
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        workload = evaluator.workload
        source = workload.source.replace(f", {block})", ", 1024)").replace(f"BLOCK={block}", "BLOCK=1024")
        small = [call for call in evaluator.verify(source).verified if total_elements(call) < 2000]
        times = tuple(profile.time for profile in evaluator.profile([source])[0])
        baseline = [profile.time for profile in evaluator.baseline]
        plan = plan_dispatch(workload, baseline, [Finalist("wide", source, Domain(), times, tuple(small))], margin=1.25)
        change = FileChange(evaluator, [(workload, plan)])
        assert evaluator.verify(change.module).status == "pass"
        assert confirm_gains(evaluator, change.module)[0].gain.clears(1.25)
        files = change.write(kernels, "optimized", pytest.fail)
        file.write_text(change.patched())
    assert_works(child, file, files.test, workload.target.operator, checks)
