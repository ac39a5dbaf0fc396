from dataclasses import replace

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.codegen.emitted_rows import SpecCases
from teco.dispatch.codegen.emitted_tests import EmittedInputs, render_test, standalone_test_files
from teco.dispatch.plan import DispatchPlan
from teco.records.calls import Argument
from teco.records.workload import Case, TimedCase
from tests.dispatch.builders import (
    A100,
    BASE_TWO,
    SOFTMAX,
    call,
    finalist,
    matrix,
    plan_for,
    softmax_regimes,
    tensor,
    workload,
)
from tests.dispatch.norm_calls import norm_plan

RUN_PYTEST = """
import pytest

result = {{"passed": [], "failed": [], "skipped": []}}

class Collector:
    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            result[report.outcome].append(report.longrepr[2] if report.skipped else report.nodeid)

options = ["--tb=line", "--import-mode=importlib", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
options += ["--assert=plain", "-p", "no:unraisableexception"]  # each takes longer than the tests do
assert pytest.main([{path!r}, *options], plugins=[Collector()]) in (0, 1)
"""

SCALE = """\
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

f = Scale.apply
"""


def outcomes(child, folder, work, plan, tamper=lambda module: module):
    (folder / "my kernel.py").write_text(tamper(emit_module(work, plan, **A100)), encoding="utf-8")
    test = folder / f"test_{folder.name}.py"
    test.write_text(render_test(work, plan, "my kernel"), encoding="utf-8")
    return child.run("", RUN_PYTEST.format(path=str(test)))


def outcomes_of(child, folder, module, work, plan, inputs=None):
    """With all of the test's files, for a module that is given as text."""
    folder.mkdir(exist_ok=True)
    files = standalone_test_files(work, plan, folder.name, inputs=inputs, capability=(8, 0))
    for name, contents in (files | {f"{folder.name}.py": module.encode()}).items():
        (folder / name).write_bytes(contents)
    return child.run("", RUN_PYTEST.format(path=str(folder / next(iter(files)))))


def in_place(plan, edited, **fields):
    """The plan, with its first variant moved from the dispatcher into the edited source."""
    row = fields.pop("row", "")
    first = replace(plan.variants[0], dispatched=False, row=row, config={} if row else None)
    return replace(plan, variants=(first, *plan.variants[1:]), edited=edited, **fields)


def single(source, variant, calls, **target):
    work = workload(calls, source, **target)
    return work, plan_for(work, finalist("fast", [0.5] * len(calls), variant, calls))


def test_a_sound_module_passes_in_every_regime_and_at_every_guard(child, tmp_path):
    found = outcomes(child, tmp_path, *softmax_regimes())
    assert found["failed"] == found["skipped"] == []
    for topic in ("original[case 0]", "original[case 1]", "at most 256", "above 256", "float64", "strided"):
        assert any(topic in name for name in found["passed"]), topic
    assert "from_spec(spec.cases[1]" in render_test(*softmax_regimes(), "kernel")


def test_a_variant_that_is_one_percent_off_fails(child, tmp_path):
    wrong = BASE_TWO.replace("weights / tl.sum", "1.01 * weights / tl.sum")
    failed = outcomes(child, tmp_path, *softmax_regimes(wide=wrong))["failed"]
    assert any("original[case 1]" in name for name in failed)
    assert not any("case 0" in name for name in failed)


def test_a_lost_guard_and_a_moved_boundary_fail(child, tmp_path):
    def tamper(module):
        return module.replace("x.is_contiguous()", "True").replace("x.shape[1] <= 256", "x.shape[1] <= 300")

    failed = outcomes(child, tmp_path, *softmax_regimes(), tamper)["failed"]
    assert any("strided" in name for name in failed)
    assert any("above 256" in name for name in failed)


