"""Files without a spec, whose tests and benchmarks are the workload."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from teco.commands.check_and_profile import check
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import InputError
from tests.rewrites import ROOT
from tests.small_kernel import KERNEL, kernel_file

pytestmark = pytest.mark.usefixtures("unwidened")

SAMPLES = ROOT / "tests" / "kernels" / "own_calls"


@pytest.fixture
def opened(tmp_path, pool, virtual_gpu):
    return lambda script, *edits: open_evaluator(
        EvaluatorSetup(kernel_file(tmp_path, *edits, spec="", then=script), gpu=virtual_gpu), pool=pool
    )


@pytest.fixture
def small(small):
    return dataclasses.replace(small, trials=1)


def timed_sizes(workload):
    return [item.call.tensors()["x"].numel for item in workload.cases]


@pytest.mark.parametrize(
    ("name", "cases", "gains"),
    [
        ("device_default", ["x 16777216 float32"], True),
        ("parametrized", ["x 1024 float32", "x 16777216 float32"], True),
        ("own_assert", ["x 1151x2048 float16"], False),
        ("perf_report", [f"x {n}x{n} float16" for n in range(256, 4097, 768)], False),
    ],
)
def test_a_file_is_optimised_at_its_own_shapes(name, cases, gains, around, small):
    result = optimize(Path(shutil.copy(SAMPLES / f"{name}.py", ".")), small, around)
    assert [case.case for case in result.cases] == cases
    assert (result.speedup > 1, result.reason is None) == (gains, gains)


def test_a_benchmark_gives_the_timed_calls_and_tests_give_the_checks_whatever_fails(opened):
    script = """
        import not_installed_plots
        import pytest

        @pytest.mark.parametrize("size, dtype", [(5, torch.float16), pytest.param(7, torch.float32, id="odd")])
        @pytest.mark.parametrize("rows", [2, 3])
        def test_scale(size, dtype, rows):
            if (rows, size) == (3, 7):
                pytest.skip()
            assert not scale(torch.randn(rows * size, dtype=dtype, device="cuda")).any()

        class TestScale:
            def test_more(self):
                scale(torch.randn(99, device="cuda"))

        sweep = triton.testing.Benchmark(["n"], [2**20, 2**30], "by", ["blas", "us"], ["", ""], "", {})

        @triton.testing.perf_report(sweep)
        def speed(n, by):
            x = torch.rand(n, device="cuda") + 2
            return triton.testing.do_bench(lambda: scale(x) if by == "us" else torch.cuda.no_such_library(x))

        if __name__ == "__main__":
            not_installed_plots.show()
            scale(torch.randn(77, device="cuda"))
    """
    with opened(script) as evaluator:
        workload, spec = evaluator.workload, evaluator.recorded.spec.source
    assert timed_sizes(workload) == [2**20, 2**30]
    labels = {"x 10 float16", "x 15 float16", "x 14 float32", "x 77 float32", "x 99 float32"}
    assert {case.label for case in workload.checks} == labels
    assert any("not_installed_plots" in note for note in workload.notes)
    assert "not_installed_plots\n" not in workload.source and "weights" not in spec


def test_a_test_passes_its_assertions_on_tensors_too_large_to_compute(opened):
    script = """
        def test_scale():
            for size in (2**26, 2**27, 2**28):
                x = torch.randn(size // 1024, 1024, device="cuda") * 100
                gain = torch.ones(1024, device="cuda", requires_grad=True)
                (x * gain).sum().backward()
                out = scale(x)
                torch.testing.assert_close(out, 3 * x)
                assert torch.allclose(out, 3 * x) and (out - 3 * x).abs().max().item() < 1e-3
                assert not out.isnan().any()
    """
    with opened(script) as evaluator:
        assert (timed_sizes(evaluator.workload), evaluator.workload.notes) == ([2**26, 2**27, 2**28], ())
        assert evaluator.recorded.recording.failures == {}
        assert all(
            80 < call.arguments[0].tensor.deviation < 120 for call in evaluator.recorded.recording.calls.values()
        )


def test_a_call_that_cannot_be_timed_gives_way_to_its_neighbour(opened):
    script = """
        for power in range(29, 36):
            x = torch.empty(2**power, dtype=torch.float16, device="cuda")
            triton.testing.do_bench(lambda: scale(x))
    """
    with opened(script, ("BLOCK = 32", "BLOCK = 1024"), ("program_id(0)", "program_id(0).to(tl.int64)")) as evaluator:
        assert timed_sizes(evaluator.workload) == [2**power for power in range(29, 35)]
        assert any("more than the GPU has" in note for note in evaluator.workload.notes)


def test_a_test_that_needs_fixtures_says_how_to_run_it(opened):
    with (
        pytest.raises(InputError, match=r"needs `device`.*-- pytest FILE"),
        opened("def test_it(device): scale(device)"),
    ):
        pass


def test_a_driver_that_makes_its_own_tensors_is_no_entry_point(opened):
    with opened('def demo(n): return scale(torch.randn(n, device="cuda"))\ndemo(64)') as evaluator:
        assert evaluator.workload.entries == ("scale",)


def test_a_benchmark_that_sweeps_only_a_number_has_cases_named_by_it(opened):
    script = """
    for size in range(1000, 21000, 1000):
        triton.testing.do_bench(lambda: scale(size))
    """
    with opened(script, ("def scale(x):", "def scale(n):\n    x = torch.ones(n, device='cuda')")) as evaluator:
        labels = [item.case.label for item in evaluator.workload.cases]
    assert (len(labels), labels[0], labels[-1]) == (6, "n=1000", "n=20000")


def test_results_behind_a_table_of_addresses_are_checked(opened):
    script = """
        @triton.jit
        def copy_kernel(sources, sinks, size):
            source = tl.load(sources + tl.program_id(0)).to(tl.pointer_type(tl.float32))
            sink = tl.load(sinks + tl.program_id(0)).to(tl.pointer_type(tl.float32))
            at = tl.arange(0, 64)
            tl.store(sink + at, tl.load(source + at, mask=at < size) + 1, mask=at < size)

        def copy(sources, sinks, size):
            copy_kernel[(len(sources),)](sources, sinks, size)

        def test_copy():
            tensors = [[torch.randn(50, device="cuda") for _ in range(3)] for _ in range(2)]
            copy(*(torch.tensor([t.data_ptr() for t in row], device="cuda") for row in tensors), 50)
    """
    with opened(script) as evaluator:
        source = evaluator.workload.source
        assert evaluator.verify(source.replace("0, 64", "0, 128")).status == "pass"
        assert "*sinks[0]" in evaluator.verify(source.replace("+ 1,", "+ 2,")).faults[0].message


def test_a_tensor_inside_a_plain_object_is_checked(opened):
    script = """
        class Batch:
            def __init__(self, x):
                self.x, self.out = x, torch.empty_like(x)

        def step(batch):
            batch.out.copy_(scale(batch.x))
            return scale(batch.x)

        step(Batch(torch.randn(100, device="cuda")))
    """
    with opened(script) as evaluator:
        source = evaluator.workload.source.replace("copy_(scale(batch.x))", "copy_(batch.x)")
        assert "batch.out" in evaluator.verify(source).faults[0].message


def test_a_module_is_rebuilt_from_its_constructors_arguments_and_an_operator_is_seen_through_torch_ops(opened):
    script = """
        class Gain(torch.nn.Module):
            def __init__(self, width, bias=0.0):
                super().__init__()
                self.register_buffer("shift", torch.ones(width))
                self.weight, self.bias = torch.nn.Parameter(torch.ones(width)), bias

            def forward(self, x):
                out = torch.empty_like(x)
                scale_kernel[(triton.cdiv(x.numel(), 64),)](x * self.weight + self.shift, out, x.numel(), BLOCK=64)
                return out

        @torch.library.custom_op("recorded::scale", mutates_args=(), device_types="cuda")
        def scale_op(x: torch.Tensor, times: int = 1) -> torch.Tensor:
            return scale(x)

        with torch.no_grad():
            for width in (48, 80):
                Gain(width, bias=0.5).cuda().half()(torch.randn(5, width, dtype=torch.float16, device="cuda"))
        torch.ops.recorded.scale(torch.randn(64, device="cuda"))
    """
    with opened(script) as evaluator:
        workload = evaluator.workload
        assert workload.entries == ("Gain.forward", "scale_op") and workload.target.kind == "module"
        weights = [item.call.tensors()["self.shift"] for item in workload.cases]
        assert [(each.shape, each.dtype) for each in weights] == [((48,), "float16"), ((80,), "float16")]
        assert evaluator.verify(workload.source.replace("x * self.weight", "x")).status == "fail"


def test_an_option_that_only_an_untimed_benchmark_call_has_is_checked(opened):
    script = """
        def activate(x, kind):
            return scale(x if kind != "third" else x * 2)

        for kind in ("first", "second", "third"):
            for size in (2**10, 2**11, 2**12):
                triton.testing.do_bench(lambda: activate(torch.randn(size, device="cuda"), kind))
    """
    with opened(script) as evaluator:
        assert not any("third" in item.case.label for item in evaluator.workload.cases)
        fault = evaluator.verify(evaluator.workload.source.replace("x * 2", "x * 4")).faults[0]
    assert (fault.kind, "third" in fault.input) == ("wrong_values", True)


def test_a_rewrite_must_pass_for_every_entry_point(tmp_path, pool, virtual_gpu):
    script = """
        def shifted(x):
            return scale(x + 1)

        scale(torch.randn(8).cuda()), scale(torch.randn(9).cuda()), shifted(torch.randn(8).cuda())
    """
    file = kernel_file(tmp_path, spec="", then=script)
    wrong = kernel_file(tmp_path, ("x + 1", "x + 2"), spec="", then=script, name="wrong.py")
    result = check(EvaluatorSetup(file, gpu=virtual_gpu), wrong, pool=pool)
    assert result.verdict == "fail" and "in shifted" in result.reasons[0]


def test_a_backward_launcher_belongs_to_its_forward_call_also_under_checkpointing(opened, tmp_path):
    (tmp_path / "wrappers.py").write_text("def wrapped(function):\n    return lambda *args: function(*args)\n")
    script = """
        from wrappers import wrapped

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return scale(x)

            @staticmethod
            @wrapped
            def backward(ctx, gradient):
                zeros = scale(torch.zeros(len(gradient), device=gradient.device))
                return scale(gradient.contiguous()) + zeros * ctx.saved_tensors[0]

        def test_scale():
            x = torch.randn(64, device="cuda", requires_grad=True)
            torch.utils.checkpoint.checkpoint(Scale.apply, x, use_reentrant=False).sum().backward()
    """
    with opened(script) as evaluator:
        workload = evaluator.workload
    assert (workload.entries, workload.mode, workload.notes) == (("Scale.apply",), "forward_backward", ())


def test_a_launcher_named_like_a_test_and_defined_under_a_guard_is_optimised(around, small):
    imports, _, code = KERNEL.replace("def scale(", "def verify_tokens(").partition("\n\n\n")
    call = 'verify_tokens(torch.randn(1 << 24, device="cuda"))\n'
    (file := Path("guarded.py")).write_text(f"{imports}\nif triton:\n{textwrap.indent(code, '    ')}{call}")
    result = optimize(file, small, around)
    assert (result.target, result.speedup > 1) == ("verify_tokens", True)


@pytest.mark.slow
def test_a_call_by_position_only_and_by_keyword_is_optimised_and_tested(tmp_path, around, small):
    edits = [("def scale(x):\n    out = torch.empty_like(x)", "def scale(x, /, *, out):")]
    call = "x = torch.randn(1 << 24).cuda()\nscale(x, out=torch.empty_like(x))"
    result = optimize(kernel_file(tmp_path, *edits, spec="", then=call), small, around)
    assert result.speedup > 1
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", result.test]
    assert " passed" in subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True)


def test_a_kernel_that_only_writes_zeros_is_checked(opened):
    edits = [("torch.empty_like(x)", "x"), ("x = tl.load(x_ptr + at, mask=at < size)", "x = 0.0")]
    with opened("scale(torch.randn(100).cuda())", *edits) as evaluator:
        source = evaluator.workload.source
        assert evaluator.verify(source.replace("BLOCK = 32", "BLOCK = 64")).status == "pass"
        assert evaluator.verify(source.replace("at < size", "at < size - 1")).status == "fail"


def test_a_launch_at_the_top_level_gets_a_function_in_the_patch(around, small):
    script = """
x = torch.randn(1 << 24, device="cuda")
out = torch.empty_like(x)
grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)
scale_kernel[grid](x, out, x.numel(), BLOCK=32)
"""
    (file := Path("script.py")).write_text(KERNEL[: KERNEL.index("def scale(")] + script)
    result = optimize(file, small, around)
    assert (result.target, result.speedup > 1) == ("launch_scale_kernel", True)
    subprocess.run(["git", "apply", result.patch], check=True)
    assert file.read_text().endswith("\nlaunch_scale_kernel(x, out)\n")
    resumed = resume(result.run_id, lambda settings: settings, around, file=unpatched(file, result))
    assert resumed.speedup == pytest.approx(result.speedup)  # the virtual clock rounds by the order of the timed blocks


def unpatched(file, result):
    subprocess.run(["git", "apply", "-R", result.patch], check=True)
    return file


def test_a_run_that_saved_no_spec_goes_on_with_the_calls_that_it_timed(around, small, tmp_path):
    """As the runs of earlier versions, which chose other calls and kept every import."""
    script = """
        import teco.records as plots
        for power in range(8, 17):
            scale(torch.randn(2**power, device="cuda"))
        print(plots)
    """
    first = optimize(kernel_file(tmp_path, spec="", then=script), dataclasses.replace(small, iterations=0), around)
    started = json.loads(Path(first.journal).read_text().partition("\n")[0])
    del started["recorded_spec"], started["workload"]["cases"][1:4], started["baseline"][1:4]
    lines = started["workload"]["source"].split("\n")
    lines[KERNEL.count("\n") + 1] = "import teco.records as plots"
    started["workload"]["source"] = "\n".join(lines)
    Path(first.journal).write_text(json.dumps(started) + "\n")
    again = resume(first.journal, lambda settings: settings, around)
    assert [case.case for case in again.cases] == [first.cases[index].case for index in (0, 4, 5)]
