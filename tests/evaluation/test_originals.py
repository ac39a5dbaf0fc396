"""What TECO makes of an original: where its workload comes from, and whether it is sound."""

import pytest

from teco.commands.check_and_profile import check, verdict_on
from teco.evaluation.harness import replies_of
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.records.errors import InputError
from teco.records.jobs.protocol import ProfileJob
from teco.records.profile import CaseProfile
from tests.rewrites import ROOT, autotuned, kernel_path
from tests.small_kernel import KERNEL, SPEC, kernel_file

TRITONBENCH = ROOT / "TritonBench" / "data" / "TritonBench_G_v1"


@pytest.fixture
def opened(pool, virtual_gpu):
    return lambda file, spec=None: open_evaluator(EvaluatorSetup(file, spec, virtual_gpu), pool=pool)


def test_check_explains_the_chain_and_the_gradients(pool, any_gpu):
    result = check(EvaluatorSetup(kernel_path("rms_norm"), gpu=any_gpu), pool=pool)
    assert (result.verdict, result.compared_with) == ("pass", "reference")
    lines = kernel_path("rms_norm").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.startswith("def forward_kernel"))
    assert result.seen.launches[0].startswith("rms_norm (rms_norm.py:")
    assert result.seen.launches[0].endswith(f"-> forward_kernel (rms_norm.py:{line})")
    assert "backward_kernel" in result.seen.launches[1]
    assert result.seen.gradients == ("x", "weight")
    assert "result (bfloat16): relative error" in result.seen.tolerances[0]


def test_a_descriptor_whose_block_a_pre_hook_sets_is_checked(pool):
    result = check(EvaluatorSetup(kernel_path("tma_prehook"), gpu="h100"), pool=pool)
    assert result.verdict == "pass" and result.calls_verified


def test_check_reports_mutation_and_aliasing(tmp_path, pool, virtual_gpu):
    seen = check(EvaluatorSetup(kernel_file(tmp_path, ("torch.empty_like(x)", "x")), gpu=virtual_gpu), pool=pool).seen
    assert seen.mutated == ("argument x",)
    assert seen.aliases == ("result shares memory with argument x",)


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (("tl.load(x_ptr + at,", "tl.load(x_ptr + at + 1,"), "out_of_bounds"),
        (("x * 3, mask=at < size", "x * 3, mask=at < size - 1"), "unwritten_output"),
        (
            ("tl.store(out_ptr + at,", "tl.store(out_ptr + at, x, mask=at < size)\n    tl.store(out_ptr + at % BLOCK,"),
            "race",
        ),
    ],
)
def test_an_unsound_original_is_named_and_still_compared(edit, kind, tmp_path, opened):
    with opened(kernel_file(tmp_path, edit)) as evaluator:
        soundness = evaluator.verifier.soundness("quick")
        assert (soundness.status, soundness.faults[0].kind) == ("fail", kind)
        source = evaluator.workload.source
        assert evaluator.verify(source + "# the same\n").status == "pass"
        assert evaluator.verify(source.replace("x * 3", "x * 4")).status == "fail"


@pytest.mark.parametrize("others", ["dict(rows=512, cols=512)", "dict(rows=4, cols=32), dict(rows=4, cols=16)"])
def test_an_original_that_overruns_some_cases_is_checked_where_it_does_not(others, tmp_path, opened):
    spec = SPEC.replace("dict(size=1 << 20)", f"dict(rows=4, cols=8), {others}")
    spec = spec.replace("(size):", "(rows, cols):").replace("randn(size)", "randn(256, rows, cols)")
    weighted = (
        ("size, BLOCK: tl", "size, w_ptr, BLOCK: tl"),
        ("x * 3", "x * tl.sum(tl.load(w_ptr + tl.arange(0, BLOCK)))"),
        ("(), BLOCK=", "(), x[0, 0].clone(), BLOCK="),
    )
    with opened(kernel_file(tmp_path, *weighted, spec=spec)) as evaluator:
        source = evaluator.workload.source
        assert evaluator.verify(source + "# the same\n").status == "pass"
        assert evaluator.verify(source.replace("x * tl.sum", "2 * x * tl.sum")).status == "fail"


def test_an_original_that_disagrees_with_its_reference_is_unsound(tmp_path, opened):
    with opened(kernel_file(tmp_path, then="def reference(x):\n    return x * 2")) as evaluator:
        assert "off the spec's reference" in evaluator.verifier.soundness("quick").faults[0].message