def test_a_backward_that_ignores_its_cotangent_fails(child, tmp_path):
    wrong = SCALE.replace("grad * 2", "torch.full_like(grad, 2)")
    assert outcomes(child, tmp_path, *single(SCALE, wrong, [matrix(3, 17, requires_grad=True)]))["failed"]


def test_a_variant_that_overwrites_its_input_fails(child, tmp_path):
    source = "def f(x):\n    return x.mul(2)\n"
    assert outcomes(child, tmp_path, *single(source, source.replace("mul", "mul_"), [matrix(3, 17)]))["failed"]


def test_a_call_that_no_memory_holds_is_skipped(child, tmp_path):
    source = "def f(x):\n    return x.mul(2)\n"
    found = outcomes(child, tmp_path, *single(source, source.replace("mul(2)", "add(x)"), [matrix(2**29, 2**29)]))
    assert found["failed"] == []
    assert any("no memory for the call" in reason for reason in found["skipped"])


def test_the_interpreter_skips_the_values_of_a_variant_that_needs_libdevice(child, tmp_path):
    source = "def f(x):\n    return x.atan()\n"
    variant = "from triton.language.extra import libdevice\n\n" + source.replace("x.atan()", "libdevice.atan(x)")
    found = outcomes(child, tmp_path, *single(source, variant, [matrix(3, 17)]))
    assert found["passed"] and not found["failed"] and any("libdevice" in reason for reason in found["skipped"])


def test_every_kind_of_argument_is_rebuilt(child, tmp_path):
    found = outcomes(child, tmp_path, *norm_plan(), lambda module: module.replace("+ 1", "+ 0"))
    assert found["failed"] == []
    assert sum("verified" in name for name in found["passed"]) >= 4


def test_index_tensors_are_skipped_with_the_reason(child, tmp_path):
    source = "def f(x, index):\n    return x[index]\n"
    calls = [call(x=tensor(3, 17), index=tensor(5, dtype="int64"))]
    found = outcomes(child, tmp_path, *single(source, source.replace("]", ", :]"), calls, signature="x, index"))
    assert found["passed"]
    assert not found["failed"]
    assert {"index holds int64 values" in reason for reason in found["skipped"]} == {True}


def test_with_no_winner_it_checks_that_the_module_loads(child, tmp_path):
    assert len(outcomes(child, tmp_path, workload([], SOFTMAX, "softmax"), DispatchPlan())["passed"]) == 1


def test_the_specs_checks_are_built_at_their_own_sizes(child, tmp_path):
    source = "import torch\ndef f(x): return x * 2\ncases = [dict(shape=(3, 17))]\n"
    source += "def inputs(shape): return dict(x=torch.randn(shape))\n"
    wrong_at_five = source.replace("x * 2", "x * (2 + (x.shape[1] == 5))")
    work, plan = single(source, wrong_at_five, [matrix(1, 1), matrix(3, 17)], origin="spec")
    work = replace(work, cases=work.cases[:1], checks=(Case("narrow", "cases", 0, {"shape[1]": 5}),))
    (failure,) = outcomes(child, tmp_path, work, plan)["failed"]
    assert "check narrow" in failure


GATHER = "import torch\nROWS = 3\ndef f(x, index):\n    return x[index]\n"
GATHER_SPEC = """\
import pathlib
cases = [dict(cols=300_000)]
def inputs(cols):
    index = torch.tensor(list(pathlib.Path(__file__).with_name('k_spec.npz').read_bytes()), device="cuda")
    return torch.randn(ROWS, 2 * cols, dtype=torch.bfloat16)[:, ::2], index
"""


def gather(cols, dtype="bfloat16"):
    return call(x=tensor(3, cols, dtype=dtype, strides=(2 * cols, 2)), index=tensor(2, dtype="int64"))


