from dataclasses import replace
from pathlib import Path

import pytest

from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.claims import Evidence, Lesson
from teco.knowledge.retrieval.ranking import SIMILAR, similarity
from teco.knowledge.schema import Mistake
from teco.records.kernel import Location
from teco.records.profile import CaseProfile, Finding, Launch
from teco.records.verdict import Fault
from teco.records.work import KernelWork, Resources
from teco.records.workload import Case, Target, TimedCase, Workload
from tests.knowledge.samples import A100, attempt, call, recall, run

LIGHTNING = Path(__file__).parents[2] / "TritonBench/data/TritonBench_G_v1/lightning_attention.py"

SOFTMAX = """\
@triton.jit
def first(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    row = tl.load(x + at, mask=tl.arange(0, BLOCK) < n, other=float("-inf"))
    top = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, top / tl.sum(top, 0))
"""
LOG_SUM_EXP = """\
@triton.jit
def second(logits, out, width, TILE: tl.constexpr):
    values = tl.load(logits + tl.program_id(0) * width + tl.arange(0, TILE))
    peak = tl.max(values)
    tl.store(out + tl.program_id(0), peak + tl.log(tl.sum(tl.exp(values - peak))))
"""
PRODUCT = """\
@triton.jit
def third(a, b, c, B: tl.constexpr):
    at = tl.arange(0, B)[:, None] * B + tl.arange(0, B)[None, :]
    left = tl.load(a + at).to(tl.float32)
    tl.store(c + at, tl.dot(left, tl.load(b + at).to(tl.float32)))
"""
LOOKUP = """\
@triton.jit
def fourth(table, ids, out):
    row = tl.load(ids + tl.program_id(0))
    start = table + row * 64
    tl.atomic_add(out, tl.load(start))
"""


def workload(source, file="kernel.py", target="run"):
    return Workload(file, source, Target(target, ()), "spec", (TimedCase(Case("", "cases", 0), call()),))


def describe(source, profiles=(), findings=()):
    return characterize(workload(source), profiles, findings)


@pytest.mark.parametrize(
    ("source", "tags"),
    [
        (SOFTMAX, {"softmax", "reduction", "row_wise", "masked"}),
        (PRODUCT, {"matmul", "dot", "upcast_dot", "tiled"}),
        (LOOKUP, {"elementwise", "contiguous", "gather", "atomics"}),
        (
            LOOKUP.replace("fourth", "EmbeddingBag"),
            {"embedding", "elementwise", "contiguous", "gather", "atomics"},
        ),
    ],
)
def test_tags_come_from_the_code(source, tags):
    assert set(describe(source).tags) == tags | {"float16"}


def test_the_trace_and_the_diagnosis_add_theirs_and_idle_kernels_do_not():
    work = KernelWork(programs=8)
    launch = Launch(Location("", 1, "first"), (), (8, 1, 1), {}, {}, {}, Resources(255, 64, 0, 4, 1), "", work)
    profile = CaseProfile("", launches=(launch, launch), io_bytes=2**20)
    kernel = describe(SOFTMAX + PRODUCT, [profile], [Finding("Tail wave", "", severity=0.5)])
    added = set(kernel.tags) - set(describe(SOFTMAX).tags)
    assert added == {"few_programs", "spills", "multi_launch", "memory_bound", "tail_wave"}
    for weights in (kernel.operation, kernel.bottleneck, kernel.access, kernel.dtype):
        assert sum(weights.values()) == pytest.approx(1, abs=0.01)


def test_a_lesson_from_one_kernels_failure_reaches_a_similar_kernel_only(store):
    fault = Fault("masked_lanes", "padding took part in the maximum")
    failed = replace(attempt("mask_elision", None), mistakes=(Mistake(fault),))
    store.record_run(run("failure", failed, characteristics=describe(SOFTMAX)))
    rule = "Load padding as -inf before a maximum."
    store.add_lesson(Lesson(text=rule, kind="correctness", evidence=(Evidence("failure", note=str(fault)),)))

    def told(source):
        advice = recall(store, describe(source), fingerprint(workload(source))).advice
        return any(rule in each.text for each in advice)

    assert [told(source) for source in (LOG_SUM_EXP, PRODUCT, LOOKUP)] == [True, False, False]


def test_kernels_that_share_all_but_their_operation_are_not_similar():
    softmax = describe(SOFTMAX, findings=[Finding("spills", "")])
    assert similarity(softmax, softmax) == pytest.approx(1)
    assert similarity(softmax, replace(softmax, operation={"scan": 1.0})) < SIMILAR


def test_a_fingerprint_ignores_what_does_not_change_the_kernel():
    documented = SOFTMAX.replace("    at =", '    """One row."""\n\n    # é\n    at   =').replace('"-inf"', "'-inf'")
    spec = "target = run\ncases = [dict(n=8)]\ndef inputs(n): return (n,)\n"
    for source in ("\ufeff" + SOFTMAX.replace("\n", "\r\n"), documented, SOFTMAX + spec):
        assert fingerprint(workload(source, "else where/é.py")) == fingerprint(workload(SOFTMAX))


def test_a_fingerprint_sees_every_change_of_the_code():
    uses_a_spec_name = "mode = 1\ndef run(): return mode\n"
    sources = [
        SOFTMAX,
        SOFTMAX.replace("-inf", "inf"),
        SOFTMAX.replace("row - tl", "row + tl"),
        SOFTMAX.replace("tl.max(row, 0)", "tl.max(0, row)"),
        "if a:\n    b\nc\n",
        "if a:\n    b\n    c\n",
        "x[a:]",
        "x[:a]",
        uses_a_spec_name,
        uses_a_spec_name.replace("1", "2"),
    ]
    workloads = [*map(workload, sources), workload(SOFTMAX, target="other")]
    assert len(set(map(fingerprint, workloads))) == len(workloads)


def test_fingerprints_in_existing_stores_stay_valid():
    assert fingerprint(workload(SOFTMAX)) == "1dfe37b5d70bc54f9119"


@pytest.mark.skipif(not LIGHTNING.exists(), reason="the TritonBench submodule is not checked out")
def test_lightning_attention_is_found_by_its_tags(store):
    store.record_run(run("product", attempt("program_order"), characteristics=describe(PRODUCT)))
    store.record_run(run("lightning", characteristics=describe(LIGHTNING.read_text())))
    best = store.query(A100, ["attention", "softmax"]).results[0]
    assert (best.family, best.factors.match) == ("tile_sizes", 0.5)