@pytest.mark.parametrize(
    ("edits", "then", "reason"),
    [
        ([("x * 3", "x * 0")], "", "corrupted result (zeros) passes"),
        ([("x * 3", "x * 1e30 * 1e30")], "", "no finite, defined value"),
        ([("    return out\n", "")], "", "returns no tensor"),
        ([], "def compare(actual, expected):\n    return True", "corrupted result"),
    ],
)
def test_checks_that_cannot_fail_give_no_pass(edits, then, reason, tmp_path, opened):
    with opened(kernel_file(tmp_path, *edits, then=then)) as evaluator:
        verdict = verdict_on(evaluator, evaluator.workload.source + "# the same\n")
    assert verdict.status == "unchecked"
    assert any(reason in line for line in verdict.not_checked)


def test_the_specs_compare_scratch_and_edit_are_obeyed(tmp_path, opened):
    options = """
        scratch = ["x"]
        edit = ["scale_kernel"]
        def helper():
            return 1
        def compare(actual, expected):
            torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)
    """
    with opened(kernel_file(tmp_path, then=options)) as evaluator:
        source = evaluator.workload.source
        spoiling = source.replace("    tl.store(", "    tl.store(x_ptr + at, 0.0, mask=at < size)\n    tl.store(")
        assert evaluator.verify(spoiling.replace("x * 3", "x * 3.01")).status == "pass"
        assert "`compare` refuses" in evaluator.verify(source.replace("x * 3", "x * 3.1")).faults[0].message
        assert "it changes helper" in evaluator.verify(source.replace("return 1", "return 2")).faults[0].message


@pytest.mark.parametrize("opening", ["", "from kernel import scale\n", "import kernel\nscale = kernel.scale\n"])
def test_a_spec_may_be_a_file_of_its_own(opening, tmp_path, opened):
    spec = tmp_path / "my spec é.py"
    spec.write_bytes(b"\xef\xbb\xbf" + (opening + SPEC + "weights = [2]\n").replace("\n", "\r\n").encode())
    with opened(kernel_file(tmp_path, spec=""), spec) as evaluator:
        assert [(case.case.label, case.weight) for case in evaluator.workload.cases] == [("size=1048576", 2.0)]
        assert evaluator.verify(KERNEL.replace("32", "64")).status == "pass"


@pytest.mark.parametrize(
    "script",
    [
        'if __name__ == "__main__":\n    scale(torch.randn(4096, device="cuda"))\n',
        "x = torch.randn(4096).cuda()\nassert torch.allclose(scale(x), x * 3)\nprint(x.device)\n",
        'def test_scale():\n    for _ in range(2):\n        scale(torch.randn(4096, device="cuda:0"))\n',
    ],
)
def test_a_files_own_calls_are_its_workload(script, tmp_path, opened):
    with opened(kernel_file(tmp_path, spec="\n\n" + script)) as evaluator:
        workload = evaluator.workload
        assert (workload.origin, workload.target.name) == ("own_calls", "scale")
        assert [case.call.sizes() for case in workload.cases] == [{"x.shape[0]": 4096}]
        unmasked = evaluator.verify(workload.source.replace(", mask=at < size", ""))
        assert unmasked.faults[0].kind == "out_of_bounds"


def test_inductors_allocator_and_a_direct_call_of_forward_are_followed(tmp_path, opened):
    script = """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return scale(x)

        Scale.forward(None, torch.randn(64, device="cuda"))
    """
    allocator = ("torch.empty_like(x)", "torch._C._dynamo.guards._empty_strided_cuda(tuple(x.shape), (1,), x.dtype)")
    with opened(kernel_file(tmp_path, allocator, spec="", then=script)) as evaluator:
        assert evaluator.workload.target.name == "Scale.forward"
        assert evaluator.verifier.soundness("quick").status == "pass"