def gather_outcomes(child, folder, variant, verified):
    work = workload([gather(300_000)], GATHER, signature="x, index")
    plan = plan_for(work, finalist("fast", [0.5], variant, [gather(3), gather(17), *verified]))
    small = TimedCase(Case("ragged", "cases", 0, {"cols": 17}), gather(17))
    inputs = EmittedInputs(GATHER_SPEC, SpecCases(small=(small,)), ("k_spec.npz", bytes([2, 0])))
    return outcomes_of(child, folder, emit_module(work, plan, **A100), work, plan, inputs)


def test_a_separate_spec_builds_integer_tensors_and_bfloat16_is_cast_where_the_variant_allows(child, tmp_path):
    strided = GATHER.replace("x[index]", "x[index] * (x.stride(1) == 2)")
    found = gather_outcomes(child, tmp_path / "sound", strided, [gather(17, "float16")])
    assert not found["failed"] and found["skipped"] == ["Skipped: too large for Triton's interpreter"]
    assert found["passed"][-1].endswith("[fast ragged, bfloat16 as float16]")
    wrong = GATHER.replace("[index]", "[index.flip(0)]")
    assert len(gather_outcomes(child, tmp_path / "wrong", wrong, [gather(17, "float32")])["failed"]) == 1
    assert "computes bfloat16 wrongly" in gather_outcomes(child, tmp_path / "uncast", wrong, [])["skipped"][-1]


STEPS = "import torch\ndef f(scale, x):\n    return torch.cat([part * scale for part in x.split(1)])\n"
TABLE = """
def _f_config(x):
    like = x.dtype == torch.float32 and x.is_contiguous() and x.data_ptr() % 16 == 0 and not x.requires_grad
    return {"STEP": 2} if like and 1 <= x.shape[0] <= 5 and 1 <= x.shape[1] <= 70 else {"STEP": 1}
"""
TABLED = STEPS.replace("split(1)", 'split(_f_config(x)["STEP"])') + TABLE
ROWS = {"row": "{'STEP': 2}", "table": "_f_config", "default_row": "{'STEP': 1}"}


def steps_plan():
    calls = [call(scale=2.0, x=tensor(*shape)) for shape in [(1, 1), (3, 17), (5, 70)]]
    return single(STEPS, STEPS, calls, signature="scale, x")


def test_a_table_is_asked_for_its_numbers_and_forced_to_the_originals(child, tmp_path):
    work, plan = steps_plan()
    plan = in_place(plan, TABLED, **ROWS)
    # The guard of this plan also fixes `scale`, which the table does not see.
    forms = [
        replace(f, conditions=tuple(c for c in f.conditions if "scale" not in repr(c))) for f in plan.variants[0].forms
    ]
    plan = replace(plan, variants=(replace(plan.variants[0], forms=tuple(forms)),))
    found = outcomes_of(child, tmp_path / "table", TABLED, work, plan)
    assert not found["failed"] and any("numbers[fast refuses x as float64]" in name for name in found["passed"])
    assert not list((tmp_path / "table").glob("*_original.py"))
    wrong = TABLED.replace("part * scale", "part * scale * len(part)")
    failed = outcomes_of(child, tmp_path / "by_step", wrong, work, plan)["failed"]
    assert failed and all("test_values" in name for name in failed)
    earlier = TABLED.replace('else {"STEP": 1}', 'else {"STEP": 3}')
    assert outcomes_of(child, tmp_path / "other_row", earlier, work, plan)["failed"]
    assert not outcomes_of(child, tmp_path / "again", earlier, replace(work, patched=earlier), plan)["failed"]


