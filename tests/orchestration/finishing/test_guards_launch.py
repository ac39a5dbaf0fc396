"""Whatever an emitted module's guard admits, launches. The calls are drawn by asking the module itself."""

import dataclasses
import math
import os
import random
import re
import subprocess
import sys

import pytest

from teco.commands.check_and_profile import verdict_on
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.optimize import Services, optimize
from teco.records.domain import Domain
from teco.records.jobs.probe import Inputs, Probe
from teco.records.run.journal import RunSettings
from teco.records.verdict import Fault
from tests import scripted_server as scripted
from tests.orchestration.finishing.given_variants import edited, finished
from tests.rewrites import ROOT, kernel_path

LIGHTNING = ROOT / "TritonBench/data/TritonBench_G_v1/lightning_attention.py"
LIGHTNING_SPEC = """
import torch

target = lightning_attn2_no_decay
cases = [dict(b=2, h=8, n=4096, d=64)]
checks = [dict(b=1, h=1, n=64, d=128)]


def inputs(b, h, n, d):
    return tuple(torch.randn(b, h, n, d, dtype=torch.float16) / 4 for _ in range(3))
"""
HEADS_ON_Y = (
    ("head = tl.program_id(0)", "head = tl.program_id(1)"),
    ("at = tl.program_id(1)", "at = tl.program_id(0)"),
    ("(batch * heads, triton.cdiv(width, 256))", "(triton.cdiv(width, 256), batch * heads)"),
)
# For each kernel: the edits that make its variant, and sizes at which that variant cannot launch.
VARIANTS = {
    "head_gate": (HEADS_ON_Y, dict(batch=2048, heads=32, width=256)),
    "pooled": ((("num_stages=1", "num_stages=8"), ("BLOCK=16", "BLOCK=64")), dict(rows=2, length=1024, dim=128)),
    "softmax": ((("BLOCK=1024", "BLOCK=512"),), None),
    "decay_scan": ((("BLOCK=128", "BLOCK=256"),), None),
    "cross_entropy": ((("BLOCK=512", "BLOCK=256"),), None),
    "sgd_step": ((("BLOCK=256", "BLOCK=1024"),), None),
}
DRAWS, LARGE_DRAWS, SMALL_DRAWS = 4000, 12, 3
SMALL = 2**14  # elements

ASK_THE_GUARD = """
import inspect
spec = dict(vars(m))
exec({spec!r}, spec)
with torch.device("meta"):
    calls = [spec["inputs"](**sizes) for sizes in {draws!r}]
if {table!r}:
    table, names = getattr(m, {table!r}), inspect.signature(getattr(m, {target!r})).parameters
    wanted = inspect.signature(table).parameters
    result = [table(*(dict(zip(names, call))[name] for name in wanted)) != {default} for call in calls]
elif choose := getattr(m, "_choose_" + {target!r}, None):
    result = ["_original" not in choose(*call).__qualname__ for call in calls]
else:
    result = [True] * len(calls)
"""