def test_a_performance_script_gives_the_shapes_without_building_them(tmp_path, opened):
    kernels = tmp_path / "data" / "TritonBench_G_v1"
    scripts = tmp_path / "performance_metrics" / "perf_G" / "golden_metrics"
    kernels.mkdir(parents=True)
    scripts.mkdir(parents=True)
    test = "\n\ndef test_it():\n    return scale(torch.randn(100, device='cuda'))\n\nresult_gold = test_it()\n"
    (scripts / "kernel_perf.py").write_text(
        "import torch\n"
        "from TritonBench_v1.kernel import scale\n"
        "class performance_metrics:\n"
        "    def get_input_tensors(self):\n"
        "        self.input_tensors = [-torch.rand(2**i, dtype=torch.float16) for i in range(10, 31, 2)]\n"
        "    def to_cuda(self, x): return x.cuda()\n"
        "    def call_op(self, x): return scale(x)\n"
    )
    with opened(kernel_file(kernels, spec=test)) as evaluator:
        workload = evaluator.workload
        assert [case.call.tensors()["x"].numel for case in workload.cases] == [2**i for i in range(10, 31, 4)]
        assert [case.label for case in workload.checks] == ["x 100 float32"]
        verdict = evaluator.verify(workload.source + "# the same\n")
        assert {call.tensors()["x"].dtype for call in verdict.verified} == {"float16", "float32"}
        # Only the script's inputs are all negative, so this fails only if they are rebuilt faithfully.
        assert (
            evaluator.verify(
                workload.source.replace("x * 3", "tl.where(x.dtype == tl.float16, -tl.abs(x), x) * 3")
            ).status
            == "pass"
        )


@pytest.mark.skipif(not TRITONBENCH.is_dir(), reason="the TritonBench submodule is not checked out")
def test_a_tritonbench_file_works_as_it_is(opened):
    with opened(TRITONBENCH / "softmax_triton1.py") as evaluator:
        assert (evaluator.workload.origin, len(evaluator.baseline)) == ("tritonbench", 6)
        assert evaluator.verifier.soundness("quick").status == "pass"


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("x * 3", "x * nothing")], "the original fails on size=1048576: CompilationError"),
        ([("import triton\n", "import triton, not_installed\n")], "No module named 'not_installed'"),
        ([("target = scale", "target = scale_kernel")], "name the Python function that launches it"),
        ([("target = scale", "target = lambda x: x * 3")], "launches no Triton kernel"),
        ([("[dict(size=1 << 20)]", "[]")], "`cases` is empty"),
        ([("[dict(size=1 << 20)]", "[1024]")], "must be a list of dicts"),
        ([("dict(size=", "dict(length=")], "unexpected keyword argument 'length'"),
        ([("(torch.randn(size),)", "torch.randn(size), 2")], "do not fit the signature"),
        ([("1 << 20", "1 << 35")], "more than the GPU has"),
        ([("target = scale", "target = scale\nweights = [1, 2]")], "one positive number for each"),
        ([("target = scale", "target = scale\nscratch = 'y'")], "not a tensor argument"),
        ([("randn(size)", "randn(size).to(torch.float8_e4m3fn)")], "such as --gpu h100"),
        ([(SPEC, "")], "gives no workload"),
        ([(SPEC, "\nscale(None)\n")], "scale raised TypeError"),
    ],
)
def test_a_broken_file_gets_one_clear_message(edits, message, tmp_path, opened):
    with pytest.raises(InputError) as caught, opened(kernel_file(tmp_path, *edits)):
        pass
    assert message in str(caught.value)


INDEXED = """import torch
import triton
import triton.language as tl


@triton.jit
def move_kernel(x_ptr, at_ptr, out_ptr, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    start = tl.load(at_ptr + row)
    {body}


def move(x, at):
    out = torch.empty_like(x)
    move_kernel[({programs},)](x, at, out, BLOCK=32768)
    return out


move(torch.randn({size}).cuda(), {at}.cuda())
"""


@pytest.mark.parametrize(
    "parts",
    [
        dict(body="tl.store(out_ptr + start, tl.load(x_ptr + row))", programs="len(at)", size=200_000,
             at="torch.randperm(200_000)"),
        dict(body="mask = start + lane < tl.load(at_ptr + row + 1)\n"
                  "    tl.store(out_ptr + start + lane, tl.load(x_ptr + start + lane, mask=mask), mask=mask)",
             programs="len(at) - 1", size="256, 512", at="torch.arange(0, 131_073, 32_768)"),
    ],
    ids=["a permutation", "offsets"],
)  # fmt: skip
def test_resizing_a_captured_call_does_not_make_it_unsound(parts, tmp_path, opened):
    (tmp_path / "kernel.py").write_text(INDEXED.format(**parts))
    with opened(tmp_path / "kernel.py") as evaluator:
        soundness = evaluator.verifier.soundness("quick")
    assert (soundness.status, soundness.faults) == ("pass", ())