def test_a_table_works_beside_a_dispatcher(child, tmp_path):
    calls = [call(scale=2.0, x=tensor(*shape)) for shape in [(3, 17), (5, 70), (5, 900)]]
    work, rewrite = workload(calls, STEPS, signature="scale, x"), "def f(scale, x):\n    return x * scale\n"
    plan = plan_for(
        work, finalist("steps", [0.5, 0.5, 2], STEPS, calls), finalist("whole", [2, 2, 0.5], rewrite, calls)
    )
    tabled = TABLED.replace("1 <= x.shape[0] <= 5 and 1 <= x.shape[1] <= 70", "x.numel() <= 1024")
    plan = in_place(plan, tabled, **ROWS)
    module = emit_module(replace(work, source=tabled), replace(plan.with_only(["whole"]), edited="", table=""), **A100)
    found = outcomes_of(child, tmp_path / "both", module, replace(work, patched=tabled), plan)
    assert not found["failed"]
    for name in ("routed[case 2]", "numbers[case 0]", "original[case 0]", "original[case 2]"):
        assert any(each.endswith(name) for each in found["passed"]), name


def test_a_replaced_original_is_compared_from_its_own_file(child, tmp_path):
    work, plan = steps_plan()
    for name, body, fails in (("same", "x * scale", False), ("off", "x + scale", True)):
        rewrite = f"def f(scale, x):\n    return {body}\n"
        found = outcomes_of(child, tmp_path / name, rewrite, work, in_place(plan, rewrite))
        assert (bool(found["failed"]), bool(found["passed"])) == (fails, not fails)
        assert not found["skipped"] and not any("routed" in each for each in found["passed"])


AUTOTUNED = """\
import torch
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def kernel(out, x, n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n), offsets < n)

library = torch.library.Library("emitted_autotuned", "FRAGMENT")
library.define("unused(Tensor x) -> Tensor")

def f(x):
    out = torch.zeros_like(x)
    kernel[(1,)](out, x, x.numel())
    return out
"""


def test_added_configs_of_a_file_that_registers_operators_are_compared_with_its_old_ones(child, tmp_path):
    more = AUTOTUNED.replace("32})]", '32}), triton.Config({"BLOCK": 16})]')
    work, plan = single(AUTOTUNED, more, [matrix(1, 16), matrix(1, 17)])
    found = outcomes_of(child, tmp_path / "more_configs", more, work, in_place(plan, more))
    assert any(name.endswith("[case 0]") for name in found["passed"])
    assert any(name.endswith("[case 1]") for name in found["failed"])


LAYERS = """\
import torch
class Inner(torch.nn.Module):
    def forward(self, x): return x * 2
class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()
    def forward(self, x): return self.inner(x)
cases = [{}]
def inputs(): return Outer(), torch.randn(3, 17)
"""


def test_layers_that_the_original_built_run_the_replacements_code(child, tmp_path):
    wrong = LAYERS.replace("x * 2", "x * 3")
    calls = [call(self=Argument("self", "module", value="Outer"), x=tensor(3, 17))]
    work, plan = single(LAYERS, wrong, calls, name="Outer.forward", signature="self, x", origin="spec")
    assert outcomes_of(child, tmp_path / "right_layer", LAYERS, work, in_place(plan, LAYERS))["passed"]
    assert not outcomes_of(child, tmp_path / "wrong_layer", wrong, work, in_place(plan, wrong))["passed"]


def test_a_case_that_serves_added_is_built_with_its_own_choices(child, tmp_path):
    source = "import torch\ndef f(x): return x * 2\ncases = [dict(rows=3)]\nserves = dict(dtype=[torch.float16])\n"
    source += "def inputs(rows, dtype=torch.float32): return torch.randn(rows, 17, dtype=dtype)\n"
    wrong_in_half = source.replace("x * 2", "x * (2 + (x.dtype == torch.float16))")
    work, plan = single(source, wrong_in_half, [matrix(3, 17), matrix(5, 17, dtype="float16")], origin="spec")
    added = Case("added", "cases", 0, {"rows": 5}, added=True, choices={"dtype": 0})
    work = replace(work, cases=(work.cases[0], replace(work.cases[1], case=added)))
    found = outcomes(child, tmp_path, work, plan)
    assert any(name.endswith("original[added]") for name in found["failed"])
    assert any(name.endswith("original[case 0]") for name in found["passed"])