def assert_admitted_calls_launch(evaluator, edits, too_much, folder, child, spec=""):
    workload = evaluator.workload
    variant = edited(workload.source, *edits)
    emitted, notes = finished(evaluator, folder, {"fast": (variant, [2] * len(workload.cases))})
    assert [emitted.plan.choose(item.call) for item in workload.cases] == ["fast"] * len(workload.cases)
    assert any("guard of fast is narrowed" in note for note in notes) == bool(too_much), notes

    def admitted(draws):
        names = dict(target=workload.target.name, table=emitted.plan.table, default=emitted.plan.default_row or None)
        answers = child.run(emitted.module, ASK_THE_GUARD.format(spec=spec, draws=draws, **names))
        return [sizes for sizes, answer in zip(draws, answers, strict=True) if answer]

    def as_cases(draws):
        return [dataclasses.replace(workload.cases[0].case, label=str(sizes), sizes=sizes) for sizes in draws]

    if too_much:
        assert evaluator.harness.profile(variant, as_cases([too_much]), "forward", real=False)[0].fault
        assert not admitted([too_much])

    shuffler = random.Random(0)
    bounds = sorted({int(number) for number in re.findall(r"<= (\d+)", emitted.module)} | {2**20})

    def draw():
        anywhere = round(2 ** shuffler.uniform(0, math.log2(bounds[-1])))
        return shuffler.choice([shuffler.choice(bounds), anywhere, 1 << shuffler.randrange(anywhere.bit_length())])

    drawn = ({name: draw() for name in workload.cases[0].case.sizes} for _ in range(DRAWS))
    inside = admitted([sizes for sizes in drawn if math.prod(sizes.values()) < 2**33])
    inside = list({str(sizes): sizes for sizes in inside}.values())
    largest = sorted(inside, key=lambda sizes: math.prod(sizes.values()))[-LARGE_DRAWS // 2 :]
    large = as_cases([*largest, *inside[: LARGE_DRAWS // 2]])
    little = admitted([{name: shuffler.randrange(2, 24) for name in inside[0]} for _ in range(DRAWS // 10)])
    small = as_cases([sizes for sizes in [*little, *inside] if 16 < math.prod(sizes.values()) <= SMALL][:40])
    seen = evaluator.harness.observe(None, [Probe(Inputs(case), dry=True) for case in small])
    small = [case for case, original in zip(small, seen, strict=True) if not original.fault][:SMALL_DRAWS]
    assert (len(large), len(small)) == (LARGE_DRAWS, SMALL_DRAWS)

    ours, theirs = (
        evaluator.harness.profile(code, large, workload.mode, real=False) for code in (emitted.module, None)
    )
    both = [(new, old) for new, old in zip(ours, theirs, strict=True) if not old.fault]
    assert len(both) >= LARGE_DRAWS // 2
    for new, old in both:
        assert new.fault is None and new.launches != old.launches, new.case
    verdict = evaluator.verifier.verify(emitted.module, Domain(), "quick", small)
    assert verdict.status == "pass", verdict.faults
    compared = {tuple(next(iter(call.tensors().values())).shape) for call in verdict.verified}
    assert {tuple(case.sizes.values()) for case in small} <= compared


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in ("head_gate", "decay_scan"))) for name in VARIANTS],
)
def test_calls_inside_a_guard_launch_and_match(kernel, evaluator_for, virtual_gpu, tmp_path, child):
    assert_admitted_calls_launch(evaluator_for(kernel, virtual_gpu), *VARIANTS[kernel], tmp_path, child)


@pytest.mark.skipif(not LIGHTNING.exists(), reason="the TritonBench submodule is not checked out")
def test_calls_inside_lightning_attentions_guard_launch_and_match(pool, tmp_path, child):
    (spec := tmp_path / "spec.py").write_text(LIGHTNING_SPEC)
    stages = [("BLOCK_MODEL=BLOCK_MODEL,", "BLOCK_MODEL=BLOCK_MODEL, num_stages=8,")]
    with open_evaluator(EvaluatorSetup(LIGHTNING, spec, "h100-nvl"), pool=pool) as evaluator:
        assert_admitted_calls_launch(evaluator, stages, dict(b=2, h=8, n=1024, d=128), tmp_path, child, LIGHTNING_SPEC)


@pytest.mark.slow
def test_tiles_that_are_too_large_only_for_an_untimed_dtype_still_win(tmp_path, pool, any_gpu):
    head = kernel_path("matmul").read_text().partition("cases =")[0]
    (file := tmp_path / "matmul.py").write_text(
        f"{head}cases = [dict(size=2048)]\nchecks = [dict(size=128, dtype=torch.float32)]\n\n\n"
        "def inputs(size, dtype=torch.float16):\n"
        "    return torch.randn(size, size, dtype=dtype), torch.randn(size, size, dtype=dtype)\n"
    )
    edits = ("32, 32", "128, 256"), ("BLOCK_K=32", "BLOCK_K=64, num_warps=8, num_stages=4")

    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("large tiles"))
        return scripted.edits(*edits) if request.task == "write" else scripted.decides()

    with scripted.ScriptedServer(script) as server:
        search = dict(iterations=1, beam=1, trials=0, revisions=0, recall=False)
        settings = RunSettings(gpu=any_gpu, model=server.model, base_url=server.url, **search)
        result = optimize(file, settings, Services(KnowledgeStore(tmp_path / "store"), pool=pool), out=tmp_path / "out")
    assert result.speedup > 1.5 and "torch.float32" not in result.served[0] and "torch.float16" in result.served[0]
    assert any("does not get the dtypes of size=128" in note or "dtypes of a: float32" in note for note in result.notes)
    with open_evaluator(EvaluatorSetup(file, gpu=any_gpu), pool=pool) as evaluator:
        assert verdict_on(evaluator, edited(head, *edits)).faults[0].kind == "out_of_resources"


def test_a_dtype_that_a_guard_would_not_test_excuses_nothing(evaluator_for, virtual_gpu):
    evaluator, fault = evaluator_for("matmul", virtual_gpu), Fault("out_of_resources", "")
    call = evaluator.workload.cases[0].call

    def with_float32(path):
        wide = {"tensor": dataclasses.replace(call.tensors()[path], dtype="float32")}
        arguments = (dataclasses.replace(each, **wide) if each.path == path else each for each in call.arguments)
        return dataclasses.replace(call, arguments=tuple(arguments))

    assert [evaluator.verifier.may_be_kept_away(with_float32(path), fault) for path in "ab"] == [True, False]


GRADIENTS_MATCH = """
import importlib, torch
gradients = []
for name in ("saved_chunks", "saved_chunks_optimized"):
    torch.manual_seed(0)
    x = torch.randn(5000, dtype=torch.float16, requires_grad=True)
    importlib.import_module(name).target(x).sum().backward()
    gradients.append(x.grad)
torch.testing.assert_close(*gradients)
"""


@pytest.mark.parametrize(
    "checked", [0, pytest.param(50, marks=pytest.mark.slow), 5000], ids=["no gradient", "within one chunk", "over many"]
)
@pytest.mark.slow
def test_a_chunk_size_that_the_backward_pass_shares_is_tuned_only_for_calls_without_one(checked, tmp_path, pool):
    checks = f"checks = [dict(n={checked}, training=True)]" * bool(checked)
    source = re.sub(r"(?m)^checks = .*", checks, kernel_path("saved_chunks").read_text())
    (file := tmp_path / "saved_chunks.py").write_text(source)
    settings = RunSettings(gpu="a100", iterations=1, beam=1, trials=2, recall=False)
    result = optimize(file, settings, Services(KnowledgeStore(tmp_path / "store"), pool=pool), out=tmp_path / "out")
    assert result.speedup > 1
    path = os.pathsep.join(map(str, (tmp_path, tmp_path / "out")))
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", GRADIENTS_MATCH], env=environment, check=True)
    with open_evaluator(EvaluatorSetup(file, gpu="a100"), pool=pool) as evaluator:
        tuned = source.replace("x.contiguous(), 256", "x.contiguous(), 512")
        assert verdict_on(evaluator, tuned).status == ("fail" if checked > 256 else "pass")
        rewritten = tuned.replace("values * values", "values * (values + 0)")
        assert evaluator.verify(rewritten).status == ("fail" if checked > 256 else "pass")


def test_a_module_whose_guard_lets_a_wrong_call_through_is_not_emitted(tmp_path, pool, monkeypatch):
    monkeypatch.setattr("teco.tools.knobs.tables.passing.RowPasser.crosses_autograd", lambda *_: False)
    source = re.sub(r"(?m)^checks = .*", "", kernel_path("saved_chunks").read_text())
    (file := tmp_path / "saved_chunks.py").write_text(source)
    settings = RunSettings(gpu="a100", iterations=1, beam=1, trials=2, recall=False)
    result = optimize(file, settings, Services(KnowledgeStore(tmp_path / "store"), pool=pool), out=tmp_path / "out")
    assert result.speedup == 1 and "its guard admits" in result.reason