def test_a_table_of_offsets_follows_the_number_of_rows(tmp_path, opened):
    body = "tl.store(out_ptr + row * 64 + tl.arange(0, 64), tl.load(x_ptr + start) + tl.load(at_ptr + row + 1))"
    (tmp_path / "kernel.py").write_text(
        INDEXED.format(body=body, programs="len(x)", size="8192, 64", at="(torch.arange(8193) % 7)")
    )
    with opened(tmp_path / "kernel.py") as evaluator:
        soundness = evaluator.verifier.soundness("quick")
    shapes = {(call.tensors()["x"].shape[0], call.tensors()["at"].shape[0]) for call in soundness.verified}
    assert len(shapes) > 1
    assert all(offsets == rows + 1 for rows, offsets in shapes)
    assert not any("guess" in line for line in soundness.not_checked)


def test_a_fault_that_only_a_shrunk_call_has_is_a_doubt_and_excuses_nothing(tmp_path, opened):
    # The indices count blocks of 16, which no size shows, so shrinking leaves them too large.
    body = "tl.store(out_ptr + row * 16 + tl.arange(0, 16), tl.load(x_ptr + start * 16 + tl.arange(0, 16)))"
    (tmp_path / "kernel.py").write_text(
        INDEXED.format(body=body, programs="len(x) // 16", size=2**19, at="((torch.arange(33_001) % 4 == 1) * 30_000)")
    )
    with opened(tmp_path / "kernel.py") as evaluator:
        soundness = evaluator.verifier.soundness("quick")
        out_of_bounds = evaluator.verify(evaluator.workload.source.replace("start * 16", "start * 16 + 1"))
    assert (soundness.status, soundness.faults) == ("pass", ())
    assert any("the guess by which its call was shrunk" in line for line in soundness.not_checked)
    assert out_of_bounds.faults[0].kind == "out_of_bounds"


def test_a_kernel_may_draw_from_the_cuda_generator(tmp_path, opened):
    host = """generator = torch.cuda.default_generators[0]
    state = generator.get_state()
    seed, offset = map(int, state.view(torch.int64))
    state.view(torch.int64)[1] += x.numel()
    generator.set_state(state)
    BLOCK = 32"""
    edits = [
        ("BLOCK = 32", host),
        ("size, BLOCK:", "size, seed, offset, BLOCK:"),
        ("x.numel(), BLOCK=", "x.numel(), seed, offset, BLOCK="),
        ("x * 3", "x * tl.rand(seed, offset + at)"),
    ]
    with opened(kernel_file(tmp_path, *edits)) as evaluator:
        source = evaluator.workload.source
        assert evaluator.verify(source.replace("BLOCK = 32", "BLOCK = 64")).status == "pass"
        assert evaluator.verify(source.replace("tl.rand(seed,", "tl.rand(0,")).faults[0].kind == "wrong_values"


def test_a_host_comparison_of_floats_takes_its_general_branch(tmp_path, opened):
    shortcut = ("    BLOCK = 32", "    if torch.equal(x, torch.zeros_like(x)):\n        return x\n    BLOCK = 32")
    with opened(kernel_file(tmp_path, shortcut)) as evaluator:
        assert len(evaluator.baseline[0].launches) == 1


def test_each_captured_call_is_checked_with_its_own_values(tmp_path, opened):
    script = """
        scale(torch.tensor([-1.0, -2.0, -3.0], device="cuda"))
        scale(-torch.rand(1024, device="cuda"))
        scale(torch.rand(2**20, device="cuda"))
    """
    with opened(kernel_file(tmp_path, ("x * 3", "tl.maximum(x, 0) * 3"), spec="", then=script)) as evaluator:
        assert evaluator.verifier.size_models[0].base.call.sizes() == {"x.shape[0]": 1024}
        assert evaluator.verifier.soundness("quick").status == "pass"
        assert evaluator.verify(evaluator.workload.source.replace("* 3", "* 4")).faults[0].kind == "wrong_values"


@pytest.mark.parametrize("preamble", ["", "from kernel import *\n"])
def test_a_files_own_names_are_not_a_separate_specs(preamble, tmp_path, opened):
    own = """
    mode, tests, weights, checks, scratch, edit, target = "fwd", 3, [0, 0], "all", "tmp", 1, "cuda"
    reference = compare = torch.sin
    SIZE = 4096
    """
    spec = tmp_path / "other.py"
    spec.write_text(preamble + SPEC.replace("1 << 20", "SIZE") + "weights = [2]\n")
    with opened(kernel_file(tmp_path, spec="", then=own), spec) as evaluator:
        workload = evaluator.workload
        assert (workload.has_reference, workload.has_compare, workload.tests) == (False, False, None)
        assert (workload.checks, workload.scratch, workload.edit) == ((), (), ())
        assert [(item.case.label, item.weight) for item in workload.cases] == [("size=4096", 2.0)]


def test_checks_shrink_where_a_few_elements_take_many_lanes(tmp_path, opened):
    one_each = ("tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)", "tl.program_id(0) + size * tl.arange(0, BLOCK)")
    edits = one_each, ("BLOCK = 32", "BLOCK = 1024"), ("triton.cdiv(x.numel(), BLOCK)", "len(x)")
    with opened(kernel_file(tmp_path, *edits)) as wasteful, opened(kernel_file(tmp_path, name="plain.py")) as plain:
        models = [each.verifier.size_models[0] for each in (wasteful, plain)]
    assert [model.shrunk({"size": 2**20}, 2**16)["size"] for model in models] == [2**13, 2**16]


def test_the_cores_share_a_long_autotune_list_and_the_whole_list_is_timed(tmp_path, pool, opened, monkeypatch):
    configs = '[triton.Config({"BLOCK": 2**power}) for power in range(5, 11)]'
    edits = [("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit"), (", BLOCK=BLOCK)", ")")]
    edits.append(("(triton.cdiv(x.numel(), BLOCK),)", 'lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)'))
    blocks, run = {}, pool.run

    def watched(job, **options):
        outcome = run(job, **options)
        if isinstance(job, ProfileJob):
            blocks[job.share] = replies_of(outcome, CaseProfile)[0].launches[0].constants["BLOCK"]
        return outcome

    monkeypatch.setattr(pool, "width", 2)
    monkeypatch.setattr(pool, "run", watched)
    with opened(kernel_file(tmp_path, *edits)) as evaluator:
        assert blocks[0, 2] in (32, 128, 512) and blocks[1, 2] in (64, 256, 1024)
        assert evaluator.baseline[0].launches[0].constants["BLOCK"] == blocks[0, 1] >= 256


def test_a_vector_whose_last_element_is_tiny_can_still_be_checked(tmp_path, pool):
    head = kernel_path("saved_chunks").read_text().partition("cases =")[0]
    (file := tmp_path / "square.py").write_text(
        f"{head}cases = [dict(n=4096)]\n\n\ndef inputs(n):\n"
        "    x = torch.randn(n, dtype=torch.float16)\n    x[-1] = 0.002\n    return (x,)\n"
    )
    with open_evaluator(EvaluatorSetup(file, gpu="a100"), pool=pool) as evaluator:
        assert evaluator.verifier.soundness("quick").status == "pass"


def _autotuned(option):
    return autotuned("scale_kernel", "{}", "{}, num_warps=2", options=option)


ADDS = ("tl.store(", "tl.atomic_add(")


def test_an_output_that_only_the_autotuner_clears_is_named(tmp_path, opened):
    with opened(kernel_file(tmp_path, ADDS, _autotuned(", reset_to_zero=['out_ptr']"))) as evaluator:
        [fault, *_] = evaluator.verifier.soundness("quick").faults
        verdict = evaluator.verify(evaluator.workload.source.replace("x * 3", "3 * x"))
    assert fault.kind == "unwritten_output" and "only on the call that tunes" in fault.message
    assert verdict.status == "unchecked" and not any("small enough" in text for text in verdict.not_checked)


@pytest.mark.parametrize(("option", "status"), [("", "pass"), (", reset_to_zero=['out_ptr']", "fail")])
def test_trial_runs_that_add_up_are_excused_only_if_the_originals_do(option, status, tmp_path, opened):
    with opened(kernel_file(tmp_path, ADDS, ("empty_like", "zeros_like"), _autotuned(option))) as evaluator:
        source = evaluator.workload.source
        assert evaluator.verify(source.replace(option, "").replace("x * 3", "3 * x"), "full").status == status
